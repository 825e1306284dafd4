"""The weights and optimizer state on a worker's device."""
