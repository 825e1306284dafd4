"""Typed settings, and how they are loaded and checked."""
