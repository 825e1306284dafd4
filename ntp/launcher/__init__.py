"""Supervisors, and the processes that they start."""
