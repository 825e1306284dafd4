"""`ntp store`, and the commands that talk to a running job through it: status, drain, restore."""

import contextlib
import json
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.distributed import DistError

from ntp.comm.lookups import stop_reverse_lookups
from ntp.comm.store import Address, listen, serve
from ntp.control.protocol.messages import Drain, Readmit
from ntp.control.service.channel import ADDRESS_FILE, Channel
from ntp.errors import UsageError
from ntp.goodput import words
from ntp.goodput.events import FILE_NAME, last_end
from ntp.goodput.folder import is_claimed

_ANSWER_S = 15.0


@contextlib.contextmanager
def _store_errors_as_usage() -> Iterator[None]:
    try:
        yield
    except DistError:
        raise UsageError("The job's store stopped answering. Try again.") from None


@_store_errors_as_usage()
def status(run_dir: Path) -> dict[str, Any]:
    channel = _connect(run_dir)
    if channel is not None:
        return {"running": True, **channel.facts.status()}
    end = last_end(run_dir)
    return {"running": False, **{key: end.get(key) for key in ("exit_code", "reason") if end}}


def describe(facts: dict[str, Any]) -> str:
    if not facts["running"]:
        ending = f"; it ended with code {facts.get('exit_code')}: {facts.get('reason')}"
        return "not running" + ending * ("exit_code" in facts)
    by_stage = facts.get("stage_degrees") or [()] * len(facts["degrees"])  # as in an older job
    pairs = zip(by_stage, facts["degrees"], strict=True)
    degrees = ",".join(words.chain(row or [lowest]) for row, lowest in pairs) or "none yet"
    lines = [f"step {facts['step']} of {facts['count'] or '?'}, degrees {degrees}"]
    for state in dict.fromkeys(facts["workers"]):
        workers = [str(worker) for worker, own in enumerate(facts["workers"]) if own == state]
        lines.append(f"{state}: {', '.join(workers)}")
    return "\n".join(lines)


@_store_errors_as_usage()
def request(run_dir: Path, worker: int, drain: bool) -> dict[str, Any]:
    """Returns once the controller has accepted it, which is before it takes effect."""
    channel = _connect(run_dir)
    if channel is None:
        raise UsageError(f"No job is running in {run_dir}.")
    workers = len(channel.facts.status()["workers"])
    if not 0 <= worker < workers:
        raise UsageError(f"The job has no worker {worker}: they are 0 to {workers - 1}.")
    number = channel.store.add("requests", 1)
    channel.send((Drain if drain else Readmit)(worker, number))
    deadline = time.monotonic() + _ANSWER_S
    while (answer := channel.facts.take_answer(number)) is None:
        if time.monotonic() > deadline:
            raise UsageError(
                f"The job did not answer in {_ANSWER_S:g} s. See ntp status {run_dir}."
            )
        time.sleep(0.02)
    if answer:
        raise UsageError(answer)
    return {"worker": worker, "request": "drain" if drain else "restore"}


def _connect(run_dir: Path) -> Channel | None:
    if not (run_dir / FILE_NAME).is_file():
        raise UsageError(f"{run_dir} has no {FILE_NAME}. Name the run.dir of a job.")
    if not is_claimed(run_dir):
        return None
    stop_reverse_lookups()
    try:
        fields = json.loads((run_dir / ADDRESS_FILE).read_bytes())
        address = Address(fields["host"], fields["port"], fields["prefix"], _ANSWER_S)
        channel = Channel(address, _ANSWER_S)
        return channel if channel.latest().exit_code is None else None
    except (OSError, ValueError, KeyError, TypeError, DistError):
        raise UsageError(
            f"Cannot reach the job in {run_dir}. If it is not just starting, run this on one of "
            "its hosts."
        ) from None


def serve_until_stopped(host: str, port: int, as_json: bool) -> None:
    """Prints the address once it listens. SIGUSR1, a notice of preemption, is for the job alone."""
    stop_reverse_lookups()
    try:
        listener = listen(host, port)
    except (OSError, OverflowError, TypeError) as error:
        raise UsageError(
            f"Cannot listen on --host {host} --port {port}: {error}. Name an address of this host, "
            "and a free port or 0."
        ) from None
    bound, port = listener.getsockname()[:2]
    host = socket.gethostname() if bound in ("0.0.0.0", "::") else host
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    _server = serve(listener)
    address = str(Address(host, port, "", 0))
    line = json.dumps({"address": address, "host": host, "port": port}) if as_json else address
    print(line, flush=True)
    while True:
        signal.pause()
