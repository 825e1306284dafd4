"""Changing a GPU's power limit and clocks so that they always come back. Both outlive a process.

Before any change the old values go into a locked file, named by the GPU's UUID. They are restored
by their owner; or by a guardian process, which waits for the owner's end, however that comes; or,
if the host itself went down, by the next owner or `ntp power restore`.
"""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import IO, Any

from ntp.hardware.nvml import Gpu, NvmlError, open_gpus
from ntp.waiting import poll_until, try_lock

FORMAT = 1
_COMMAND_S = 30.0
_GUARDIAN_S = 5.0  # that one of an earlier owner may need


class LimitError(Exception):
    """The change was not made."""


def state_dir(setting: str | None) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(setting or f"{home}/ntp/power").expanduser().absolute()


class Limits:
    """Sets and restores one GPU's power limit and clock, through NVML or else `command`."""

    def __init__(self, gpu: Gpu, folder: Path, command: str | None, timeout_s: float) -> None:
        self._gpu, self._command, self._timeout_s = gpu, command, timeout_s
        self._path = folder / f"{gpu.uuid}.json"
        self._lock: IO[bytes] | None = None
        self._guardian: subprocess.Popen[bytes] | None = None

    def set(
        self, limit_mw: int, clock_mhz: int | None = None, usual_mhz: int | None = None
    ) -> None:
        """A clock is changed only from a lock at `usual_mhz`, which NVML cannot read."""
        try:
            self._own()
            saved = _read(self._path) or {"limit_mw": self._gpu.call("GetPowerManagementLimit")}
            present_mw = self._gpu.call("GetPowerManagementLimit")
            ours = [*saved.get("ours", ())[-1:], present_mw, limit_mw]
            saved |= {"format": FORMAT, "host": socket.gethostname(), "ours": ours}
            saved |= {"command": self._command, "cwd": os.getcwd()}
            saved |= {"clock_mhz": usual_mhz} if clock_mhz else {}
            _write(self._path, saved)
        except (OSError, NvmlError) as error:
            raise LimitError(f"its old limit could not be noted: {error}") from None
        _change(self._gpu, saved, limit_mw, clock_mhz)
        if (read_mw := self._gpu.read("PowerManagementLimit")) not in (None, limit_mw):  # rounded
            with contextlib.suppress(OSError):
                _write(self._path, saved | {"ours": [*ours, read_mw]})

    def restore(self) -> None:
        """Also what an earlier owner left. Raises `LimitError`, and then the note stays."""
        if self._path.exists():
            try:
                self._own()
            except OSError as error:
                raise LimitError(str(error)) from None
            _restore(self._gpu, self._path)

    def _own(self) -> None:
        if self._lock is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = _locked(self._path, _GUARDIAN_S)
        if self._guardian is None or self._guardian.poll() is not None:
            self._guardian = subprocess.Popen(
                [sys.executable, "-m", __name__, str(self._path), str(self._timeout_s)],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[self._lock.fileno()],
                start_new_session=True,
            )


def restore_all(folder: Path, timeout_s: float) -> dict[str, str]:
    """For each of this host's GPUs that has a note: what became of it."""
    outcomes, gpus = {}, {gpu.uuid: gpu for gpu in open_gpus(timeout_s)}
    for path in sorted(folder.glob("*.json")):
        try:
            if path.stem in gpus:
                with _locked(path, 0):
                    outcomes[path.stem] = _restore(gpus[path.stem], path)
            elif _read(path).get("host") == socket.gethostname():  # the folder may be shared
                raise LimitError("NVML cannot reach that GPU")
        except (LimitError, OSError) as error:
            outcomes[path.stem] = f"failed: {error}"
    return outcomes


def _restore(gpu: Gpu, path: Path) -> str:
    if not (saved := _read(path)):
        return "restored already"
    try:
        limit_mw = gpu.call("GetPowerManagementLimit")
    except NvmlError as error:
        raise LimitError(str(error)) from None
    ours = limit_mw in (saved["limit_mw"], *saved["ours"])
    wanted_mw = saved["limit_mw"] if ours else limit_mw
    if limit_mw != wanted_mw or saved.get("clock_mhz"):
        _change(gpu, saved, wanted_mw, saved.get("clock_mhz"))
    if gpu.read("PowerManagementLimit") != wanted_mw:
        raise LimitError("its old limit did not read back")
    path.unlink(missing_ok=True)
    restored = f"restored to {wanted_mw / 1000:g} W"
    return restored if ours else "left as someone else has set it since"


def _change(gpu: Gpu, note: dict[str, Any], limit_mw: int, clock_mhz: int | None) -> None:
    command, folder = note["command"], note.get("cwd", "")
    try:
        if command is None:
            gpu.call("SetPowerManagementLimit", limit_mw)
            if clock_mhz:
                gpu.call("SetGpuLockedClocks", clock_mhz, clock_mhz)
            return
        request = [gpu.uuid, f"{limit_mw / 1000:.10g}", *([str(clock_mhz)] if clock_mhz else [])]
        done = subprocess.run(
            [*shlex.split(command), *request],
            cwd=folder if os.path.isdir(folder) else None,
            capture_output=True,
            text=True,
            timeout=_COMMAND_S,
        )
    except (NvmlError, OSError, subprocess.TimeoutExpired) as error:
        raise LimitError(str(error)) from None
    if done.returncode:
        raise LimitError(f"power.command exited with code {done.returncode}: {done.stderr.strip()}")


def _locked(path: Path, patience_s: float) -> IO[bytes]:
    lock = path.with_suffix(".lock").open("a+b")
    if not poll_until(lambda: try_lock(lock), patience_s):
        lock.close()
        raise LimitError("a running job has changed its limit, and will restore it")
    return lock


def _read(path: Path) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] > FORMAT:
            raise LimitError(f"{path} has format {saved['format']}, newer than this ntp's {FORMAT}")
        return {**saved, **{key: saved[key] for key in ("limit_mw", "ours", "command")}}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        remedy = "Set the limit by hand, and delete that file"
        raise LimitError(f"{path} is damaged. {remedy}") from None


def _write(path: Path, saved: dict[str, Any]) -> None:
    with (partial := path.with_suffix(".partial")).open("w") as file:
        json.dump(saved, file)
        file.flush()
        os.fsync(file.fileno())
    partial.rename(path)


if __name__ == "__main__":  # the guardian, which holds the lock too
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    note = Path(sys.argv[1])
    for found in open_gpus(float(sys.argv[2])) if note.exists() else ():
        if found.uuid == note.stem:
            _restore(found, note)
