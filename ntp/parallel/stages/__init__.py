"""Running one pipeline stage of a model, on its own forward code."""
