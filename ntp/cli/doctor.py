"""`ntp doctor` and `ntp power restore`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ntp.cli.parsers import add_command
from ntp.config.hardware import HealthConfig
from ntp.config.settings import MAX_TP
from ntp.errors import UsageError

ROOT = Path("/")
_TIMEOUT_S = HealthConfig.call_timeout_s


def add_parser(commands: Any) -> None:
    purpose = "show this machine's map, and what would throttle a job on it"
    doctor = add_command(commands, "doctor", _doctor, purpose)
    add = doctor.add_mutually_exclusive_group().add_argument
    add("--topo", metavar="FILE", type=Path, help="check a saved `nvidia-smi topo -m`")
    links = (
        "also time the links between workers, by collectives and by UCX, and check the bytes "
        "(default: one for each GPU, or two on the CPU). Exits with 1 if they fail"
    )
    add("--links", metavar="WORKERS", type=int, nargs="?", const=0, help=links)
    purpose = "put back the power limits that a job on this host left changed"
    power = add_command(commands, "power", _restore, purpose)
    add = power.add_argument
    add("action", choices=["restore"])
    add("--state-dir", metavar="DIR", help="the job's power.state_dir, if it set one")
    for parser in (doctor, power):
        parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _doctor(arguments: argparse.Namespace) -> None:
    links, failure = _test_links(arguments.links)  # first, as it forks
    reads, absent, found = _test_ucx(None if failure else arguments.links)
    facts = _examine(arguments.topo)
    facts.update(links=links, ucx_links=reads, ucx_absent=absent)
    facts["findings"] += map(asdict, found)
    if failure:
        remedy = "Keep jobs off those GPUs. Reseat them, and check risers, cables and drivers."
        facts["findings"].append({"name": "bad_link", "problem": failure, "remedy": remedy})
    print(json.dumps(facts) if arguments.json else "\n".join(_describe(facts)))
    if failure or any(finding.name == "bad_ucx" for finding in found):
        raise SystemExit(1)


def _examine(saved: Path | None) -> dict[str, Any]:
    from ntp.hardware import findings
    from ntp.hardware.nccl_checks import in_nccl
    from ntp.hardware.nvml import NvmlError, open_gpus
    from ntp.hardware.topology import discover, read_matrix

    gpus = []
    found: list[findings.Finding] = []
    if saved is None:
        try:
            gpus = open_gpus(_TIMEOUT_S, lambda index: found.append(findings.lost(index)))
        except NvmlError as error:
            remedy = "With GPUs, check that nvidia-smi works. Without, ntp trains on the CPU."
            found.append(findings.Finding("no_nvml", f"No GPU can be seen: {error}.", remedy))
        found += [*findings.in_gpus(gpus, ROOT), *findings.in_host(ROOT)]
        found += in_nccl(ROOT) if gpus else ()
    topology = discover(gpus, ROOT / "sys") if saved is None else read_matrix(saved)
    live = {g.index: {"name": g.read("Name"), "uuid": g.uuid, "fabric": g.fabric()} for g in gpus}
    rows = [{"index": i, **live.get(i, {}), **asdict(gpu)} for i, gpu in topology.gpus.items()]
    return {
        "gpus": rows,
        "nvlink_domains": topology.nvlink_domains,
        "nics": topology.nics,
        "findings": [asdict(finding) for finding in (*findings.in_map(topology), *found)],
    }


def _test_links(workers: int | None, ucx: bool = False) -> tuple[list[dict[str, Any]], str]:
    if workers is None:
        return [], ""
    import torch

    from ntp.launcher.linkcheck import check_links

    gpus = torch.cuda.device_count()
    workers, most = workers or gpus or 2, gpus or MAX_TP
    if not 2 <= workers <= most:
        raise UsageError(
            f"--links needs from 2 to {MAX_TP} workers, and on GPUs one for each: not {workers}."
        )
    try:
        links = check_links("cuda" if gpus else "cpu", workers, ucx)
    except ConnectionError as error:
        return [], f"The test of {'UCX' if ucx else 'the links'} failed: {error}."
    wrong = ", ".join(f"{x.source} to {x.target}" for x in links if not x.intact)
    problem = f"Bytes came wrong{' by UCX' * ucx} from worker {wrong}."
    return [asdict(link) for link in links], wrong and problem


def _test_ucx(workers: int | None) -> tuple[list[dict[str, Any]], str | None, list[Any]]:
    """Its links, or why it is not there, and the findings."""
    if workers is None:
        return [], None, []
    from ntp.comm import nixl
    from ntp.hardware import ucx_checks

    try:
        nixl.find()
    except UsageError as error:
        return [], str(error), []
    links, failure = _test_links(workers, ucx=True)
    staged = ", ".join(f"{x['source']} to {x['target']}" for x in links if x["staged"])
    found = [ucx_checks.staged(staged)] * bool(staged) + [ucx_checks.failed(failure)] * bool(
        failure
    )
    return links, None, found


def _describe(facts: dict[str, Any]) -> Iterator[str]:
    from ntp.hardware.topology import spans

    for gpu in facts["gpus"]:
        nics = ",".join(name for name, link in gpu["nics"].items() if link in ("PIX", "PXB"))
        parts = [f"GPU {gpu['index']}", gpu.get("name"), gpu.get("uuid")]
        near = {"CPUs": gpu["cpus"], "NUMA": gpu["numa"], "NICs": nics, "fabric": gpu.get("fabric")}
        parts += [f"{key} {value}" for key, value in near.items() if value not in (None, "", "N/A")]
        yield "  ".join(filter(None, parts))
    domains = [spans(domain) for domain in facts["nvlink_domains"] if len(domain) > 1]
    yield f"NVLink domains: {'; '.join(domains) or 'none'}"
    yield f"RDMA devices: {', '.join(facts['nics']) or 'none'}"
    for link in (*facts["links"], *facts["ucx_links"]):
        way = f", by UCX over {link['transport']}" if "transport" in link else ""
        yield (
            f"worker {link['source']} to {link['target']}{way}: {link['latency_s'] * 1e6:.0f} us, "
            f"{link['bytes_per_s'] / 1e9:.3g} GB/s, bytes {'right' if link['intact'] else 'WRONG'}"
        ) + ", written by the source" * (not link.get("one_sided", True))
    if facts["ucx_absent"]:
        yield f"UCX was not measured. {facts['ucx_absent']}"
    for finding in facts["findings"]:
        yield f"\n{finding['problem']}\n  Remedy: {finding['remedy']}"
    if not facts["findings"]:
        yield "\nNothing here should throttle a job."


def _restore(arguments: argparse.Namespace) -> None:
    from ntp.hardware.limits import restore_all, state_dir
    from ntp.hardware.nvml import NvmlError

    folder = state_dir(arguments.state_dir)
    try:
        outcomes = restore_all(folder, _TIMEOUT_S) if any(folder.glob("*.json")) else {}
    except NvmlError as error:
        raise UsageError(f"NVML does not work: {error}. Run this on the job's hosts.") from None
    text = "\n".join(f"{uuid}: {outcome}" for uuid, outcome in outcomes.items())
    print(json.dumps(outcomes) if arguments.json else text or f"nothing to restore in {folder}")
    if any(outcome.startswith("failed") for outcome in outcomes.values()):
        raise SystemExit(1)
