"""Moving state between workers."""
