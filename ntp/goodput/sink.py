"""The process that exports a run to wandb or Prometheus. It reads the log, so no worker waits.

It is started with `FINISH` blocked, which the job sends at its end.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

FINISH = signal.SIGRTMIN  # which nobody else sends
EXPLAINED = 3  # the exit code of a sink that has said what is wrong
_POLL_S = 1.0
_LAST_SCRAPE_S = 20.0


def main(kind: str, log: str, *settings: str) -> None:
    try:
        if kind == "wandb":
            _wandb(Path(log), *settings)
        else:
            _prometheus(Path(log), *settings)
    except Exception as error:
        _say(f"warning: the {kind} sink failed, and training goes on: {error}")
        os._exit(EXPLAINED)


def _wandb(log: Path, project: str) -> None:
    os.environ.pop("WANDB_SERVICE", None)  # of a run that the user's script has begun
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    from ntp.goodput.tracking import Tracker

    tracker = Tracker(log, project, _say)
    while signal.sigtimedwait([FINISH], _POLL_S) is None:
        tracker.follow()
    tracker.finish()


def _prometheus(log: Path, host: str, port: str) -> None:
    from ntp.goodput.account import Account, Live
    from ntp.goodput.server import Server, metrics_routes

    live, scrapes = Live(Account, log, in_job=True), [0.0]
    expose = metrics_routes(live)["/metrics"]

    def counted(query: Mapping[str, str], accept: str) -> tuple[str, bytes]:
        scrapes[0] = time.monotonic()
        return expose(query, accept)

    try:
        server = Server(host, int(port), {"/metrics": counted})
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    _say(f"metrics are at {server.url}/metrics")
    while signal.sigtimedwait([FINISH], _POLL_S) is None:
        with live.latest():
            pass
    # So that Prometheus sees the end, and can tell it from a job that vanished.
    ended = time.monotonic()
    while 0 < scrapes[0] < ended and time.monotonic() < scrapes[0] + _LAST_SCRAPE_S:
        time.sleep(0.05)
    time.sleep(0.5 * (scrapes[0] > 0))  # for the answer to leave


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stderr.fileno(), f"ntp: {line}\n".encode(errors="replace"))
