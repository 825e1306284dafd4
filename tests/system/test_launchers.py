"""`srun python` and `mpirun python` for real, on hosts that are network namespaces."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.endless import compare, trains_at
from tests.support.launching import (
    LOOP,
    ROOT,
    TIMEOUT_S,
    Run,
    inject,
    read_events,
    shape,
    wait_until,
)
from tests.support.network import SWITCH
from tests.support.slurm import Slurm

pytestmark = pytest.mark.soak
PYTHON, ENDLESS = sys.executable, ROOT / "tests/scripts/endless.py"
TWICE = [PYTHON, ROOT / "tests/scripts/twice.py", "run.device=cpu"]
SHORT = [PYTHON, LOOP, "run.device=cpu"]
KILL = [inject((1, 3, "backward")), "recovery.rejoin_after_s=0"]
LONG = [PYTHON, ENDLESS, "run.device=cpu", "run.dir=run", "preemption.grace_s=100"]


@pytest.fixture
def slurm(network, tmp_path_factory):
    yield Slurm(network, 2, tmp_path_factory.mktemp("slurm"), size=4)
    for log in Path().glob("slurm-*.out"):
        print(f"--- {log}\n{log.read_text()[-9000:]}")


@pytest.fixture
def open_mpi():
    if shutil.which("mpirun.openmpi") is None:
        pytest.skip("needs Open MPI: Debian's openmpi-bin")
    return ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def ended(process, folder="run"):
    return Run(process.popen.wait(TIMEOUT_S), process.output, Path(folder))


def assert_one_job(folder, workers):
    assert len(read_events(folder, "start")) == 1 and len(read_events(folder, "step")) == 6
    assert sorted(event["worker"] for event in read_events(folder, "worker")) == [*range(workers)]
    assert read_events(folder, "end")[0]["exit_code"] == 0


def outlives_a_kill_and_saves(process, preempt, *degrees):
    wait_until(lambda: read_events("run", "fault") or process.popen.poll() is not None, "the kill")
    wait_until(lambda: len(read_events("run", "layout")) >= 3, "the return")
    trains_at(*degrees)
    preempt()
    run = ended(process)
    assert len(run.events("start")) == len(run.events("fault")) == len(run.events("lost")) == 1
    assert run.events("end")[0]["exit_code"] == 75 and "Traceback" not in run.output
    assert run.events("checkpoint")[-1]["step"] == len(run.events("step"))
    compare()
    return run


@pytest.mark.parametrize(
    ("options", "notice"),
    [("-N1 -n4", "USR1"), ("-N2 -n4 --distribution=cyclic", "TERM"), ("-N2 -n2", "TERM")],
)
def test_srun_through_a_kill_a_return_and_a_preemption(slurm, options, notice):
    step = slurm.start("srun", *options.split(), *LONG, *shape(2, 2), *KILL)
    run = outlives_a_kill_and_saves(step, lambda: slurm.run("scancel", "-s", notice, "1.0"), 2, 2)
    assert run.code == 75


def test_two_steps_share_nodes_and_a_port_and_each_runs_two_jobs(slurm):
    def step(name, options):
        command = f"{' '.join(map(str, TWICE))} run.dir={name}-{{job}} layout.tp=1"
        return f"srun --overlap -N2 {options} {command}"

    both = f"{step('a', '-n3')} layout.replicas=3 & {step('b', '-n2')} run.start=exec && wait $!"
    known = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    slurm.run("sbatch", "--wait", "-N2", "-n4", f"--wrap={both}", **known)
    for job in ("first", "second"):
        assert_one_job(f"a-{job}", 3)
        assert_one_job(f"b-{job}", 2)


def test_with_an_outside_store_the_node_of_task_0_dies_and_is_launched_again(slurm, network):
    where = ["--host", network.address(SWITCH), "--port=0", "--json"]
    store = network.start(SWITCH, "-m", "ntp", "store", *where)
    wait_until(lambda: "}" in store.output, "the store")
    job = [*LONG, *shape(2, 2), f"cluster.store={json.loads(store.output)['address']}"]
    job += ["recovery.hang_timeout_s=20", "recovery.host_timeout_s=4"]
    job.append(inject({"kind": "lost_node", "worker": 0, "step": 3}))
    step = slurm.start("srun", "-N2", "--ntasks-per-node=2", "--kill-on-bad-exit=0", *job)
    trains_at(0, 2)
    again = slurm.start("srun", "-wnode0", "-n1", *job, "cluster.node=0", "cluster.workers=2")
    trains_at(2, 2)
    step.popen.send_signal(signal.SIGUSR1)
    assert ended(again).code == 75 and "c10d" not in ended(step).output
    assert len(read_events("run", "start")) == len(read_events("run", "fault")) == 1
    compare()


def test_with_no_outside_store_a_job_outlives_a_node_that_is_not_task_0s(slurm):
    job = [*LONG, *shape(2, 2), "recovery.hang_timeout_s=20", "recovery.host_timeout_s=4"]
    job.append(inject({"kind": "lost_node", "worker": 2, "step": 3}))
    step = slurm.start("srun", "-N2", "--ntasks-per-node=2", "--kill-on-bad-exit=0", *job)
    trains_at(2, 0)
    step.popen.send_signal(signal.SIGUSR1)
    run = ended(step)
    assert run.events("end")[0]["exit_code"] == 75 and "c10d" not in run.output
    compare()


def test_srun_with_a_gpu_for_each_task(slurm, make_gpus):
    gpus = make_gpus(2)
    options = ["-N1", "-n2", "--gpus-per-task=1", "sh", "-c"]
    say = 'echo "sees $CUDA_VISIBLE_DEVICES."; exec "$0" "$@"'
    step = slurm.start("srun", *options, say, *LONG, *shape(2, 1), "health.monitor=true")
    trains_at(1, 1)
    assert "sees 0." in step.output and "sees 1." in step.output
    gpus[1].xid(63)
    (event,) = wait_until(lambda: read_events("run", "health"), "the Xid")
    assert (event["worker"], event["uuid"]) == (1, gpus[1].uuid)


def test_srun_with_the_wrong_count_says_so_once(slurm):
    ended(slurm.start("srun", "-N2", "-n3", PYTHON, "-m", "ntp", "train")).refused("srun started 3")
    assert not Path("runs").exists()


def test_what_was_a_job_of_its_own_still_is(slurm):
    short = " ".join(map(str, [*SHORT, *shape(1, 2)]))
    torchrun = short.replace(PYTHON, f"{PYTHON} -m torch.distributed.run --standalone", 1)
    torchrun = torchrun.replace("--standalone", "--standalone --nproc-per-node=2")
    lines = [f"{short} run.dir=batch", f"srun -N1 -n1 {short} run.dir=single"]
    lines.append(f"srun -N2 -n2 sh -c '{torchrun} run.dir=torchrun-$SLURM_PROCID'")
    lines.append(f"srun -N2 -n2 {' '.join(map(str, TWICE + shape(1, 2)))} run.dir={{job}}-{{rank}}")
    slurm.run("sbatch", "--wait", "-N2", "-n4", f"--wrap={' && '.join(lines)}")
    slurm.run("salloc", "-N2", "-n4", "sh", "-c", f"{short} run.dir=salloc")
    for name in ("batch", "single", "salloc", "torchrun-0", "torchrun-1", "first-0", "second-1"):
        assert_one_job(name, 2)
    assert Path("slurm-1.out").read_text().count("each runs its own job") == 1


@pytest.mark.parametrize("notice", [signal.SIGUSR1, signal.SIGTERM], ids=["USR1", "TERM"])
def test_mpirun_through_a_kill_a_return_and_a_preemption(network, open_mpi, notice):
    patient = ["--mca", "odls_base_sigkill_timeout", "20"] * (notice == signal.SIGTERM)
    job = network.build(1).spawn(0, *open_mpi, *patient, "-np", "2", *LONG, *shape(1, 2), *KILL)
    run = outlives_a_kill_and_saves(job, lambda: job.popen.send_signal(notice), 2)
    assert patient or run.code == 75


def test_mpirun_on_two_hosts_with_no_scheduler(network, open_mpi):
    network.build(2)
    shell = Path("shell").resolve()  # in place of ssh
    enter = f"{' '.join(network.inside(1))} unshare --uts"
    shell.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "hostname other; $*"\n')
    shell.chmod(0o755)
    hosts = ["--mca", "plm_rsh_agent", shell, "--host", f"localhost:2,{network.address(1)}:1"]
    job = [*TWICE, *shape(3, 1), "run.dir={job}"]
    ended(network.spawn(0, *open_mpi, *hosts, "--map-by", "node", "-np", "3", *job)).succeeded()
    assert_one_job("first", 3)
    assert_one_job("second", 3)


def test_mpirun_in_a_batch_script(slurm, open_mpi):
    command = " ".join(map(str, [*open_mpi, *SHORT, *shape(3, 1), "run.dir=run"]))
    slurm.run("sbatch", "--wait", "-N2", "-n3", f"--wrap={command}")
    assert_one_job("run", 3)


@pytest.mark.skipif(shutil.which("mpiexec.hydra") is None, reason="needs MPICH: Debian's mpich")
def test_mpich(network):
    mpiexec = ["mpiexec.hydra", "-iface", "lo", "-n", "2"]
    job = network.build(1).spawn(0, *mpiexec, *LONG, *shape(1, 2), *KILL)
    outlives_a_kill_and_saves(job, lambda: os.kill(job.popen.pid, signal.SIGTERM), 2)
