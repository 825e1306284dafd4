"""The job's keys in the torch.distributed store: a queue in, and one record out."""

import re
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

from torch.distributed import DistStoreError

from ntp.comm.builder import STORE_PREFIX
from ntp.comm.store import Address
from ntp.control.protocol.messages import Message, Record, decode, encode
from ntp.control.protocol.outbox import Outbox
from ntp.control.service.facts import Facts

ADDRESS_FILE = "store.json"  # in the run's folder, for the commands that operate a job
# A watcher sleeps on the key that the next ring will set. Far older keys are deleted.
_BELLS_KEPT = 64
# The store warns at each timeout, so threads that only listen wake rarely; others bound the wait.
LISTEN = timedelta(days=7)


class DeposedError(Exception):
    """Another controller has taken the job over, or a supervisor has ended it."""


class Channel:
    """One client. Its calls are serialised, so each thread that blocks needs its own."""

    def __init__(self, address: Address, deadline_s: float | None = None) -> None:
        self.address = address
        self.store = address.connect(deadline_s)
        self.facts = Facts(self.store)
        self._outbox = Outbox(lambda term, x: self.store.queue_push(f"inbox/{term}", encode(x)))
        self._version, self._record = 0, Record()
        self._published = b""

    def send(self, message: Message) -> None:
        """Does not wait for the store: use `flush` if the process is about to end."""
        self._outbox.send(message)

    def flush(self) -> None:
        self.store.add("version", 0)

    def follow(self, record: Record) -> None:
        """Address the record's controller from now on."""
        self._outbox.follow(record.term)

    def latest(self) -> Record:
        if (version := self.store.add("version", 0)) != self._version:
            self._version, self._record = version, decode(self.store.get("record"))
            self.follow(self._record)
        return self._record

    def receive(self, term: int) -> Message | None:
        try:
            return decode(self.store.queue_pop(f"inbox/{term}"))
        except DistStoreError:
            return None  # nothing came in time

    def leftovers(self, term: int) -> list[Message]:
        """The messages that an earlier controller left unread."""
        found = []
        for _ in range(self.store.queue_len(f"inbox/{term}")):
            try:
                found.append(decode(self.store.queue_pop(f"inbox/{term}", False)))
            except DistStoreError:
                break  # it lives after all, and took the rest
        return found

    def seize(self, after: Record | None, host: int) -> Record:
        """Become the controller that follows the one of `after`; or, with None, the first."""
        record = Record(controller=host)
        if after is not None:
            self._published = self.store.get("record")
            record = decode(self._published)
            if record.term != after.term or record.exit_code is not None:
                if self.latest() == after:  # whoever wrote it died before saying so
                    self._announce_record()
                raise DeposedError
            record = replace(record, term=record.term + 1, controller=host)
        self.publish(record)
        return record

    def publish(self, record: Record) -> None:
        text = encode(record).encode()
        if self.store.compare_set("record", self._published, text) != text:  # type: ignore[arg-type]
            raise DeposedError
        self._published = text
        self._announce_record()

    def check_term(self, term: int) -> None:
        """Raise `DeposedError` if the controller of that term is the job's no longer."""
        if (
            record := decode(self.store.get("record"))
        ).term != term or record.exit_code is not None:
            raise DeposedError

    def overrule(self, record: Record) -> None:
        """End the job in place of a controller."""
        self.store.set("record", encode(record))
        self._announce_record()

    def _announce_record(self) -> None:
        self.store.add("version", 1)
        self.ring()

    def ring(self) -> None:
        """Wake the listeners. Also with no news, now and then: networks drop idle connections."""
        rings = self.store.add("rings", 1)
        for number in (rings - 1, rings):  # the last to ring may have died halfway
            self.store.set(f"bell/{number}", "")
        self.store.delete_key(f"bell/{rings - _BELLS_KEPT}")

    def forget_groups(self, before: int) -> None:
        """Delete the keys with which the groups of earlier generations met."""
        for key in self.store.list_keys():
            match = re.match(rf"/*{STORE_PREFIX}/(\d+)/", key)
            if match and int(match[1]) < before:
                self.store.delete_key(key)

    def listen_for_records(self, deliver: Callable[[Record | Exception], None]) -> None:
        """From a thread; last of all, the error that ends it."""
        store = self.address.connect()
        store.set_timeout(LISTEN)

        def loop() -> None:
            seen = 0
            while True:
                try:
                    rings = store.add("rings", 0)
                    if (version := store.add("version", 0)) == seen:
                        store.wait([f"bell/{rings + 1}"])
                        continue
                    seen, record = version, decode(store.get("record"))
                    self.follow(record)
                    deliver(record)
                except DistStoreError:
                    continue  # nothing came for a week
                except Exception as error:
                    return deliver(error)

        threading.Thread(target=loop, name="ntp-records", daemon=True).start()
