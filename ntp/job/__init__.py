"""The user's loop, the commit and recovery."""
