"""Helper processes, disks, folders and terminals fail, and the job goes on."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from ntp.comm import lookups
from ntp.control.service.log_file import LogFile
from ntp.goodput.folder import claim_run_dir
from ntp.launcher import launch, supervisor
from ntp.state.storage import mapping
from tests.support.launching import (
    all_but_the_store,
    descendants,
    inject,
    read_events,
    read_warnings,
    restores,
    saved_steps,
    shape,
    wait_until,
)
from tests.support.parity import Case, own, tokens


def first_time(name):
    """True in one process, once."""
    try:
        os.mkdir(name)
    except FileExistsError:
        return False
    return True


@pytest.mark.parametrize("state", ["busy", "idle", "raising"])
def test_a_loader_that_dies_costs_nothing(state):
    class Fragile(list):
        def __getitem__(self, index):
            in_loader = os.getpid() != os.getpgrp()
            if in_loader and index == 20 and state != "idle" and first_time("struck"):
                assert state == "busy", "a hiccup"
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    def strike(model, index):
        if state == "idle" and index == 1 and own.worker == 0:
            (loader,) = descendants(os.getpid())
            os.kill(loader, signal.SIGKILL)

    case = Case(data=Fragile(tokens()), before_step=strike, processes=True)
    run = case.run(*shape(1, 2)).succeeded()
    Case().compare(run)
    assert run.events("lost") == [] and "the loader of worker 0" in read_warnings("run")[0]


def test_recovery_does_not_wait_for_a_manifest():
    def stuck_manifest():
        fsync = os.fsync

        def stuck(fd):
            if "00000002.0.partial/manifest" in os.readlink(f"/proc/self/fd/{fd}"):
                Path("stuck").touch()
                wait_until(lambda: len(read_events("run", "step")) == 5, "the recovery")
            fsync(fd)

        os.fsync = stuck

    def once_stuck(job, step):
        wait_until(lambda: step.index != 2 or Path("stuck").exists(), "the manifest")

    settings = [*shape(2, 2), "checkpoint.every=2", inject((1, 3))]
    run = Case(steps=5, after_step=once_stuck).check(*settings, faults=1, setup=stuck_manifest)
    assert run.degrees == [(2, 2), (1, 2)] and saved_steps()[-1] == "step-00000005"


def test_recovery_does_not_wait_for_the_log():
    def stuck_log():
        from ntp.goodput.events import EventLog

        write = EventLog.write

        def stuck(log, event):
            wait_until(lambda: event["event"] != "step" or Path("run/weights.pt").exists(), "all")
            write(log, event)

        EventLog.write = stuck

    Case(steps=4).check(*shape(2, 2), inject((1, 1)), faults=1, setup=stuck_log)


@pytest.mark.parametrize("fate", ["moved", "deleted"])
def test_a_job_leaves_alone_what_takes_its_folders_name(fate):
    def replace_folder(job, step):
        if step.index == 1 and job.worker == 0:
            wait_until(lambda: read_events("run", "checkpoint"), "a checkpoint")
            os.rename("run", "moved")
            if fate == "deleted":
                shutil.rmtree("moved")
            with claim_run_dir("run"):
                Path("run/checkpoints/step-00000001").mkdir(parents=True)
            wait_until(lambda: f"was {fate}" in Path("run.log").read_text(), "the warning")

    class Quiet(Case):
        def dump(self, *_):
            pass

    run = Quiet(steps=4, after_step=replace_folder).run(*shape(1, 2), "checkpoint.every=1")
    assert saved_steps() == ["step-00000001"] and not read_events("run", "step", "end")
    assert (run.code == 0) == (fate == "moved"), run.output
    assert fate == "deleted" or saved_steps("moved")[-1] == "step-00000004"


def test_shared_memory_that_cannot_grow_does_not_keep_a_worker_out():
    def no_room_to_grow():
        resize, healthy = mapping.Mapping.resize, {}

        def limited(self, size):
            name = os.readlink(f"/proc/self/fd/{self.fd}")
            out = len(read_events("run", "lost")) and len(read_events("run", "layout")) < 3
            if out and "/dev/shm" in name and size > healthy.get(name, size):
                raise OSError(28, os.strerror(28))
            healthy[name] = max(size, healthy.get(name, 0))
            resize(self, size)

        mapping.Mapping.resize = limited

    case = Case(steps=7, regrown_by=(5,))
    run = case.check(*shape(1, 3), inject((1, 2)), faults=1, setup=no_room_to_grow)
    assert "cannot take snapshots: No space left" in run.output and run.degrees[-1] == (3,)


def test_all_of_a_supervisors_children_die_together():
    def kill_all(job, step):
        if step.index == 3 and job.worker == 0 and first_time("struck"):
            wait_until(lambda: len(read_events("run", "step")) == 4, "the log")
            others = all_but_the_store(os.getppid()) - {os.getpid()}
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in others:
                    os.kill(pid, number)
            os.kill(os.getpid(), signal.SIGKILL)

    case = Case(after_step=kill_all, processes=True)
    run = case.check(*shape(1, 2), "recovery.rejoin_after_s=0", "loader.prefetch=0", faults=0)
    assert run.events("controller") and restores(run)[-1] in [("snapshot", 3), ("snapshot", 4)]


def test_a_fault_is_logged_though_its_worker_and_the_controller_that_heard_it_die():
    def dying_controller():
        write = LogFile.write

        def die_first(log, event):
            if event["event"] == "fault" and first_time("struck"):
                os.kill(os.getpid(), signal.SIGKILL)
            write(log, event)

        LogFile.write = die_first

    case = Case(steps=4, processes=True)
    run = case.check(*shape(2, 1), inject((1, 1)), faults=1, setup=dying_controller)
    assert len(run.events("controller")) == 1


@pytest.mark.parametrize("deaths", [8, 10**6], ids=["for a while", "always"])
def test_an_agent_that_is_killed_as_it_starts(deaths):
    def fragile_agent():
        run_agent = launch.run_agent

        def fragile(*arguments):
            if any(first_time(f"death-{index}") for index in range(deaths)):
                os.kill(os.getpid(), signal.SIGKILL)
            return run_agent(*arguments)

        launch.run_agent = fragile
        supervisor._AGENT_FAILS_S *= deaths == 8

    run = Case(steps=1, processes=True).run(*shape(1, 1), setup=fragile_agent)
    assert Path("death-7" if deaths == 8 else "death-0").exists()
    assert (run.code, "cannot run: killed" in run.output) == (
        (0, False) if deaths == 8 else (1, True)
    )


@pytest.mark.parametrize("state", ["closed", "full", "never read"])
def test_lines_are_lost_and_the_job_is_not(state):
    def spoil_output():
        from ntp.control.service import log_writer
        from ntp.launcher import output

        output._STUCK_S = log_writer._STUCK_S = 0.05
        reader, writer = os.pipe()
        if state == "closed":
            os.close(reader)
        for number in (1, 2):
            os.dup2(os.open("/dev/full", os.O_WRONLY) if state == "full" else writer, number)

    def chatter(job, step):
        print("x" * 100_000, flush=True)

    case = Case(steps=3, after_step=chatter, processes=True)
    case.check(*shape(2, 1), inject((1, 1)), faults=1, setup=spoil_output)


def test_a_job_starts_with_no_stdout_or_stderr():
    def close():
        os.close(1), os.close(2)
        sys.stdout = sys.stderr = None
        lookups.stop_reverse_lookups.cache_clear()

    Case(steps=1, processes=True).check(*shape(1, 1), faults=0, setup=close)


def test_the_users_files_among_the_checkpoints_stay():
    os.mkdir("run"), os.symlink("nowhere", "run/checkpoints")
    Case(steps=1).run(*shape(1, 1)).refused("is no folder")
    Path("run/nowhere/frozen").mkdir(parents=True)
    (theirs := Path("run/checkpoints/frozen/encoder.safetensors")).touch()
    assert Case(steps=1).run(*shape(1, 1)).code == 0 and theirs.exists()


def test_a_replacement_that_fails_to_start_is_tried_again():
    class Hiccups(Case):
        def train(self, job):
            if job._runtime.client.who[1] == 1:
                raise OSError(116, os.strerror(116))
            super().train(job)

    run = Hiccups(steps=4, regrown_by=(3,)).run(*shape(2, 2), inject((1, 1)))
    assert run.code == 0 and "failed to start: OSError" in run.output, run.output
    assert run.degrees == [(2, 2), (1, 2), (2, 2)]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGTERM"])
def test_a_signal_that_the_launcher_ignores_is_ignored_by_all(name):
    def send(job, step):
        if step.index == 1 and job.worker == 0:
            for pid in (os.getppid(), *descendants(os.getppid())):
                os.kill(pid, signal.Signals[name])

    def ignore():
        signal.signal(signal.Signals[name], signal.SIG_IGN)

    case = Case(steps=4, after_step=send, processes=True)
    run = case.check(*shape(1, 2), faults=0, setup=ignore)
    assert run.events("lost", "controller") == [] == read_warnings("run")
