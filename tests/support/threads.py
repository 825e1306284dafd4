"""Runs a job's workers as threads of its launching process, at a fraction of the cost.

The launcher, the store, the controller and gloo are the real ones. Only `Child` is replaced.

One worker computes at a time. It gives up its turn wherever it waits, and takes its random streams
with it, so it draws what it would in a process of its own. A kill closes the worker's sockets, and
stops each of its threads before that next says or waits for anything.

Workers share all other globals and closures. A test that needs them apart, or a signal other than a
worker's SIGKILL of itself, needs processes.
"""

import contextlib
import os
import random
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from ntp.comm import gloo
from ntp.control.service.channel import Channel
from ntp.launcher import spawn, supervisor
from ntp.launcher.child import Child

# A loader is a forked process, and a wait for a turn would pass for a slow device.
SETTINGS = ["run.start=fork", "loader.prefetch=0", "stragglers.steps=0"]
_turn = threading.Lock()


class ThreadChild(Child):
    def __init__(self, main, with_death_pipe=False):
        self.pid, self.exit_code, self.death_fd, self._coming_code = os.getpid(), None, None, None
        self.pidfd, self._ended = os.pipe()
        self.transports, self._random_states = [], None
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
        if self._random_states is not None:
            for restore, state in zip(_SETTERS, self._random_states, strict=True):
                restore(state)

    def end_turn(self):
        self._random_states = torch.get_rng_state(), random.getstate(), np.random.get_state()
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


_SETTERS = torch.set_rng_state, random.setstate, np.random.set_state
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


def _wait_slice(wait, collective):
    with contextlib.suppress(RuntimeError):
        if collective.has_ended():
            return True
    return _waiting(wait, collective)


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


def install():
    """In the launching process, which must be a fork and end with `os._exit`."""
    spawn.Child = supervisor.Child = ThreadChild
    sys.setswitchinterval(0.001)
    _wrap(time, "sleep", _waiting)
    _wrap(threading.Condition, "wait", _waiting)
    _wrap(gloo._GlooCollective, "wait_slice", _wait_slice)
    _wrap(gloo.GlooTransport, "__init__", _make_transport)
    _wrap(Channel, "send", _send)
    _wrap(threading.Thread, "start", _start)
    _wrap(ThreadPoolExecutor, "submit", _uninterrupted)
    _wrap(os, "kill", _kill)
    _wrap(os, "_exit", lambda leave, code: _exit(code) if _own_child() else leave(code))
