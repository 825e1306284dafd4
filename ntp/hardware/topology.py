"""A machine's map, in the terms of `nvidia-smi topo -m`: from NVML, or from that command's text."""

import itertools
import operator
import re
from dataclasses import dataclass, field
from pathlib import Path

from ntp.decoding import decode, require_text
from ntp.errors import UsageError
from ntp.hardware.nvml import Gpu

MOST_BYTES = 1 << 20
_ANCESTORS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_P2P_NVLINK = 2
_LINK = re.compile(r"X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC")
_TRAILING = {"CPU Affinity": "cpus", "NUMA Affinity": "numa", "GPU NUMA ID": "own_numa"}
_AFFINITY = re.compile(r"N/A|\d+(-\d+)?(,\d+(-\d+)?)*")
_ADVICE = "Save the whole output of `nvidia-smi topo -m`."


@dataclass
class Device:
    links: dict[int, str] = field(default_factory=dict)  # to each other GPU, by index
    nics: dict[str, str] = field(default_factory=dict)
    cpus: str | None = None
    numa: str | None = None
    own_numa: str | None = None


@dataclass
class Topology:
    gpus: dict[int, Device] = field(default_factory=dict)
    nics: list[str] = field(default_factory=list)

    def groups(self, *kinds: str) -> list[list[int]]:
        """The GPUs that links of those kinds join, if need be through each other."""
        found: list[set[int]] = []
        for index, device in self.gpus.items():
            near = {index, *(i for i, link in device.links.items() if link.startswith(kinds))}
            joined = [group for group in found if group & near]
            found = [group for group in found if group not in joined] + [near.union(*joined)]
        return sorted(map(sorted, found))

    @property
    def nvlink_domains(self) -> list[list[int]]:
        return self.groups("NV")

    def all_linked(self, domain: list[int]) -> bool:
        pairs = itertools.combinations(domain, 2)
        return all(self.gpus[a].links.get(b, "").startswith("NV") for a, b in pairs)


def nvlink_domain(gpu: Gpu, gpus: list[Gpu]) -> list[Gpu]:
    """Those of this host that it reaches by NVLink, itself too."""
    found = [gpu]
    for member in found:
        found += [g for g in gpus if g not in found and _has_nvlink(member, g)]
    return found


def discover(gpus: list[Gpu], sysfs: Path) -> Topology:
    nics = {path.name: path / "device" for path in sorted(sysfs.glob("class/infiniband/*"))}
    topology = Topology(nics=list(nics))
    for gpu in gpus:
        device = topology.gpus[gpu.index] = Device()
        device.cpus, device.numa = spans(gpu.cpus()) or None, spans(gpu.numa_nodes()) or None
        nvlink = f"NV{len(gpu.nvlinks() or ())}"
        for other in (other for other in gpus if other is not gpu):
            ancestor = _ANCESTORS.get(gpu.read("TopologyCommonAncestor", other.handle), "SYS")
            device.links[other.index] = nvlink if _has_nvlink(gpu, other) else ancestor
        if pci := gpu.read("PciInfo"):
            own = sysfs / f"bus/pci/devices/{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
            device.nics = {name: _pci_link(own, path) for name, path in nics.items()}
    return topology


def read_matrix(path: Path) -> Topology:
    """Raw or pasted: with tabs or spaces, colour codes, a prompt above and a legend below."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise UsageError(
            f"{path} is over {MOST_BYTES >> 20} MiB, too large for a matrix. {_ADVICE}"
        )
    lines = [line.split() for line in re.sub(r"\x1b?\[\d*m", " ", decode(data, path)).splitlines()]
    headers = [n for n, words in enumerate(lines) if _is_header(words)]
    if len(headers) != 1:
        count = "no matrix" if not headers else f"{len(headers)} matrices"
        raise UsageError(f"{path} has {count}, and needs one: a header that starts GPU0. {_ADVICE}")
    header = " ".join(lines[headers[0]])
    require_text(header, f"{path}, line {headers[0] + 1}")
    trailing = [name for title, name in _TRAILING.items() if title in header]
    columns = re.split("|".join(_TRAILING), header)[0].split()
    indices = {name: int(name[3:]) for name in columns if re.fullmatch(r"GPU\d{1,4}", name)}
    topology = Topology(nics=[name for name in columns if name not in indices])
    for number, words in enumerate(lines[headers[0] + 1 :], headers[0] + 2):
        if words and words[0] in indices:
            require_text("".join(words), f"{path}, line {number}")
            name, cells, rest = words[0], words[1 : len(columns) + 1], words[len(columns) + 1 :]
            links = dict(zip(columns, (c.replace("SOC", "SYS") for c in cells), strict=False))
            whole = len(cells) == len(columns) and all(map(_LINK.fullmatch, cells))
            if not whole or links.pop(name) != "X" or indices[name] in topology.gpus:
                raise UsageError(
                    f"{path}, line {number}: this is not one whole row of {name}. {_ADVICE}"
                )
            some = set(rest) - {"N/A"}  # a virtual machine leaves these cells empty
            if (some and len(rest) < len(trailing)) or not all(map(_AFFINITY.fullmatch, rest)):
                raise UsageError(
                    f"{path}, line {number}: the cells of {name} have run together, or some are "
                    "missing. Save the output directly: nvidia-smi topo -m > topo.txt"
                )
            topology.gpus[indices[name]] = Device(
                {indices[other]: link for other, link in links.items() if other in indices},
                {nic: links[nic] for nic in topology.nics},
                **dict(zip(trailing, rest, strict=False)),
            )
    if missing := [name for name, index in indices.items() if index not in topology.gpus]:
        raise UsageError(f"{path} has no row for {missing[0]}. {_ADVICE}")
    return topology


def spans(numbers: list[int]) -> str:
    """As in 0-47,96-143."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends)


def _is_header(words: list[str]) -> bool:
    return words[:1] == ["GPU0"] and not (words[1:] and _LINK.fullmatch(words[1]))


def _has_nvlink(a: Gpu, b: Gpu) -> bool:
    return a.read("P2PStatus", b.handle, _P2P_NVLINK) == 0


def _pci_link(a: Path, b: Path) -> str:
    """From their places in sysfs: pci0000:00/ROOT_PORT/SWITCH_UP/SWITCH_DOWN/DEVICE."""
    paths = [path.resolve().parts for path in (a, b)]
    chains = [list(itertools.dropwhile(lambda part: part[:3] != "pci", path)) for path in paths]
    shared = sum(itertools.takewhile(bool, map(operator.eq, *chains)))  # leading parts in common
    if shared >= 2:
        return "PIX" if max(map(len, chains)) - shared <= 2 else "PXB"
    if shared:
        return "PHB"
    files = a / "numa_node", b / "numa_node"
    nodes = {file.read_text().strip() if file.exists() else "-1" for file in files}
    return "NODE" if len(nodes) == 1 and "-1" not in nodes else "SYS"
