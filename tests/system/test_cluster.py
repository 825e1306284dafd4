"""A store that outlives jobs, and a controller that moves. Nodes are forked, on loopback."""

import atexit
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import ntp
from ntp.cli import operate
from ntp.comm.store import LOOPBACK, Address, listen, serve
from ntp.control.protocol.messages import encode
from ntp.control.service.channel import Channel, DeposedError
from ntp.goodput.events import EventLog, take_over_log
from ntp.launcher.rendezvous import Rendezvous
from tests.scripts.endless import train
from tests.support.endless import trains_at
from tests.support.launching import (
    ROOT,
    alive,
    begin,
    command,
    finish,
    launch,
    read_events,
    read_warnings,
    shape,
    start,
    wait_until,
)
from tests.support.parity import Case, llama

QUICK = "recovery.host_timeout_s=3"  # only where a host has to be found dead


@pytest.fixture
def nodes():
    """Starts a node of one worker, as its torchrun would."""
    listener, started = listen(LOOPBACK, 0), []
    store = f"cluster.store={LOOPBACK}:{listener.getsockname()[1]}"
    started.append(begin(None, setup=lambda: (serve(listener), signal.pause()), name="store"))
    listener.close()

    def node(index, *overrides, train=train, replicas=2, before=lambda settings: None):
        def torchrun():
            os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR=LOOPBACK, MASTER_PORT="0")
            before(settings)

        settings = [*shape(replicas, 1), store, f"cluster.node={index}", "run.dir=run"]
        name = f"node-{len(started)}"
        started.append(begin(train, *settings, *overrides, setup=torchrun, name=name))
        return started[-1]

    yield node
    for launched in started:
        launched.process.kill()


@pytest.fixture
def mortal_nodes(nodes):
    return lambda index, *overrides, **options: nodes(index, QUICK, *overrides, **options)


def impatient_in(name):
    """For a node whose wait in that method of `Rendezvous` is for something that never comes."""
    method = getattr(Rendezvous, name)

    def shortened(self, *arguments):
        self._patience_s = 0.1
        return method(self, *arguments)

    return lambda settings: setattr(Rendezvous, name, shortened)


def children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def test_a_folder_that_is_not_shared_stops_every_node_and_the_store_serves_the_next_job(nodes):
    Path("elsewhere").mkdir()
    for node in [nodes(0), nodes(1, "run.dir=elsewhere", before=impatient_in("_check_shared"))]:
        node.wait().refused("run.dir must be shared storage", "elsewhere")
    assert os.listdir("elsewhere") == [] and read_events("run", "step") == []
    for steps in (2, 4):
        for node in [nodes(index, train=Case(steps=steps).train) for index in (1, 0)]:
            run = node.wait().succeeded()
    run.dir = Path("run")
    Case(steps=4).compare(run)


@pytest.mark.soak
def test_a_node_that_does_not_belong_is_refused_and_the_job_goes_on(mortal_nodes):
    first, second = mortal_nodes(0), mortal_nodes(1)
    trains_at(1, 1)
    mortal_nodes(1).wait().refused("Worker 1 is already running")
    mortal_nodes(2).wait().refused("needs 2 workers", "cluster.node=2")
    assert read_events("run", "lost") == []
    first.process.kill()
    trains_at(0, 1)
    launch(train, *shape(1, 1)).refused("Another job is running")
    mortal_nodes(0, "audit.every=3").wait().refused("The job has audit.every=10", "given 3")
    trains_at(0, 1)
    assert operate.status(Path("run"))["workers"] == ["lost", "training"]

    second.process.kill()  # with every node dead, the next launch is a new job
    mortal_nodes(0, "checkpoint.every=1", replicas=1)
    trains_at(1)
    assert len(read_events("run", "start")) == 2


def test_a_controller_that_is_killed_or_frozen_changes_nothing(mortal_nodes):
    pair = [mortal_nodes(0, "checkpoint.every=4"), mortal_nodes(1, "checkpoint.every=4")]
    trains_at(1, 1)

    def agent():
        workers = {event["pid"] for event in read_events("run", "worker")}
        return [pid for pid in children(pair[0].process.pid) if pid not in workers][-1]

    os.kill(agent(), signal.SIGKILL)
    wait_until(lambda: read_events("run", "controller"), "its replacement")
    trains_at(1, 1)
    os.kill(frozen := agent(), signal.SIGSTOP)
    wait_until(lambda: len(read_events("run", "controller")) == 2, "the other host to take over")
    os.kill(frozen, signal.SIGCONT)
    wait_until(lambda: not alive(frozen), "the old controller to stand down")
    operate.request(Path("run"), 0, drain=True)
    trains_at(0, 1)
    pair[0].process.terminate()
    runs = [node.wait() for node in pair]
    assert [run.code for run in runs] == [75, 75] and "preempted by SIGTERM" in runs[0].output
    assert [event["host"] for event in read_events("run", "controller")] == [0, 1]
    steps = [event["step"] for event in read_events("run", "step")]
    assert steps == list(range(len(steps))) and len(read_events("run", "layout")) == 3
    assert read_events("run", "lost") == read_warnings("run") == []
    saved = [event["step"] for event in read_events("run", "checkpoint")]
    assert saved == sorted(set(saved)) and saved[-1] == len(steps)
    assert operate.status(Path("run"))["exit_code"] == 75


