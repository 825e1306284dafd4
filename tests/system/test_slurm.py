"""launch/slurm.sbatch under real Slurm daemons, on hosts that are network namespaces."""

import sys
from pathlib import Path

import pytest

from tests.support.endless import compare, trains_at
from tests.support.launching import LOOP, ROOT, read_events, shape, wait_until
from tests.support.slurm import Slurm

pytestmark = pytest.mark.soak
ENDLESS = ROOT / "tests/scripts/endless.py"
SETTINGS = ["run.device=cpu", "recovery.hang_timeout_s=6", "recovery.host_timeout_s=4"]


@pytest.fixture
def slurm(network, tmp_path_factory):
    yield Slurm(network, 2, tmp_path_factory.mktemp("slurm"))
    for log in Path().glob("slurm-*.out"):
        print(f"--- {log}\n{log.read_text()[-9000:]}")


def submit(slurm, *program, partition="low"):
    options = ["--parsable", "--nodes=2", "--gpus-per-node=1", f"--partition={partition}"]
    script = [ROOT / "launch/slurm.sbatch", "run", *program, *SETTINGS, *shape(2, 1)]
    return slurm.run("sbatch", *options, *script, PYTHON=sys.executable, GRACE_S="25")


def outcome(slurm, job):
    wait_until(lambda: not slurm.run("squeue", "--noheader", f"--jobs={job}"), "the job's end")
    facts = slurm.show(job)
    return facts["JobState"], facts["ExitCode"]


def resumes_after(interrupt):
    ended = len(read_events("run", "end"))
    interrupt()
    assert wait_until(lambda: read_events("run", "end")[ended:], "the end")[0]["exit_code"] == 75
    wait_until(lambda: len(read_events("run", "start")) == ended + 2, "the requeued job")
    trains_at(1, 1)
    steps = [event["step"] for event in read_events("run", "step")]
    assert steps == list(range(len(steps))), "a step was lost"


def test_the_exit_code_is_that_of_this_launch(slurm):
    assert outcome(slurm, submit(slurm, LOOP)) == ("COMPLETED", "0:0")
    assert len(read_events("run", "step")) == 6
    assert outcome(slurm, submit(slurm, LOOP, "no.such=setting"))[0] == "FAILED"


@pytest.mark.parametrize("partition", ["low", "abrupt"], ids=["grace time", "none"])
def test_a_preempted_job_saves_and_is_requeued(slurm, partition):
    job = submit(slurm, ENDLESS, partition=partition)
    trains_at(1, 1)
    resumes_after(lambda: slurm.run("sbatch", "--partition=high", "--nodes=2", "--wrap=true"))
    slurm.run("scancel", "--signal=USR1", job)  # the user's own stop is not requeued
    assert outcome(slurm, job) == ("FAILED", "75:0")
    assert slurm.show(job)["Restarts"] == "1"
    compare()


def test_a_job_saves_before_each_time_limit_and_outlives_a_node(slurm):
    job = submit(slurm, ENDLESS)
    trains_at(1, 1)

    def shorten():
        ended = len(read_events("run", "end"))
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=4")  # within the notice
        wait_until(lambda: read_events("run", "end")[ended:], "the notice")
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")

    resumes_after(shorten)
    resumes_after(shorten)
    slurm.nodes[1].kill()
    trains_at(1, 0)
    wait_until(lambda: slurm.show(job)["NodeList"] == "node0", "Slurm to give the node up")
    trains_at(1, 0)

    def notice():  # by hand: without a database, Slurm updates no job that has shrunk
        slurm.run("scancel", "--batch", "--signal=USR1", job)
        wait_until(lambda: slurm.show(job)["Restarts"] == "3", "the requeue")
        slurm.boot(1)

    resumes_after(notice)
    compare()


def test_a_job_is_requeued_when_the_node_of_its_script_dies(slurm):
    job = submit(slurm, ENDLESS, "checkpoint.every=5")
    wait_until(lambda: read_events("run", "checkpoint"), "a checkpoint")
    slurm.nodes[0].kill()
    wait_until(lambda: slurm.show(job)["Restarts"] == "1", "the other node to requeue it")
    slurm.boot(0)
    wait_until(lambda: len(read_events("run", "start")) == 2, "the requeued job")
    trains_at(1, 1)
    assert "resuming at step" in Path(f"slurm-{job}.out").read_text()
    slurm.run("scancel", job)
    assert outcome(slurm, job)[0] == "CANCELLED"
    assert [event["exit_code"] for event in read_events("run", "end")][-1] == 75
    compare()
