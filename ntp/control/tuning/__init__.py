"""What the controller learns from measured times."""
