"""Outages for the simulator and for experiments, from traces or a rate."""
