"""Makes groups ready for use, in a thread that can be abandoned: a dead member would block it."""

import contextlib
import threading
from collections.abc import Callable, Sequence

from torch.distributed import DistError, PrefixStore, Store

from ntp.comm.group import Group

STORE_PREFIX = "groups"  # then comes the generation that the keys are for


class Builder:
    """Builds a list of groups. All workers take theirs in one order, so none waits in a circle.

    NCCL builds a communicator in threads of its own, so all are begun before any is waited for.
    That launches nothing, and may go on beside training. A warm-up does launch, so it may not: it
    is left out unless `warm_in` gives the generation for whose start the training thread waits.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        connect: Callable[[], Store],
        warm_in: int | None = None,
        on_done: Callable[[], None] = lambda: None,
    ) -> None:
        self.done = threading.Event()
        self.current: Group | None = None  # the one waited for
        self.error: Exception | None = None
        self._connect, self._on_done = connect, on_done
        self._new = [(group, group.name) for group in groups if not group.built]
        cold = [group for group in groups if group.cold and warm_in is not None]
        self._cold = [(group, f"{warm_in}/warm-up/{group.name}") for group in cold]
        threading.Thread(target=self._run, name="ntp-groups", daemon=True).start()

    def abandon(self) -> None:
        """Abort its groups, and call off the roll calls that other members may be waiting in."""

        def release() -> None:
            with contextlib.suppress(DistError):
                client = self._connect()
                for _, prefix in (*self._new, *self._cold):
                    _keys(prefix, client).compare_set("roll", "", "abandoned")

        for group, _ in (*self._new, *self._cold):
            group.abort()
        threading.Thread(target=release, name="ntp-abandon", daemon=True).start()

    def _run(self) -> None:
        try:
            if self._new or self._cold:
                self._build(self._connect())  # its own client, since one's calls are serialised
        except Exception as error:
            self.error = error.with_traceback(None)  # whose frames hold sockets, in a cycle
            self.abandon()
        finally:
            self.done.set()
        with contextlib.suppress(DistError):  # the store is gone, and so is the job
            self._on_done()

    def _build(self, client: Store) -> None:
        for group, prefix in self._new:
            group.connect(self._call_roll(group, _keys(prefix, client)))
        for group, _ in self._new:
            self.current = group
            group.await_built()
        for group, prefix in self._cold:
            self._call_roll(group, _keys(prefix, client))
            group.warm_up()

    def _call_roll(self, group: Group, store: Store) -> Store:
        """Wait for all members. Unlike the back end's own waits, this can be called off."""
        self.current = group
        if store.add("present", 1) == group.size:
            store.compare_set("roll", "", "complete")
        if store.get("roll") != b"complete":
            raise DistError("a member gave up on it")
        return store


def _keys(prefix: str, client: Store) -> Store:
    return PrefixStore(f"{STORE_PREFIX}/{prefix}", client)
