"""Plans, and how they split a model's tensors into units."""
