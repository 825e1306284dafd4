"""A private Slurm on test hosts: slurmctld on the switch, and a slurmd on each host."""

import shutil
import subprocess

import pytest

from tests.support.launching import command_environment, wait_until
from tests.support.network import SWITCH

CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
SlurmdTimeout=10
ReturnToService=2
KillWait=30
MailProg=/bin/true
StateSaveLocation={folder}/head
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node[0-{last}] CPUs={size} Gres=gpu:{size}
PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=120 Default=YES
PartitionName=abrupt Nodes=ALL PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
DEVICES = ("null", "zero", "full", "random")  # for GPUs: Slurm only counts them


class Slurm:
    def __init__(self, network, hosts, folder, size=1):
        """A node has `size` CPUs and GPUs. `folder` holds sockets, so its path must be short."""
        if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))):
            pytest.skip("needs Slurm: Debian's slurmctld, slurmd and slurm-client")
        self._network, self._folder = network.build(hosts), folder
        self._names = {SWITCH: "head", **{host: f"node{host}" for host in range(hosts)}}
        for name in self._names.values():
            (folder / name).mkdir()
        known = [f"{network.address(host)} {name}\n" for host, name in self._names.items()]
        for name, text in {
            "hosts": "".join(["127.0.0.1 localhost\n", *known]),
            "slurm.conf": CONFIG.format(folder=self._folder, last=hosts - 1, size=size),
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # or slurmd demands a mounted one
            "gres.conf": "".join(f"Name=gpu File=/dev/{name}\n" for name in DEVICES[:size]),
        }.items():
            (self._folder / name).write_text(text)
        network.spawn(SWITCH, *self._on(SWITCH), "slurmctld", "-D")
        self.nodes = {}
        for host in range(hosts):
            self.boot(host)
        wait_until(lambda: self.run("sinfo", "-hp", "low", "-o%t") == "idle", "the nodes", 30)

    def boot(self, host):
        # Job steps detach from slurmd. In a process namespace, they still die with their node.
        slurmd = ["unshare", "--pid", "--fork", "--mount-proc", "bash", "-c", "slurmd -D & wait"]
        self.nodes[host] = self._network.spawn(host, *self._on(host), *slurmd)

    def run(self, *command, **environment):
        done = subprocess.run(
            [*self._network.inside(SWITCH), *self._on(SWITCH), *map(str, command)],
            env=command_environment() | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def start(self, *command):
        return self._network.spawn(SWITCH, *self._on(SWITCH), *command)

    def show(self, job):
        words = self.run("scontrol", "--oneliner", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def _on(self, host):
        """Gives a command that host's name, and the names of the others."""
        enter = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec env "$@"'
        where = [self._names[host], self._folder / "hosts"]
        config = f"SLURM_CONF={self._folder}/slurm.conf"
        return ["unshare", "--uts", "--mount", "sh", "-c", enter, *where, config]
