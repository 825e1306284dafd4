"""A run's folder, and the lock that keeps a second job out of it.

Worker 0's host takes it exclusively, and then each of the job's hosts shares it. So the folder
stays claimed for as long as any of them lives.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ntp.errors import UsageError
from ntp.goodput.events import FILE_NAME, check_log, last_event, prepare_log
from ntp.waiting import poll_until, try_lock

_LOCK = "lock"
_PATIENCE_S = 1.0  # for `is_claimed` to look
_LOOK_S = 0.02  # for another that looks to let go
_LEAVING_S = 120.0  # for the hosts of a job that has ended to exit, or their NFS leases to expire


@dataclass(frozen=True)
class RunFolder:
    """The folder that a job locked, wherever it is moved, and whatever takes its old name."""

    name: str = ""  # when the job began
    handle: str = ""  # the path in /proc of a supervisor's descriptor for it
    lock: int = 0  # the inode of its lock

    def path(self) -> Path:
        """For reading and writing. Raises `OSError` if the folder is this job's no longer."""
        if not os.stat(self.handle).st_nlink:
            raise OSError(errno.ENOENT, f"run.dir={self.name} has been deleted")
        with contextlib.suppress(FileNotFoundError):
            if Path(self.handle, _LOCK).stat().st_ino != self.lock:
                raise OSError(errno.EBUSY, f"another job has taken run.dir={self.name}")
        return Path(self.handle)

    def present_name(self) -> str:
        """It does not wait for the disk."""
        return os.readlink(self.handle)

    def current(self) -> Path:
        """`path`, by a name that other programs can use."""
        handle, name = self.path(), Path(self.present_name())
        return name if name.exists() and name.samefile(handle) else handle


@contextlib.contextmanager
def hold_folder(run_dir: Path) -> Iterator[RunFolder]:
    """For this process and its children. The job has claimed the folder."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(run_dir, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            lock = os.stat(_LOCK, dir_fd=descriptor).st_ino
        except OSError as error:
            raise _unwritable(str(run_dir), error) from None
        yield RunFolder(str(run_dir), f"/proc/{os.getpid()}/fd/{descriptor}", lock)


@contextlib.contextmanager
def claim_run_dir(setting: str | None) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        try:
            folder = _new_folder() if setting is None else Path(setting).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            check_log(folder)
            if os.path.lexists(saves := folder / "checkpoints") and not saves.is_dir():
                raise UsageError(f"{saves} is no folder, nor a link to one. Move it away.")
            lock = stack.enter_context((folder / _LOCK).open("a+b"))
            if not _await_lock(lock, folder):
                raise UsageError(
                    f"Another job is running in run.dir={setting}. Stop it, or name another folder."
                )
            prepare_log(folder)
            fcntl.flock(lock, fcntl.LOCK_SH)
        except OSError as error:
            raise _unwritable(setting or "runs/", error) from None
        yield folder.resolve()


@contextlib.contextmanager
def share_claim(run_dir: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((run_dir / _LOCK).open("a+b")), fcntl.LOCK_SH)
        except OSError as error:
            raise _unwritable(str(run_dir), error) from None
        yield


def is_claimed(run_dir: Path) -> bool | None:
    """Whether a job is running in the folder. None if none ever did, as in a copy of its log."""
    path = run_dir / _LOCK
    try:
        with path.open("r+b" if os.access(path, os.W_OK) else "rb") as lock:
            return not poll_until(lambda: try_lock(lock), _LOOK_S, _LOOK_S / 4)
    except FileNotFoundError:
        return None
    except OSError:  # another user's run on NFS, so only its store can tell
        return True


def _await_lock(lock: IO[bytes], folder: Path) -> bool:
    began = time.monotonic()
    while not try_lock(lock):
        ended = (folder / FILE_NAME).exists() and last_event(folder).get("event") == "end"
        if time.monotonic() - began >= (_LEAVING_S if ended else _PATIENCE_S):
            return False
        time.sleep(0.05)
    return True


def _unwritable(name: str, error: OSError) -> UsageError:
    return UsageError(f"Cannot write to run.dir={name}: {error.strerror}. Name another one.")


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
