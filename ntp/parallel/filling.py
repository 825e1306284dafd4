from typing import Any

Init = Any


def source_for(*a):
    return None