def test_a_node_that_comes_after_a_refusal_is_told_why(nodes):
    Path("run").write_text("a file")
    nodes(0).wait().refused("Cannot write to run.dir")
    nodes(1, before=impatient_in("_await")).wait().refused("Cannot write to run.dir")


@pytest.mark.soak
def test_a_script_with_two_jobs_and_a_node_launched_again_in_the_second(mortal_nodes):
    def slow_to_leave(job):
        Case(llama(layers=2), steps=1).train(job)
        atexit.register(time.sleep, 2 * job.worker)

    def first_job(settings):
        ntp.run(slow_to_leave, [*settings, "run.device=cpu"])

    pair = [mortal_nodes(index, before=first_job) for index in (0, 1)]
    wait_until(lambda: len(read_events("run", "start")) == 2, "the second job")
    trains_at(1, 1)
    pair[1].process.kill()
    trains_at(1, 0)
    mortal_nodes(1, before=first_job)
    trains_at(1, 1)
    assert len(read_events("run", "start")) == 2


def test_a_controller_that_dies_while_it_publishes_is_heard_and_replaced():
    with listen(LOOPBACK, 0) as listener:
        address = Address(LOOPBACK, listener.getsockname()[1], "job", 30)
        server = begin(None, setup=lambda: (serve(listener), signal.pause()), name="store")
    try:
        dying, other = Channel(address), Channel(address)
        dying.seize(None, 0)
        first = other.latest()
        dying.store.set("record", encode(replace(first, term=1)))
        dying.store.add("rings", 1)
        with pytest.raises(DeposedError):
            other.seize(first, 1)
        assert other.seize(other.latest(), 1).term == 2
        assert dying.store.check([f"bell/{number}" for number in range(1, 5)])
    finally:
        server.process.kill()


def test_an_earlier_writer_of_the_log_writes_to_nothing():
    def deposed():
        raise DeposedError

    old = EventLog(Path())
    old.write({"event": "a"})
    with Path("events.jsonl").open("a") as log:
        log.write('{"event": "to')
    take_over_log(Path(), 1, lambda: None)
    new = EventLog(Path())
    with pytest.raises(DeposedError):
        take_over_log(Path(), 1, deposed)
    old.write({"event": "stale"})
    new.write({"event": "b"})
    assert Path("events.jsonl").read_text() == '{"event": "a"}\n{"event": "b"}\n'
    assert os.listdir() == ["events.jsonl"]


def test_a_store_that_cannot_be_served_or_reached():
    with listen(LOOPBACK, 0) as taken:
        port = taken.getsockname()[1]
        command("-m", "ntp", "store", f"--port={port}").refused("Cannot listen", str(port))

    def impatient():
        from ntp.config.settings import RecoveryConfig

        RecoveryConfig.store_s = 1

    run = launch(train, f"cluster.store={LOOPBACK}:{port}", "cluster.node=0", setup=impatient)
    run.refused("Cannot reach cluster.store", "ntp store")


@pytest.mark.soak
def test_the_local_script(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("WORKERS", "1")
    program = ["-m", "ntp", "train", *shape(1, 2), "run.dir=a run", "train.steps=3"]
    program.append("data.seq_len=8")
    run = finish(start(ROOT / "launch/local.sh", *program, python="bash"), "a run").succeeded()
    assert [event["degrees"] for event in run.events("step")] == [[2]] * 3
    assert json.loads((run.dir / "store.json").read_text())["host"] == LOOPBACK


@pytest.mark.skipif(shutil.which("shellcheck") is None, reason="needs shellcheck")
def test_the_shell_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("launch/*.sh"), *ROOT.glob("launch/*.sbatch"), ROOT / ".ci/run"]
    result = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert len(scripts) >= 4 and result.returncode == 0, result.stdout
