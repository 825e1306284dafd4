"""Units, layouts and the planner: pure Python over ranges, with no torch and no I/O."""
