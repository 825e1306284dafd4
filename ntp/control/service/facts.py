"""Values that the job's processes share through the store, beside the messages and the record."""

import json
import math
from typing import Any

from torch.distributed import Store

from ntp.control.protocol.messages import Archive, Fired, decode, encode
from ntp.control.service.assignment import Host


class Facts:
    def __init__(self, store: Store) -> None:
        self._store = store

    def set_status(self, status: dict[str, Any]) -> None:
        self._store.set("status", json.dumps(status))

    def status(self) -> dict[str, Any]:
        return json.loads(self._store.get("status"))

    def logged_steps(self) -> int:
        return self.status()["step"] if self._store.check(["status"]) else 0

    def set_snapshot(self, snapshot: Archive) -> None:
        """One that a vote has confirmed. It outlives all the workers and the controller."""
        self._set_archives(f"confirmed/{snapshot.slot}", [snapshot])

    def snapshots(self) -> list[Archive]:
        return [one for slot in (0, 1) for one in self._archives(f"confirmed/{slot}") or ()]

    def set_checkpoints(self, checkpoints: list[Archive]) -> None:
        self._set_archives("checkpoints", checkpoints)

    def checkpoints(self) -> list[Archive] | None:
        """So that a new controller need not ask the disk. None until they have been listed."""
        return self._archives("checkpoints")

    def _set_archives(self, key: str, archives: list[Archive]) -> None:
        self._store.set(key, json.dumps(list(map(vars, archives))))

    def _archives(self, key: str) -> list[Archive] | None:
        known = self._store.check([key])
        return [Archive(**one) for one in json.loads(self._store.get(key))] if known else None

    def set_fired(self, fired: Fired) -> None:
        """An injected fault may kill both its worker and the controller that was to log it."""
        self._store.set(f"last-fired/{fired.index}", encode(fired))

    def last_fired(self, faults: int) -> list[Fired]:
        keys = [f"last-fired/{index}" for index in range(faults)]
        return [decode(self._store.get(key)) for key in keys if self._store.check([key])]

    def set_boosts(self, boosts: dict[int, tuple[float, float]]) -> None:
        """For each worker that has one: its power limit and its speed, against the usual."""
        self._store.set("boosts", json.dumps(list(boosts.items())))

    def boosts(self) -> dict[int, tuple[float, float]]:
        text = self._store.compare_set("boosts", "", "[]")
        return {worker: (ratio, speed) for worker, (ratio, speed) in json.loads(text)}

    def set_gpu(self, worker: int, uuid: str) -> None:
        self._store.set(f"gpus/{worker}", uuid)

    def gpu_of(self, worker: int) -> str:
        """Its UUID, or "" before the worker has found it."""
        return self._store.compare_set(f"gpus/{worker}", "", "").decode()

    def set_goodput(self, goodput: float) -> None:
        self._store.set("goodput", repr(goodput))

    def goodput(self) -> float:
        return float(self._store.get("goodput")) if self._store.check(["goodput"]) else math.nan

    def answer(self, request: int, refusal: str) -> None:
        self._store.set(f"answer/{request}", json.dumps(refusal))

    def take_answer(self, request: int) -> str | None:
        key = f"answer/{request}"
        if not self._store.check([key]):
            return None
        refusal = json.loads(self._store.get(key))
        self._store.delete_key(key)
        return refusal

    def announce(self, host: Host) -> None:
        known = self._store.check([f"hosts/{host.first}"])
        self._store.set(f"hosts/{host.first}", json.dumps(vars(host)))
        if not known:
            self._store.append("hosts", f"hosts/{host.first} ")  # type: ignore[attr-defined]

    def hosts(self) -> list[Host]:
        """Of a job that has several. Some may be dead."""
        keys = self._store.get("hosts").decode().split() if self._store.check(["hosts"]) else []
        return [Host(**json.loads(text)) for text in self._store.multi_get(keys)] if keys else []

    def supervisor_pids(self, host: Host) -> dict[int, int]:
        """By the first worker that each supervises."""
        keys, store = {worker: supervisor_key(worker) for worker in host.workers}, self._store
        return {w: int(store.get(key).split()[0]) for w, key in keys.items() if store.check([key])}


def supervisor_key(worker: int) -> str:
    return f"supervisors/{worker}"


def broken_key(worker: int) -> str:
    """Set by an injected fault whose device is to fail its probes."""
    return f"broken/{worker}"


def unfit_key(worker: int) -> str:
    """Set by the monitor while the worker's GPU must not be used."""
    return f"unfit/{worker}"
