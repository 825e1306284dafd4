"""srun and mpirun, by their variables alone. test_launchers.py has the real programs."""

import os
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from ntp.config.loading import resolve
from ntp.config.settings import Config
from ntp.errors import UsageError
from ntp.launcher import launch_store, task_rendezvous
from ntp.launcher.site import Launcher, Site
from ntp.launcher.task import Task
from ntp.launcher.task_ranks import TaskReport, rank_tasks
from tests.scripts.endless import train
from tests.support.endless import trains_at
from tests.support.fake_nvml import H100, FakeGpu
from tests.support.launching import begin, read_events, read_warnings, shape, wait_until


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


# As Slurm 22.05, Open MPI 4.1 and MPICH 4.0 set them.
BATCH = "SLURM_JOB_ID=5 SLURM_NTASKS=4 SLURM_NNODES=2 SLURM_PROCID=0 SLURM_GTIDS=0 "
BATCH += "SLURM_JOB_NODELIST=n[08-09] "
STEP = BATCH + "SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_GTIDS=0,1,2 "
STEP += "SLURM_STEP_NODELIST=r[1-2]n[07,09],b SLURM_STEP_TASKS_PER_NODE=3,1 "
OMPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_RANK=3 "
OMPI += "PMIX_NAMESPACE=77 OMPI_MCA_orte_hnp_uri=76.0;tcp://10.0.0.1,10.1.0.1:34083 "
HYDRA = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=1 "
STORE = "cluster.store=head:1"


@pytest.mark.parametrize(
    ("text", "task"),
    [
        ("", None),
        (BATCH, None),
        (STEP + "SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", None),  # srun -n1, or salloc's shell
        (STEP + "SLURM_PTY_PORT=1 SLURM_TASK_PID=-1", None),  # typed at `srun --pty bash`
        (STEP + "SLURM_GTIDS=0", None),  # a batch script that a task submitted
        (STEP + "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", None),
        (STEP, Task("srun", 0, 4, "5 1", False, ("r1n07",))),
        (STEP + "PMI_RANK=0 PMI_SIZE=4", Task("srun", 0, 4, "5 1", False, ("r1n07",))),
        (OMPI, Task("mpirun", 3, 6, "77", False, ("10.0.0.1", "10.1.0.1"))),
        (STEP + OMPI, Task("mpirun", 3, 6, "77", False, ("n08", "10.0.0.1", "10.1.0.1"))),
        (STEP + HYDRA, Task("mpirun", 1, 2)),
        ("PMI_RANK=1 PMI_SIZE=2", Task("the MPI launcher", 1, 2)),
        ("PMIX_RANK=1", Task("the MPI launcher", 1, None)),
    ],
)
def test_what_each_launcher_says(text, task):
    assert Task.detect(variables(text)) == task


def test_the_tasks_of_mpich_on_one_node_are_known_by_their_daemon():
    ours, daemons = socket.socketpair()
    with ours, daemons:
        task = Task.detect(variables(f"{HYDRA} MPI_LOCALNRANKS=2 PMI_FD={ours.fileno()}"))
    assert task == Task("mpirun", 1, 2, str(os.getpid()), True)


def seat(hosts, **fields):
    """A letter for each task's host, and for each field a value for each task."""
    reports = [
        TaskReport(host, 100 + rank, f"from-{host}", **{k: v[rank] for k, v in fields.items()})
        for rank, host in enumerate(hosts)
    ]
    return rank_tasks("srun", reports, 1)


def workers(hosts, *overrides):
    config = resolve(overrides) if overrides else Config()
    sites = [Site.of(config, launcher) for launcher in seat(hosts)]
    return [[site.first + index for index in site.indices] for site in sites]


def test_workers_are_numbered_through_the_nodes():
    assert workers("aaab") == [[0], [1], [2], [3]]
    assert workers("abaa") == [[0], [3], [1], [2]]
    assert workers("ab") == [[0, 1], [2, 3]]
    first, other, _ = seat("aba")
    assert (first.host, first.siblings, other.siblings) == ("from-b", (102,), ())
    config = resolve([STORE])
    assert [Site.of(config, launcher).node for launcher in seat("abab")] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("seen", "own"),
    [
        (["wxyz"] * 4, [0, 1, 2, 3]),
        (["w", "x", "y", "z"], [0, 0, 0, 0]),
        (["wx", "yz", "wx", "yz"], [0, 0, 1, 1]),
        (["wx", "w", "y", "z"], [1, 0, 0, 0]),
        (["w"] * 4, [None] * 4),  # too few, which `choose_kind` refuses
    ],
)
def test_each_task_takes_a_gpu_of_its_own(seen, own):
    assert [launcher.gpu for launcher in seat("aaaa", gpus=seen)] == own


