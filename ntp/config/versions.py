"""The oldest releases of torch and transformers that ntp is tested on. It refuses older ones."""

import re
from types import ModuleType

from ntp.errors import UsageError

OLDEST = {"torch": (2, 11), "transformers": (5, 17)}


def release(library: ModuleType) -> tuple[int, ...]:
    """Major and minor, so that a build such as 2.11.0a0+nv26.2 counts as its release."""
    return tuple(map(int, re.findall(r"\d+", library.__version__)[:2]))


def refuse_older(library: ModuleType) -> None:
    name = library.__name__
    if release(library) < OLDEST[name]:
        oldest = ".".join(map(str, OLDEST[name]))
        raise UsageError(
            f"ntp needs {name} {oldest} or later, and this is {library.__version__}. Run "
            f'pip install "{name}>={oldest}".'
        )
