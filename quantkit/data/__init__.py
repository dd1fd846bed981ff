"""From a file, a hub data set or the built-in corpus to rows of token ids."""
