"""Spares each interpreter that a test starts most collections, a third of its short life."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
