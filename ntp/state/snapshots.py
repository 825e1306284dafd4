"""Where snapshots live: two nameless files in shared memory for each worker.

The supervisor holds them, so they outlive the worker, and vanish however the supervisor ends. The
host's other workers reach them through /proc, by paths listed in the store.
"""

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch.distributed import Store

from ntp.config.errors import UsageError
from ntp.control.messages import Archive
from ntp.state.parts import Parts

SHARED_MEMORY = "/dev/shm"
_ADVICE = "Give it more (docker run --shm-size), or set snapshot.every=0."


@contextlib.contextmanager
def buffers(store: Store) -> Iterator[tuple[str, ...]]:
    """One worker's two, by slot."""
    with contextlib.ExitStack() as stack:
        try:
            files = [stack.enter_context(tempfile.TemporaryFile(dir=SHARED_MEMORY)) for _ in "ab"]
        except OSError as error:
            raise UsageError(
                f"Snapshots need {SHARED_MEMORY}: {error.strerror}. {_ADVICE}"
            ) from None
        paths = tuple(f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in files)
        for slot, path in enumerate(paths):
            store.append(_key(slot), f"{path}\n")  # type: ignore[attr-defined]
        yield paths


def open_snapshot(store: Store, archive: Archive) -> Parts:
    paths = map(Path, store.get(_key(archive.slot)).decode().split())
    return Parts(paths, {"step": archive.step, "generation": archive.generation})


def check_room(state_bytes: int) -> None:
    """`state_bytes` is what all of this host's workers hold."""
    free = shutil.disk_usage(SHARED_MEMORY).free
    if 2 * state_bytes > free:
        raise UsageError(
            f"Snapshots need {2 * state_bytes / 1e6:,.1f} MB of {SHARED_MEMORY}, which has "
            f"{free / 1e6:,.1f} MB free. {_ADVICE}"
        )


def _key(slot: int) -> str:
    return f"snapshots/{socket.gethostname()}/{slot}"
