"""Initial weights for a model that was built on the meta device."""
