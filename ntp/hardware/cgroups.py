"""The memory that this process's cgroups still allow, as Slurm and Kubernetes limit it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# By file system: the limit, the usage, and the lines of memory.stat that the kernel can reclaim.
# Shared memory is on none of those lists.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", "active_file inactive_file slab_reclaimable"),
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_active_file total_inactive_file",
    ),
}


def free_memory_bytes(process: Path = Path("/proc/self")) -> int | None:
    """The least under any limit, its own cgroup's or an ancestor's. None if none can be read."""
    found = []
    with contextlib.suppress(OSError):
        for kind, folder in _cgroups(process):
            with contextlib.suppress(OSError, ValueError):  # no controller here, or "max"
                found.append(_free_bytes(folder, *_FILES[kind]))
    return min(found, default=None)


def _free_bytes(folder: Path, limit_file: str, usage_file: str, reclaimable: str) -> int:
    limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    # Version 1 also gives the limit of ancestors that a container cannot see.
    limit = min(limit, int(stat.get("hierarchical_memory_limit", limit)))
    return max(0, limit - usage + sum(int(stat.get(name, 0)) for name in reclaimable.split()))


def _cgroups(process: Path) -> Iterator[tuple[str, Path]]:
    own = {}
    for line in (process / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        (root, point), kind = mount.split()[3:5], system.partition(" ")[0]
        if kind in own and own[kind].is_relative_to(root):  # a container mounts a part of the tree
            below = own[kind].relative_to(root)
            if ".." not in below.parts:
                yield from ((kind, point / path) for path in (below, *below.parents))
