"""Runs a job's workers as threads of its launching process, at a fraction of the cost.

The launcher, the store, the controller and gloo are the real ones. Only `Child` is replaced.

One worker computes at a time. It gives up its turn wherever it waits, and takes torch's random
stream with it, so it draws what it would in a process of its own. A kill closes the worker's
sockets, and stops each of its threads before that next says or waits for anything.

Workers share all other globals and closures. A test that needs them apart, or a signal other than a
worker's SIGKILL of itself, needs processes.
"""

import contextlib
import os
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch
import yaml

from ntp.comm import gloo
from ntp.comm.group import Group
from ntp.config.settings import Config, Fault
from ntp.control.service.channel import Channel
from ntp.job.main import run_with
from ntp.launcher import spawn, supervisor
from ntp.launcher.child import Child

# A loader is a forked process, and a wait for a turn would pass for a slow device.
_SETTINGS = ["run.start=fork", "loader.prefetch=0", "stragglers.steps=0"]
_turn = threading.Lock()


class ThreadChild(Child):
    def __init__(self, main, with_death_pipe=False):
        self.pid, self.exit_code, self.death_fd, self._coming_code = os.getpid(), None, None, None
        self.pidfd, self._ended = os.pipe()
        self.transports, self._random_state = [], None
        self.thread = threading.Thread(target=self._run, args=(main, with_death_pipe), daemon=True)
        self.thread.child, self.thread.takes_turns = self, with_death_pipe
        self.thread.start()

    def poll(self):
        if self.exit_code is not None:
            self.pidfd = None
        return self.exit_code

    def kill(self, code=-signal.SIGKILL):
        if self.exit_code is None:
            self.exit_code = code
            os.write(self._ended, b"x")
            for transport in self.transports:
                threading.Thread(target=transport.abort, daemon=True).start()

    def take_turn(self):
        _turn.acquire()
        if self.exit_code is not None:
            _turn.release()
            _stop()
        if self._random_state is not None:
            torch.set_rng_state(self._random_state)

    def end_turn(self):
        self._random_state = torch.get_rng_state()
        _turn.release()

    def _run(self, main, is_worker):
        code = 1
        if is_worker:
            self.take_turn()
        try:
            code = main()
        except BaseException:
            traceback.print_exc()
        _exit(code)


_never = threading.Lock()
_never.acquire()
_stop = _never.acquire


def _own_child():
    return getattr(threading.current_thread(), "child", None)


def _takes_turns():
    return getattr(threading.current_thread(), "takes_turns", False)


def _exit(code):
    _own_child().kill(code)
    if _takes_turns():
        _turn.release()
    _stop()


def _stop_if_killed():
    if (child := _own_child()) is not None and child.exit_code is not None:
        _exit(child.exit_code)


def _waiting(wait, *arguments, **options):
    if getattr(threading.current_thread(), "uninterrupted", False):
        return wait(*arguments, **options)
    if not _takes_turns():
        result = wait(*arguments, **options)
        _stop_if_killed()
        return result
    child = _own_child()
    child.end_turn()
    try:
        return wait(*arguments, **options)
    finally:
        child.take_turn()


def _await_collective(wait, group, collective):
    """Out of turn as a whole, so that its slices do not each wait for one."""
    with contextlib.suppress(RuntimeError):
        if collective.has_ended():
            return None
    return _waiting(wait, group, collective)


def _send(send, *arguments):
    _stop_if_killed()
    send(*arguments)


def _start(start, thread):
    if not hasattr(thread, "child"):
        thread.child = _own_child()
    _uninterrupted(start, thread)


def _uninterrupted(call, *arguments):
    """For what waits briefly under a lock that all workers share."""
    own = threading.current_thread()
    before, own.uninterrupted = getattr(own, "uninterrupted", False), True
    try:
        return call(*arguments)
    finally:
        own.uninterrupted = before


def _make_transport(make, transport, *arguments):
    make(transport, *arguments)
    _own_child().transports.append(transport)


def _kill(kill, pid, number):
    if pid == os.getpid() and _own_child():
        assert number == signal.SIGKILL, "this fault needs processes"
        _exit(-number)
    kill(pid, number)


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


def _settings(overrides):
    """Hydra would take longer over them than a small job takes to train."""
    config = Config()
    for override in (*_SETTINGS, *overrides):
        key, text = override.split("=", 1)
        group, name = key.split(".")
        value = yaml.safe_load(text)
        assert hasattr(getattr(config, group), name), key
        value = [Fault(**fault) for fault in value] if key == "faults.inject" else value
        setattr(getattr(config, group), name, value)
    config.validate()
    return config


def run(train, overrides):
    """In place of `ntp.run`, in a fork, which it ends."""
    _install()
    try:
        run_with(train, lambda: _settings(overrides))
    except SystemExit as request:
        os._exit(request.code)
    os._exit(0)


def _install():
    # On one core, and with no preemption at a wake-up, the GIL changes hands far less often.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(
        0, [cores[int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % len(cores)]]
    )
    spawn.Child = supervisor.Child = ThreadChild
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _wrap(time, "sleep", _waiting)
    _wrap(threading.Condition, "wait", _waiting)
    _wrap(Group, "wait", _await_collective)
    _wrap(gloo.GlooTransport, "__init__", _make_transport)
    _wrap(Channel, "send", _send)
    _wrap(threading.Thread, "start", _start)
    _wrap(ThreadPoolExecutor, "submit", _uninterrupted)
    _wrap(os, "kill", _kill)
    _wrap(os, "_exit", lambda leave, code: _exit(code) if _own_child() else leave(code))
