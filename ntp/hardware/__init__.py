"""Devices and their power limits."""
