"""Snapshots on other hosts, for a replica that spans several. Each host's agent serves its own.

GET  /JOB/SLOT      the metadata of each part
POST /JOB/SLOT/N    some rows or columns of a tensor of part N, as safetensors with a CRC-32
"""

import http.client
import json
import socket
import socketserver
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ntp.control.service.assignment import Host
from ntp.state.storage.parts import DamagedError, LocalPart, Part, Spans, UnreadableError

_LONGEST_REQUEST = 1 << 20


def serve_parts(address: str, job: str, paths: Callable[[int], Sequence[Path]]) -> int:
    """From a thread, for as long as the process lives. Returns the port."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 60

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
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("CRC32", str(zlib.crc32(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        daemon_threads = True
        request_queue_size = 4096

        def handle_error(self, *_: Any) -> None:
            """A reader died, as workers do."""

    server = Server((address, 0), Handler)
    threading.Thread(target=server.serve_forever, name="ntp-parts", daemon=True).start()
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


def parts_of(host: Host, job: str, slot: int, timeout_s: float) -> list[Part]:
    """None if the host does not answer."""
    where = f"the host of worker {host.first}"

    def request(path: str, body: bytes | None) -> bytes:
        connection = http.client.HTTPConnection(host.address, host.port, timeout_s)
        try:
            connection.request("GET" if body is None else "POST", f"/{job}/{slot}{path}", body)
            response = connection.getresponse()
            data = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise UnreadableError(f"{where}: {error}") from None
        finally:
            connection.close()
        if response.getheader("CRC32") != str(zlib.crc32(data)):
            raise DamagedError(f"{where} has no sound copy of a piece, or it came garbled")
        return data

    def part(index: int, header: dict[str, str]) -> Part:
        return RemotePart(f"part {index} on {where}", header, lambda x: request(f"/{index}", x))

    try:
        return [part(*pair) for pair in enumerate(json.loads(request("", None)))]
    except UnreadableError:
        return []
