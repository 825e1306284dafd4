"""The HTTP servers of `ntp dashboard` and of a job's `/metrics`. They only read."""

import contextlib
import json
import os
import re
import socket
import socketserver
import time
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from prometheus_client.exposition import choose_encoder

from ntp.errors import UsageError
from ntp.goodput import metrics
from ntp.goodput.account import Live
from ntp.goodput.outages import Estimator

if TYPE_CHECKING:
    from ntp.goodput.view import Viewer

# From the query and the Accept header to a content type and a body.
Route = Callable[[Mapping[str, str], str], tuple[str, bytes]]
_JSON = "application/json"


def metrics_routes(live: Live[Any]) -> dict[str, Route]:
    registry = metrics.registry(live)

    def expose(_: Mapping[str, str], accept: str) -> tuple[str, bytes]:
        encode, content_type = choose_encoder(accept)
        return content_type, encode(registry)

    return {"/metrics": expose}


def dashboard_routes(live: "Live[Viewer]", estimator: Estimator | None) -> dict[str, Route]:
    from ntp.goodput import page  # and with it numpy, which a job's sink does without

    began = f"{time.time_ns():x}"

    def view(query: Mapping[str, str]) -> dict[str, Any]:
        """`seen` is the version that the page has, and `has` how much of each table."""
        with live.latest() as viewer:
            source, seen = f"{began}.{live.restarts}.", query.get("seen", "")
            version = f"{source}{viewer.reader.offset}.{viewer.running}"
            quiet_s = time.time() - os.path.getmtime(live.log) if viewer.reader.offset else 0.0
            news = {"version": version, "quiet_s": quiet_s}
            if version == seen:
                return news
            counts = re.findall(r"(\w+):(\d{1,15})", query.get("has", ""))
            has = {name: int(count) for name, count in counts if seen.startswith(source)}
            return news | viewer.view(estimator, has) | {"anew": not has}

    return metrics_routes(live) | {
        "/": lambda *_: ("text/html; charset=utf-8", page.render(view({}), live=True)),
        "/view.json": lambda query, _: (_JSON, json.dumps(view(query)).encode()),
    }


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, routes: Mapping[str, Route]) -> None:
        """Raises `OSError` if it cannot listen there."""
        self.routes = routes
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        status, (content_type, body) = self._answer()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def _answer(self) -> tuple[int, tuple[str, bytes]]:
        path, _, query = self.path.partition("?")
        if (route := self.server.routes.get(path)) is None:
            return 404, _error(f"There is no such page. Try {' or '.join(self.server.routes)}.")
        try:
            return 200, route(dict(parse_qsl(query)), self.headers.get("Accept", ""))
        except (UsageError, OSError) as error:
            return 503, _error(str(error))

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _error(message: str) -> tuple[str, bytes]:
    return _JSON, json.dumps({"error": message}).encode()
