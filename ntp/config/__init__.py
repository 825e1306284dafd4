"""Typed settings and the kinds of error."""
