"""`ntp report` and `ntp dashboard`."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ntp.cli.parsers import add_address, add_command
from ntp.errors import UsageError
from ntp.terminal import say

if TYPE_CHECKING:
    from ntp.goodput.account import Account

A = TypeVar("A", bound="Account")


def add_parser(commands: Any) -> None:
    report = add_command(commands, "report", _report, "show where a run's time went")
    purpose = "serve a run's report as a live page, and its metrics"
    dashboard = add_command(commands, "dashboard", _dashboard, purpose)
    for parser in (report, dashboard):
        parser.add_argument("run", metavar="RUN", type=Path, help="the run's folder, or its log")
    report.add_argument("--json", action="store_true", help="print the report as JSON")
    html = "also write it as one page that works offline"
    report.add_argument("--html", metavar="FILE", type=Path, help=html)
    add_address(dashboard, 8470, "It asks for no password")


def _report(arguments: argparse.Namespace) -> None:
    from ntp.goodput import text
    from ntp.goodput.account import Account
    from ntp.goodput.reader import log_of

    log, out = log_of(arguments.run), arguments.html
    if out is not None and (out.suffix == ".jsonl" or (out.exists() and out.samefile(log))):
        raise UsageError(f"--html {out} would overwrite a log. Name a file such as report.html.")
    account = _read(Account(log)) if out is None else _write_page(log, out)
    if arguments.json:
        print(json.dumps(account.report(_estimate)))
    else:
        print(text.render(account, _estimate))
    if problems := account.reader.problems():
        for line in (*problems, "the report leaves those lines out, so its figures may be wrong"):
            say(f"error: {line}")
        raise SystemExit(1)


def _read(account: A) -> A:
    account.update()
    account.require_events()
    return account


def _write_page(log: Path, out: Path) -> "Account":
    from ntp.goodput import page
    from ntp.goodput.view import Viewer

    viewer = _read(Viewer(log))
    content = page.saved(viewer, _estimate)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(content)
    except OSError as error:
        raise UsageError(f"Cannot write --html {out}: {error.strerror}.") from None
    return viewer


def _estimate(*facts: Any) -> dict[str, dict[str, float]]:
    """A run with no outage does without the simulator's imports."""
    from ntp.sim.what_if import estimate

    return estimate(*facts)


def _dashboard(arguments: argparse.Namespace) -> None:
    from ntp.goodput.account import Live
    from ntp.goodput.events import FILE_NAME
    from ntp.goodput.server import Server, dashboard_routes
    from ntp.goodput.view import Viewer

    run, host, port = arguments.run, arguments.host, arguments.port
    is_log = run.is_file() or (run.suffix == ".jsonl" and not run.is_dir())
    live = Live(Viewer, run if is_log else run / FILE_NAME)
    if not (host and 0 <= port < 65536):
        raise UsageError(f"Cannot listen on {host}:{port}. Give an address, and a port to 65535.")
    try:
        server = Server(host, port, dashboard_routes(live, _estimate))
    except (OSError, TypeError) as error:
        why = getattr(error, "strerror", error)
        raise UsageError(
            f"Cannot listen on {host}:{port}: {why}. Choose another --host or --port."
        ) from None
    with server:
        with live.latest() as viewer:
            if viewer.reader.offset:
                viewer.require_events()
        when = "" if live.log.exists() else " once a job has begun its log there"
        line = f"{server.url}/ shows {run}{when}; Ctrl-C stops it"
        print(json.dumps({"url": f"{server.url}/"}) if arguments.json else line, flush=True)
        server.serve_forever()
