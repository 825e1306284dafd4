"""The controller, a state machine with no I/O, and its parts."""
