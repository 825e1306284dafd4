"""`ntp report`."""

import argparse
import json
from pathlib import Path
from typing import Any

from ntp.cli.parsers import add_command
from ntp.errors import UsageError
from ntp.terminal import say


def add_parser(commands: Any) -> None:
    purpose = "show where a run's time went"
    parser = add_command(commands, "report", purpose)
    parser.add_argument("run", metavar="RUN", type=Path, help="the run's folder, or its log")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--html", metavar="FILE", type=Path, help="also write it as one page that works offline"
    )
    parser.set_defaults(command=_report)


def _report(arguments: argparse.Namespace) -> None:
    from ntp.goodput import page, text
    from ntp.goodput.account import Account
    from ntp.goodput.reader import log_of

    log, out = log_of(arguments.run), arguments.html
    if out is not None and (out.suffix == ".jsonl" or (out.exists() and out.samefile(log))):
        raise UsageError(f"--html {out} would overwrite a log. Name a file such as report.html.")
    account = Account(log) if out is None else page.Viewer(log)
    account.read()
    account.require_events()
    if isinstance(account, page.Viewer):
        content = page.render(account.view())
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            out.write_bytes(content)
        except OSError as error:
            raise UsageError(f"Cannot write --html {out}: {error.strerror}.") from None
    report = account.report()
    print(json.dumps(report) if arguments.json else text.render(report))
    if problems := account.reader.problems():
        for line in (*problems, "the report leaves those lines out, so its figures may be wrong"):
            say(f"error: {line}")
        raise SystemExit(1)