def test_tasks_with_a_folder_each_are_a_sweep():
    assert seat("aab", run_dir="xyz") is None
    assert seat("aab", run_dir="xyz", error=[None, "a typo", None]) is None
    assert seat("ab", run_dir="xy", cluster_store="ss") is not None


@pytest.mark.parametrize(
    ("words", "attempt"),
    [
        ("srun started 3; start 4 tasks", lambda: workers("aab")),
        ("srun started 3; start 4 tasks", lambda: workers("aab", STORE)),
        ("3 nodes of srun cannot share", lambda: workers("abc")),
        ("2 values of run.dir", lambda: seat("aab", run_dir="xxy")),
        ("a typo", lambda: seat("aab", error=[None, "a typo", None])),
        ("differ in cluster.store", lambda: seat("ab", cluster_store=["s", None])),
        ("differ between nodes", lambda: seat("ab", cluster_store="ss", cluster_node=[0, 0])),
        ("same in the tasks", lambda: seat("aa", cluster_store="ss", cluster_node=[0, 1])),
        ("needs cluster.node", lambda: Site.of(resolve([STORE]), None)),
        ("Set cluster.workers", lambda: Site.of(resolve([STORE, "cluster.node=1"]), None)),
        ("given with cluster.workers", lambda: resolve([STORE, "cluster.workers=2"])),
        (
            "Leave out either",
            lambda: Site.of(
                resolve([STORE, "cluster.node=1", "cluster.workers=2"]),
                Launcher("torchrun", 0, 0, 2, 2, "", 0),
            ),
        ),
    ],
)
def test_what_cannot_be_one_job_is_refused(words, attempt):
    with pytest.raises(UsageError, match=words):
        attempt()


@pytest.mark.parametrize(
    ("task", "words"),
    [(Task("mpirun", 0, 2), "MASTER_ADDR"), (Task("prun", 1, None), "does not say how many")],
)
def test_tasks_that_cannot_meet_say_so_once(task, words, capsys, monkeypatch):
    monkeypatch.setattr(task_rendezvous, "FAREWELL_S", 0)
    for rank in (task.rank, 2):
        with pytest.raises(task_rendezvous.RefusedError):
            task_rendezvous.meet(replace(task, rank=rank), Config)
    assert capsys.readouterr().err.count(words) == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_a_task_whose_peer_never_comes_gives_up_and_names_it(rank, capsys, monkeypatch):
    monkeypatch.setattr(launch_store, "FAREWELL_S", 0)
    task = Task("srun", rank, 2, f"alone {os.getpid()}", True)
    with pytest.raises(task_rendezvous.RefusedError):
        task_rendezvous.meet(task, lambda: resolve(["recovery.start_timeout_s=0.1"]))
    assert f"start_timeout_s=0.1 for task {1 - rank} of srun" in capsys.readouterr().err


def srun(*overrides, more=lambda rank: {}):
    def task(rank):
        text = f"SLURM_JOB_ID={os.getpid()} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1"
        own = {**variables(text), "SLURM_PROCID": str(rank), **more(rank)}
        settings = ["run.dir=run", *overrides]
        return begin(train, *settings, setup=lambda: os.environ.update(own), name=f"task-{rank}")

    return [task(0), task(1)]


def test_a_bad_setting_ends_every_task_and_is_said_once():
    runs = [task.wait() for task in srun("no.such=setting")]
    runs[0].refused("Unknown setting")
    assert (runs[1].code, runs[1].output) == (2, "")


def test_tasks_that_see_one_gpu_each_train_one_job_and_each_watches_its_own(make_gpus, tmp_path):
    gpus = [FakeGpu(tmp_path / f"nvml-{rank}", 0, H100) for rank in (0, 1)]
    gpus[1].set(uuid=(second := gpus[1].uuid.replace("1-", "2-")))

    def hidden(rank):  # as by Slurm's cgroups
        return {"FAKE_NVML": str(gpus[rank].folder.parent), "CUDA_VISIBLE_DEVICES": "0"}

    tasks = srun(*shape(2, 1), "health.monitor=true", "recovery.rejoin_after_s=null", more=hidden)
    trains_at(1, 1)
    gpus[1].xid(79)
    trains_at(1, 0)
    assert [(e["worker"], e["uuid"]) for e in read_events("run", "health")] == [(1, second)]
    tasks[1].process.kill()  # srun, unlike torchrun, does not tell the other
    tasks[1].process.join()
    assert wait_until(lambda: read_events("run", "end"), "the end")[0]["exit_code"] == 75
    assert len(read_events("run", "start")) == 1
    assert not Path("runs").exists() and read_warnings("run") == []
