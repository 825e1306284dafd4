"""The `ntp` command."""
