"""Where a worker's snapshots live: two nameless files in shared memory, and two for frozen weights.

The supervisor holds them, so they outlive the worker, and vanish however the supervisor ends. The
host's other workers reach them through /proc, by paths listed in the store; other hosts, through
its agent.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch.distributed import Store

from ntp.errors import UsageError
from ntp.hardware.cgroups import free_memory_bytes

SHARED_MEMORY = "/dev/shm"
FROZEN_SLOTS = (2, 3)  # the second is used only while they change hands
_ADVICE = "Give it more (docker run --shm-size), or set snapshot.every=0."


@contextlib.contextmanager
def buffers(store: Store, worker: int) -> Iterator[tuple[str, ...]]:
    """A worker's buffers, by slot."""
    with contextlib.ExitStack() as stack:
        try:
            files = [stack.enter_context(tempfile.TemporaryFile(dir=SHARED_MEMORY)) for _ in "abcd"]
        except OSError as error:
            raise UsageError(
                f"Snapshots need {SHARED_MEMORY}: {error.strerror}. {_ADVICE}"
            ) from None
        names = tuple(f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in files)
        store.set(_key(worker), " ".join(names))
        yield names


def paths(store: Store, workers: Iterable[int], slot: int) -> list[Path]:
    """The paths of those workers' buffers, and then of their frozen weights."""
    keys = [key for key in map(_key, workers) if store.check([key])]
    names = [store.get(key).decode().split() for key in keys]
    return [Path(own[n]) for slots in ([slot], FROZEN_SLOTS) for own in names for n in slots]


def check_room(needed: int) -> None:
    """`needed` is the bytes of all of this host's buffers."""
    free = shutil.disk_usage(SHARED_MEMORY).free
    if needed > free:
        raise UsageError(
            f"Snapshots need {needed / 1e6:,.1f} MB of {SHARED_MEMORY}, which has "
            f"{free / 1e6:,.1f} MB free. {_ADVICE}"
        )
    allowed = free_memory_bytes()
    if allowed is not None and needed > allowed:
        raise UsageError(
            f"Snapshots need {needed / 1e6:,.1f} MB of {SHARED_MEMORY}, which counts "
            f"against this job's memory limit, and {allowed / 1e6:,.1f} MB of that is left. Raise "
            "it (Slurm's --mem=0, or the container's limit), or set snapshot.every=0."
        )


def _key(worker: int) -> str:
    return f"snapshots/{worker}"
