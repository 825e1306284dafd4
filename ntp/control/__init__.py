"""The controller, its messages and its driver."""
