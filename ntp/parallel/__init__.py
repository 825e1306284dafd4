"""Plans, sharded layers and loss, and gradient sync."""
