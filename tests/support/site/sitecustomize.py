"""Spares each interpreter that a test starts its last collection, a quarter of its short life."""

import atexit
import gc

atexit.register(gc.freeze)
