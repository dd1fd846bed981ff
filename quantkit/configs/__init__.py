"""Named recipes, exceptions to the module tree, and what engines' loaders do with each model type."""

from pathlib import Path

CONFIGS = Path(__file__).parent
