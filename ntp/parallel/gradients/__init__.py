"""Gradient accumulation and sync."""
