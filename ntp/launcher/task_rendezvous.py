"""How the tasks of srun or mpirun find each other, once in each script.

Task 0 starts a store on any free port, and tells that port to whoever connects to its *greeter*.
On one node the greeter is an abstract socket named for the launch. On several it takes the first
free one of a few ports that follow from the launch's name. The greeting carries that name, and the
others send nothing until they have read it, so launches that share a node never mix.

Each task then writes its report to the store, and task 0 writes each one's place.
"""

import contextlib
import hashlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed import Store

from ntp.comm.store import LOOPBACK, Address, listen
from ntp.config.settings import Config
from ntp.errors import UsageError
from ntp.hardware.identity import visible_names
from ntp.launcher.launch_store import FAREWELL_S, await_farewells, start_store
from ntp.launcher.site import Launcher
from ntp.launcher.task import Task
from ntp.launcher.task_ranks import SEPARATE_JOBS, TaskReport, rank_tasks
from ntp.terminal import say

_PORTS = range(20000, 29000)  # below torch's usual ones, and those that Linux picks
_TRIED_PORTS = 4
_POLL_S = 0.05
_GREETING_S = 2.0
_QUIET_S = 15.0  # after which a wait says what it is for
_REFUSING_S = 60.0  # the longest that a task waits only so that its error is said once
_REFUSED = "refused"
_places: dict[Task, Launcher | None] = {}


class RefusedError(Exception):
    """The launch cannot run, and one of its tasks has said why."""


def meet(task: Task, settings: Callable[[], Config]) -> Launcher | None:
    """This task's place. None if it runs as a plain process would."""
    if task not in _places:
        config: Config | UsageError
        try:
            config = settings()
        except UsageError as error:
            config = error
        if isinstance(config, Config) and config.cluster.workers is not None:
            return None  # a node that needs no word from its launcher
        _places[task] = _TaskRendezvous(task, config).run()
    return _places[task]


