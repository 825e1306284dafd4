"""Training state, and moving it between workers."""
