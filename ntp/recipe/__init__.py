"""The built-in trainer, written on the public API."""