class _TaskRendezvous:
    def __init__(self, task: Task, config: Config | UsageError) -> None:
        self._task, self._config = task, config
        address, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
        digest = hashlib.sha256(f"{task.launcher} {task.launch} {port}".encode())
        self._name = f"ntp-{digest.hexdigest()[:32]}"
        self._hosts = list(dict.fromkeys(filter(None, (address, *task.hosts))))
        self._ports = [int(port)] if port.isdecimal() and 0 < int(port) < 65536 else []
        if task.launch:  # without which the greeting tells no launch from another
            first = int.from_bytes(digest.digest()) % (len(_PORTS) - _TRIED_PORTS)
            self._ports += _PORTS[first : first + _TRIED_PORTS]

    def run(self) -> Launcher | None:
        task = self._task
        if task.count is None or not self._ports or not (task.one_node or self._hosts):
            if task.rank == (1 if task.count is None else 0):
                self._complain(self._cannot_meet())
            else:
                time.sleep(FAREWELL_S)  # mpirun would kill the one that speaks, if this ended first
            raise RefusedError
        try:
            place = self._lead(task.count) if task.rank == 0 else self._follow()
        except UsageError as error:
            self._complain(error)
            raise RefusedError from None
        if place == _REFUSED:
            raise RefusedError
        return place and Launcher(**place | {"siblings": tuple(place["siblings"])})

    def _lead(self, count: int) -> Any:
        name, host = self._task.launcher, LOOPBACK if self._task.one_node else ""
        if not self._task.one_node and ":" in self._hosts[0]:
            host = "::"
        with contextlib.ExitStack() as unless_kept:
            server, port = start_store(host, 0)
            unless_kept.callback(server.abandon)
            store = self._report("::1" if host == "::" else LOOPBACK, port)
            places: list[Any] = [None] * count
            try:
                if seated := rank_tasks(name, self._gather(store, count, host, port), port):
                    places = [asdict(launcher) for launcher in seated]
                    unless_kept.pop_all()  # it serves all of the script's jobs
                else:
                    say(f"each of the {count} tasks has its own run.dir, so each runs its own job")
            except UsageError as error:
                self._complain(error)
                places = [_REFUSED] * count
            for rank, place in enumerate(places):
                store.set(f"places/{rank}", json.dumps(place))
            await_farewells(store, count)
            return places[0]

    def _gather(self, store: Store, count: int, host: str, port: int) -> list[TaskReport]:
        keys = [f"reports/{rank}" for rank in range(count)]

        def missing() -> str:
            ranks = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
            return f"task {', '.join(ranks[:8])}{' and more' * (len(ranks) > 8)}"

        with self._greeter(host) as greeter:
            greeter.settimeout(_POLL_S)
            for _ in self._waiting(missing):
                with contextlib.suppress(OSError), greeter.accept()[0] as connection:
                    connection.sendall(f"{self._name} {port}\n".encode())
                if store.check(keys):
                    break
        return [TaskReport(**json.loads(text)) for text in store.multi_get(keys)]

    def _greeter(self, host: str) -> socket.socket:
        if self._task.one_node:
            with contextlib.suppress(OSError):
                return socket.create_server(f"\0{self._name}", family=socket.AF_UNIX, backlog=4096)
        else:
            if not os.environ.get("MASTER_ADDR") and not any(map(_is_here, self._hosts)):
                raise self._cannot_meet()
            for port in self._ports:
                with contextlib.suppress(OSError):
                    return listen(host, port)
        raise UsageError(
            f"Task 0 of {self._task.launcher} cannot listen for the others, as another program has "
            "its port. Give every task another MASTER_PORT."
        )

    def _follow(self) -> Any:
        places: list[Any] = [f"\0{self._name}"]
        where = "task 0"
        if not self._task.one_node:
            places = [(host, port) for port in self._ports for host in self._hosts]
            where += f" at {' or '.join(self._hosts)}"
        for _ in self._waiting(lambda: where):
            if found := next(filter(None, map(self._read_greeting, places)), None):
                break
            time.sleep(_POLL_S)
        assert found is not None
        store, key = self._report(*found), f"places/{self._task.rank}"
        for _ in self._waiting(None):
            if store.check([key]):
                break
            time.sleep(_POLL_S)
        place = json.loads(store.get(key))
        await_farewells(store, 0)
        return place

    def _read_greeting(self, place: str | tuple[str, int]) -> tuple[str, int] | None:
        """The store's address, if this launch's task 0 is there."""
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            if isinstance(place, str):
                link = stack.enter_context(socket.socket(socket.AF_UNIX))
                link.settimeout(_GREETING_S)
                link.connect(place)
            else:
                link = stack.enter_context(socket.create_connection(place, _GREETING_S))
            host = LOOPBACK if isinstance(place, str) else link.getpeername()[0]
            name, port = stack.enter_context(link.makefile()).readline(100).split()
            if name == self._name:
                return host, int(port)
        return None

    def _report(self, host: str, port: int) -> Store:
        store = Address(host, port, "rollcall", _REFUSING_S).connect(_REFUSING_S)
        config, report = self._config, TaskReport(_host_name(), os.getpid(), host)
        if isinstance(config, UsageError):
            report = replace(report, error=str(config))
        else:
            on_gpus = config.run.device in ("auto", "cuda") and torch.cuda.device_count() > 0
            has_gpus = on_gpus or config.uses_nvml("cpu")
            report = replace(
                report,
                run_dir=os.path.abspath(os.path.expanduser(config.run.dir or "runs")),
                cluster_store=config.cluster.store,
                cluster_node=config.cluster.node,
                gpus=visible_names(config.health.call_timeout_s) if has_gpus else (),
            )
        text = json.dumps(asdict(report))
        if store.compare_set(f"reports/{self._task.rank}", "", text).decode() != text:
            raise UsageError(
                f"Another process is already task {self._task.rank} of this launch. Call ntp.run "
                "in one process of each task, and give each launch a MASTER_PORT of its own."
            )
        return store

    def _waiting(self, whom: Callable[[], str] | None) -> Iterator[None]:
        """Yields until the time is up. With no `whom`, task 0 is waiting too, and speaks first."""
        config, began, name = self._config, time.monotonic(), self._task.launcher
        timeout_s = config.recovery.start_timeout_s if isinstance(config, Config) else _REFUSING_S
        silent = self._task.rank <= 1
        while (waited_s := time.monotonic() - began) <= timeout_s * (1 if whom else 2):
            if whom and silent and waited_s > _QUIET_S:
                say(f"waiting for {whom()} of {name} to call ntp.run")
                silent = False
            yield
        raise UsageError(
            f"Waited recovery.start_timeout_s={timeout_s:g} for {whom() if whom else 'the tasks'} "
            f"of {name}. Each must call ntp.run, and reach task 0's node, which MASTER_ADDR can "
            f"name. {SEPARATE_JOBS}"
        )

    def _complain(self, error: UsageError) -> None:
        say(f"error: {self._config if isinstance(self._config, UsageError) else error}")

    def _cannot_meet(self) -> UsageError:
        task = self._task
        if task.count is None:
            return UsageError(
                f"This is one of several tasks of {task.launcher}, which does not say how many, so "
                "they cannot form one job. Start one torchrun on each node instead."
            )
        needed = ["MASTER_ADDR, the address of task 0's node"] * (not task.one_node)
        needed += ["MASTER_PORT, a port that is free there"] * (not task.launch)
        return UsageError(
            f"The {task.count} tasks of {task.launcher} cannot find each other. To form one job, "
            f"each needs in its environment {', and '.join(needed)}. {SEPARATE_JOBS}"
        )


def _host_name() -> str:
    """Tasks in containers of their own cannot reach each other's snapshots through /proc."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"


def _is_here(host: str) -> bool:
    try:
        listen(host, 0).close()
    except (OSError, UnicodeError):
        return False
    return True
