"""Snapshots on other hosts, for a replica that spans several. Each host's agent serves its own.

GET  /JOB/SLOT      the metadata of each part
POST /JOB/SLOT/N    some rows or columns of a tensor of part N, as safetensors with a CRC-32

With UCX, a POST brings the reader's metadata, and its answer has the server's and a length in place
of a body. The reader then reads the bytes, and keeps the connection for its next piece.
"""

import base64
import contextlib
import http.client
import json
import socket
import socketserver
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ntp.comm import nixl
from ntp.comm.ucx import UcxError
from ntp.comm.ucx_bytes import ByteLink
from ntp.control.service.assignment import Host
from ntp.errors import UsageError
from ntp.state.storage.parts import DamagedError, LocalPart, Part, Spans, UnreadableError

_LONGEST_REQUEST = 1 << 20
_IDLE_S = 60.0  # after which a server drops a connection


def serve_parts(
    address: str, job: str, paths: Callable[[int], Sequence[Path]], ucx: bool = False
) -> int:
    """From a thread, for as long as the process lives. Returns the port."""

    class Handler(BaseHTTPRequestHandler):
        timeout, protocol_version, disable_nagle_algorithm = _IDLE_S, "HTTP/1.1", True
        _link: ByteLink | None = None

        def do_GET(self) -> None:
            self._answer(lambda files: json.dumps([_metadata(path) for path in files]).encode())

        def do_POST(self) -> None:
            def rows(files: Sequence[Path]) -> bytes:
                size = min(int(self.headers["Content-Length"]), _LONGEST_REQUEST)
                return _rows(
                    files[int(self.path.split("/")[3])], *json.loads(self.rfile.read(size))
                )

            self._answer(rows)

        def _answer(self, make: Callable[[Sequence[Path]], bytes]) -> None:
            try:
                _, named, slot, *_ = self.path.split("/")
                if named != job:
                    raise ValueError("another job")
                body = make(paths(int(slot)))
            except (OSError, UnreadableError, ValueError, TypeError, LookupError):
                return self.send_error(404)
            link = None
            with contextlib.suppress(UcxError):  # then it goes by HTTP
                link = self._link_to(self.headers["UCX"]) if ucx and "UCX" in self.headers else None
            self.send_response(200)
            self.send_header("Content-Length", "0" if link else str(len(body)))
            self.send_header("CRC32", str(zlib.crc32(body)))
            if link:
                self.send_header("UCX", base64.b64encode(link.metadata).decode())
                self.send_header("UCX-Length", str(len(body)))
            self.end_headers()
            (link.send if link else self.wfile.write)(body)

        def _link_to(self, reader: str) -> ByteLink:
            self._link = self._link or ByteLink("the snapshot's host", address, _IDLE_S)
            self._link.connect(base64.b64decode(reader))
            return self._link

        def finish(self) -> None:
            if self._link is not None:
                self._link.close()
            super().finish()

        def log_message(self, *_: Any) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        daemon_threads = True
        request_queue_size = 4096

        def handle_error(self, *_: Any) -> None:
            """A reader died, as workers do."""

    def serve() -> None:
        if ucx:  # a process's first agent is slow to start
            with contextlib.suppress(UsageError):  # which the host's workers report
                ByteLink("a first agent", address, _IDLE_S).close()
        server.serve_forever()

    if ucx:
        with contextlib.suppress(UsageError):
            nixl.load(address)
    server = Server((address, 0), Handler)
    threading.Thread(target=serve, name="ntp-parts", daemon=True).start()
    return server.server_address[1]


def _metadata(path: Path) -> dict[str, str]:
    try:
        return LocalPart(path).metadata()
    except UnreadableError:
        return {}


def _rows(path: Path, key: str, place: dict[str, Any], dim: int | None, spans: Spans) -> bytes:
    found = LocalPart(path).read(key, place, dim, spans)
    return safetensors.torch.save({"values": found[0] if dim is None else torch.cat(found, dim)})


@dataclass(frozen=True)
class RemotePart:
    name: str
    header: dict[str, str]
    fetch: Callable[[bytes], bytes]

    def metadata(self) -> dict[str, str]:
        return self.header

    def read(self, key: str, place: dict[str, Any], dim: int | None, spans: Spans) -> list[Tensor]:
        request = json.dumps([key, place, dim, spans]).encode()
        values = safetensors.torch.load(self.fetch(request))["values"]
        return [values] if dim is None else list(values.split([n for _, n in spans], dim))


class PartClient:
    """A connection to one host's server. With `ucx_address`, this host's, pieces come by UCX."""

    def __init__(
        self, host: Host, job: str, slot: int, timeout_s: float, ucx_address: str | None = None
    ) -> None:
        self._where, self._root = f"the host of worker {host.first}", f"/{job}/{slot}"
        self._timeout_s, self._ucx_address = timeout_s, ucx_address
        self._connection = http.client.HTTPConnection(host.address, host.port, timeout_s)
        self._link: ByteLink | None = None
        self._used = time.monotonic()

    def parts(self) -> list[Part]:
        """None if the host does not answer."""

        def part(index: int, header: dict[str, str]) -> Part:
            name = f"part {index} on {self._where}"
            return RemotePart(name, header, lambda body: self._request(f"/{index}", body))

        try:
            return [part(*pair) for pair in enumerate(json.loads(self._request("", None)))]
        except UnreadableError:
            return []

    def close(self) -> None:
        """A later request connects again."""
        self._connection.close()
        if self._link is not None:
            self._link.close()
        self._link = None

    def _request(self, path: str, body: bytes | None) -> bytes:
        if time.monotonic() - self._used > _IDLE_S / 2:
            self.close()
        try:
            data, crc32 = self._fetch(path, body)
        except (OSError, http.client.HTTPException, UcxError) as error:
            self.close()
            if isinstance(error, UcxError):  # the host has just answered by HTTP
                self._ucx_address = None
                return self._request(path, body)
            raise UnreadableError(f"{self._where}: {error}") from None
        self._used = time.monotonic()
        if crc32 != str(zlib.crc32(data)):
            self.close()
            raise DamagedError(f"{self._where} has no sound copy of a piece, or it came garbled")
        return data

    def _fetch(self, path: str, body: bytes | None) -> tuple[bytes, str | None]:
        headers = {}
        if body is not None and self._ucx_address is not None:
            self._link = self._link or ByteLink("a reader", self._ucx_address, self._timeout_s)
            headers["UCX"] = base64.b64encode(self._link.metadata).decode()
        method = "GET" if body is None else "POST"
        self._connection.request(method, self._root + path, body, headers)
        response = self._connection.getresponse()
        data = response.read()
        if self._link is not None and (server := response.getheader("UCX")):
            self._link.connect(base64.b64decode(server))
            data = self._link.receive(int(response.getheader("UCX-Length", "0")))
        return data, response.getheader("CRC32")
