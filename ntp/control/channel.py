"""The job's keys in the torch.distributed store: one queue in, and one record out."""

import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError, PrefixStore, Store, TCPStore

from ntp.comm.mesh import STORE_PREFIX
from ntp.config.errors import InvariantError
from ntp.control.messages import Message, Record, decode, encode

ADDRESS_FILE = "store.json"  # in the run's folder, for the commands that operate a job
# A watcher sleeps on the key that the next version will set. Far older keys are deleted.
_BELLS_KEPT = 64
# The store warns at each timeout, so threads that only listen wake rarely; others bound the wait.
_LISTEN = timedelta(days=7)


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    prefix: str
    timeout_s: float

    def connect(self) -> Store:
        client = TCPStore(self.host, self.port, timeout=timedelta(seconds=self.timeout_s))
        return PrefixStore(self.prefix, client)


class Channel:
    """One client. Its calls are serialised, so each thread that blocks needs its own."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.store = address.connect()
        self._published = ""

    def send(self, message: Message) -> None:
        """Does not wait for the store: use `flush` if the process is about to end."""
        self.store.queue_push("inbox", encode(message))

    def flush(self) -> None:
        self.version()

    def version(self) -> int:
        return self.store.add("version", 0)

    def record(self) -> Record:
        record: Record = decode(self.store.get("record"))
        return record

    def publish(self, record: Record) -> None:
        text = encode(record)
        if self.store.compare_set("record", self._published, text) != text.encode():
            raise InvariantError("another controller has written this job's record")
        self._published = text
        self._ring()

    def overrule(self, record: Record) -> None:
        """End the job in place of a controller that has died."""
        self.store.set("record", encode(record))
        self._ring()

    def _ring(self) -> None:
        version = self.store.add("version", 1)
        self.store.set(f"bell/{version}", "")
        self.store.delete_key(f"bell/{version - _BELLS_KEPT}")

    def show(self, status: dict[str, Any]) -> None:
        self.store.set("status", json.dumps(status))

    def status(self) -> dict[str, Any]:
        return json.loads(self.store.get("status"))

    def answer(self, request: int, refusal: str) -> None:
        self.store.set(f"answer/{request}", json.dumps(refusal))

    def take_answer(self, request: int) -> str | None:
        key = f"answer/{request}"
        if not self.store.check([key]):
            return None
        refusal = json.loads(self.store.get(key))
        self.store.delete_key(key)
        return refusal

    def forget_groups(self, before: int) -> None:
        """Delete the keys with which the groups of earlier generations met."""
        for key in self.store.list_keys():
            match = re.match(rf"/*{STORE_PREFIX}/(\d+)/", key)
            if match and int(match[1]) < before:
                self.store.delete_key(key)

    def listen_for_messages(self, deliver: Callable[[Message | Exception], None]) -> None:
        self._listen("ntp-inbox", lambda channel: decode(channel.store.queue_pop("inbox")), deliver)

    def listen_for_records(self, deliver: Callable[[Record | Exception], None]) -> None:
        seen = 0

        def next_record(channel: Channel) -> Record:
            nonlocal seen
            if (version := channel.version()) == seen:
                channel.store.wait([f"bell/{seen + 1}"])
            seen = max(version, seen + 1)
            return channel.record()

        self._listen("ntp-records", next_record, deliver)

    def _listen(
        self, name: str, fetch: Callable[["Channel"], Any], deliver: Callable[[Any], None]
    ) -> None:
        """Deliver what `fetch` gets, from a thread; last of all, the error that ends it."""
        channel = Channel(self.address)
        channel.store.set_timeout(_LISTEN)

        def loop() -> None:
            while True:
                try:
                    deliver(fetch(channel))
                except DistStoreError:
                    continue  # nothing came for a week
                except Exception as error:
                    return deliver(error)

        threading.Thread(target=loop, name=name, daemon=True).start()
