"""Iterable datasets: a fixed number of streams, whose order does not depend on the layout."""
