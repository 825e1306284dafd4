"""Fault injection, and telling a device's errors from the program's."""
