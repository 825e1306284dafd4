"""What the files in launch/ ask of a cluster. test_slurm.py runs the batch script."""

import re

import yaml

from ntp.config.loading import resolve
from tests.support.launching import ROOT

LAUNCH = ROOT / "launch"


def manifest():
    kinds = {p["kind"]: p for p in yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())}
    (container,) = kinds["Job"]["spec"]["template"]["spec"]["containers"]
    return kinds, container, resolve([w.replace("$(NODE)", "0") for w in container["args"]])


def test_no_file_needs_an_option_that_the_oldest_torchrun_lacks():
    assert [p.name for p in LAUNCH.iterdir() if re.search("shutdown.timeout", p.read_text())] == []


def test_the_batch_script_asks_for_all_of_a_nodes_memory():
    assert "#SBATCH --mem=0" in (LAUNCH / "slurm.sbatch").read_text().splitlines()


def test_a_pod_has_what_nccl_and_its_workers_need():
    kinds, container, config = manifest()
    requests, limits = (container["resources"][key] for key in ("requests", "limits"))
    assert {"cpu", "memory"} <= set(requests) and any(key.startswith("rdma/") for key in limits)
    assert {"IPC_LOCK", "SYS_NICE"} <= set(container["securityContext"]["capabilities"]["add"])
    job = kinds["Job"]["spec"]
    assert limits["nvidia.com/gpu"] == config.cluster.workers
    assert job["completions"] * config.cluster.workers == config.layout.workers
    assert job["template"]["spec"]["terminationGracePeriodSeconds"] > config.preemption.grace_s


def test_other_pods_reach_the_metrics_and_nothing_else():
    kinds, _, config = manifest()
    own = [{"podSelector": kinds["NetworkPolicy"]["spec"]["podSelector"]}]
    outside = [rule for rule in kinds["NetworkPolicy"]["spec"]["ingress"] if rule["from"] != own]
    assert [rule["ports"] for rule in outside] == [[{"port": config.prometheus.port}]]
    assert config.prometheus.host == "0.0.0.0"
