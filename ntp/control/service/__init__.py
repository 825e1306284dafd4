"""The control plane's I/O: the store, the clock and the event log."""
