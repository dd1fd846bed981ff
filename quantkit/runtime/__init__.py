"""Running a model whose weights stay packed."""
