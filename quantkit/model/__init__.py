"""Reading a model from disk, running it a layer at a time, and finding out how it is built."""
