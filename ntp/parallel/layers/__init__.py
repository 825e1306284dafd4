"""The sharded layers, and the collectives at their edges."""
