"""`ntp store`."""

import json
import signal
import socket

from ntp.comm.lookups import stop_reverse_lookups
from ntp.comm.store import Address, listen, serve
from ntp.errors import UsageError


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
