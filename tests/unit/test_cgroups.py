"""Memory limits, in folders laid out as the kernel's are."""

from pathlib import Path

import pytest

from ntp.errors import UsageError
from ntp.hardware.cgroups import free_memory_bytes
from ntp.state.storage import snapshots


def write(folder, files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(folder, name).write_text(f"{text}\n")


def process(own, kind, root="/"):
    mounts = f"1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {root} tree rw shared:9 - {kind} {kind} rw"
    write("self", {"cgroup": own, "mountinfo": mounts})
    return Path("self")


def version_2(folder, limit, usage):
    stat = "shmem 50\nactive_file 10\ninactive_file 20"
    write(folder, {"memory.max": limit, "memory.current": usage, "memory.stat": stat})


def test_the_tightest_ancestor_counts_and_the_page_cache_is_free():
    version_2("tree/job/step/task", "max", 100)
    version_2("tree/job/step", 2000, 200)
    version_2("tree/job", 1000, 300)
    assert free_memory_bytes(process("0::/job/step/task", "cgroup2")) == 730


def test_version_1_in_a_container_that_cannot_see_the_limit_above_it():
    stat = "hierarchical_memory_limit 1000\ntotal_shmem 50\ntotal_inactive_file 20"
    files = {"memory.limit_in_bytes": 2**63, "memory.usage_in_bytes": 300, "memory.stat": stat}
    write("tree", files)
    own = process("5:cpu,cpuacct:/other\n4:memory:/pod/box\n0::/", "cgroup", "/pod/box")
    assert free_memory_bytes(own) == 720


def test_where_no_limit_can_be_read_there_is_none():
    assert free_memory_bytes(Path("absent")) is None
    version_2("tree", "max", 100)
    assert free_memory_bytes(process("0::/", "cgroup2")) is None
    version_2("outside", 1000, 100)
    assert free_memory_bytes(process("0::/../outside", "cgroup2")) is None


def test_snapshots_must_fit_under_the_limit(monkeypatch):
    version_2("tree", 1000, 230)
    own = process("0::/", "cgroup2")
    monkeypatch.setattr(snapshots, "free_memory_bytes", lambda: free_memory_bytes(own))
    snapshots.check_room(800)
    with pytest.raises(UsageError, match=r"memory limit.*--mem=0.*snapshot\.every=0"):
        snapshots.check_room(801)
