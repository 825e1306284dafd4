"""A worker's death, its probe and its wait to return, on a made-up clock where time matters."""

import os
import select
import signal
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ntp.config.settings import RecoveryConfig
from ntp.control.protocol.messages import Lost, Probed, Record
from ntp.control.service.assignment import Assignment
from ntp.launcher.child import Child
from ntp.launcher.worker_process import WorkerProcess

KERNEL = tuple(map(int, os.uname().release.split(".")[:2]))


def closes(descriptor):
    return bool(select.select([descriptor], [], [], 20)[0]) and not os.read(descriptor, 1)


@pytest.mark.skipif(KERNEL < (5, 17), reason="an older Linux reports deaths only when they end")
def test_a_child_with_a_death_pipe_tells_its_fate_unreaped(monkeypatch):
    reading, writing = os.pipe()

    def main():
        os.close(writing)  # which the death pipe's thread must not keep open
        os.fork()  # nor may a fork keep the death pipe
        time.sleep(60)

    child = Child(main, with_death_pipe=True)
    try:
        os.close(writing)
        assert closes(reading)
        os.kill(child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
        assert not child.dying() and child.death_fd is not None
        os.kill(child.pid, signal.SIGKILL)
        assert closes(child.death_fd)
        with monkeypatch.context() as patch:
            patch.setattr(child, "poll", lambda: None)  # as while its memory is being freed
            assert child.dying() and child.fate == "killed by SIGKILL"
    finally:
        child.abandon()
        os.close(reading)


@pytest.mark.parametrize(("rejoin_s", "gone_s", "probe_s"), [(5, 0, 1), (0, 0, 0), (5, 3, 3)])
def test_the_probe_waits_for_the_process_and_for_the_survivors(rejoin_s, gone_s, probe_s):
    channel, began, probes, now = Mock(), time.monotonic(), [], 0
    channel.store.add.return_value = 1
    worker = SimpleNamespace(
        dying=lambda: True, poll=lambda: -9 if now >= gone_s else None, fate="killed"
    )

    def start(assignment):
        probes.extend([now] * assignment.probe)
        return SimpleNamespace(poll=lambda: None) if assignment.probe else worker

    recovery = RecoveryConfig(rejoin_after_s=rejoin_s)
    process = WorkerProcess(
        Assignment(0, None, None, None), SimpleNamespace(start=start), channel, recovery
    )
    for now in (0, 0.5, 1, 2, 3, 4):
        process.advance(began + now, Record())
        channel.send.assert_called_once_with(Lost(0, 0, "killed"))
    assert probes == [probe_s]


@pytest.mark.parametrize(
    ("lives_s", "probe_s", "waits_s"),
    [
        ([1] * 4, 1, [4, 8, 16]),
        ([1] * 4, 10, [12, 11, 16]),
        ([1, 1, 99, 1, 1, 1], 1, [4, 8, 4, 8, 16]),
    ],
    ids=["flapping", "a probe longer than the wait", "a long life forgives"],
)
def test_each_short_life_doubles_the_wait_until_quarantine(lives_s, probe_s, waits_s):
    channel, began, now, deaths, births = Mock(), round(time.monotonic()), 0, [], []
    channel.store.add.return_value, channel.store.check.return_value = 1, False

    def start(assignment):
        ends = now + (probe_s if assignment.probe else lives_s[len(births)])
        if not assignment.probe:
            births.append(now)
            deaths.append(ends)
        child = Mock(dying=lambda: now >= ends, exit_code=0, fate="killed")
        child.poll = lambda: 0 if now >= ends else None
        return child

    recovery = RecoveryConfig(rejoin_after_s=4, stable_after_s=50, quarantine_after=4)
    process = WorkerProcess(
        Assignment(0, None, None, None), SimpleNamespace(start=start), channel, recovery
    )
    for now in range(300):
        process.advance(began + now, Record())
    assert [birth - death for death, birth in zip(deaths, births[1:], strict=False)] == waits_s
    probes = [call.args[0] for call in channel.send.mock_calls if isinstance(call.args[0], Probed)]
    assert [probe.quarantined for probe in probes] == [False] * len(waits_s) + [True]
    stays_s = [probe.stay_out_s for probe in probes]
    assert stays_s[-1] is None and stays_s[1] == max(0, 8 - probe_s), "what is left of the wait"


@pytest.mark.parametrize(("kills", "passed"), [(3, True), (99, False)])
def test_a_probe_that_is_killed_from_outside_is_repeated_until_its_deadline(kills, passed):
    channel, began, codes = Mock(), time.monotonic(), iter([-9] * (1 + kills) + [0])
    channel.store.add.return_value = 1

    def start(assignment):
        code = next(codes)
        return Mock(exit_code=code, poll=lambda: code, fate="killed")

    recovery = RecoveryConfig(rejoin_after_s=None, probe_timeout_s=10)
    process = WorkerProcess(
        Assignment(0, None, None, None), SimpleNamespace(start=start), channel, recovery
    )
    for now in range(20):
        process.advance(began + now, Record())
    assert [call.args[0].passed for call in channel.send.mock_calls[1:]] == [passed]
