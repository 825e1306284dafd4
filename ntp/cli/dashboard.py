"""`ntp dashboard`."""

import argparse
import json
from pathlib import Path
from typing import Any

from ntp.cli.parsers import add_command
from ntp.errors import UsageError


def add_parser(commands: Any) -> None:
    purpose = "serve a run's report as a live page, and its metrics"
    parser = add_command(commands, "dashboard", purpose)
    parser.add_argument("run", metavar="RUN", type=Path, help="the run's folder, or its log")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on (default: %(default)s). It asks for no password",
    )
    parser.add_argument("--port", type=int, default=8470, help="0 for any (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the address as JSON")
    parser.set_defaults(command=_dashboard)


def _dashboard(arguments: argparse.Namespace) -> None:
    from ntp.goodput.live import Live
    from ntp.goodput.page import Viewer
    from ntp.goodput.reader import log_of
    from ntp.goodput.server import Server, dashboard_routes

    host, port, live = arguments.host, arguments.port, Live(Viewer, log_of(arguments.run))
    if not (host and 0 <= port < 65536):
        raise UsageError(f"Cannot listen on {host}:{port}. Give an address, and a port to 65535.")
    try:
        server = Server(host, port, dashboard_routes(live))
    except (OSError, TypeError) as error:
        why = getattr(error, "strerror", error)
        raise UsageError(
            f"Cannot listen on {host}:{port}: {why}. Choose another --host or --port."
        ) from None
    with server:
        with live.latest() as viewer:
            if viewer.reader.offset:
                viewer.require_events()
        line = f"{server.url}/ shows {arguments.run}; Ctrl-C stops it"
        print(json.dumps({"url": f"{server.url}/"}) if arguments.json else line, flush=True)
        server.serve_forever()
