"""What a snapshot or a checkpoint holds of the training state, and how it is put back."""

import copy
import json
from collections.abc import Iterator
from typing import Any

import torch

from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.layout.layout import Layout
from ntp.layout.units import Geometry, Holding
from ntp.parallel.plans.placement import Cut, Placement
from ntp.state.checksum import raw
from ntp.state.live.holdings import Holdings, StateTensor
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.storage.parts import Parts, Runs, StoredPiece, UnreadableError

_DESCRIPTION = "::description"


def duty(geometry: Geometry, layout: Layout, worker: int) -> Holding:
    """What `worker` writes to a checkpoint: the replicas take the spaces in turn."""
    seat, group = layout.seats[worker], layout.group_of(worker)
    copies = list(layout.copies(seat.stage))
    earlier = [group.share(geometry, w) for w in group.workers[: group.workers.index(worker)]]
    share = list(group.share(geometry, worker))
    for space in range(len(share)):
        if copies[space % len(copies)] != seat.replica:
            share[space] = ()
        elif not geometry.is_dealt(space):
            for other in earlier:
                share[space] = ranges.subtract(share[space], other[space])
    return Holding.of(tuple(share))


def pieces(holdings: Holdings, wanted: Holding, description: bytes | None) -> Iterator[StoredPiece]:
    """What to save of those units: views of live tensors, which must stay until copied.

    A forward pass may change a buffer, so those are cloned.
    """
    for state in holdings.states():
        placement, values = state.entry.placement, holdings.tensor(state).data
        cut, stored = state.cut(wanted), state.cut(holdings.stored)
        if any(cut):
            if cut != stored:
                values = placement.extract(values, stored, cut)
            elif not isinstance(state.entry.tensor, torch.nn.Parameter):
                values = values.clone()
            yield StoredPiece(_key(state), values, *_place(placement, cut))
    if description is not None:
        yield StoredPiece(_DESCRIPTION, torch.frombuffer(bytearray(description), dtype=torch.uint8))


def restore(holdings: Holdings, wanted: Holding, parts: Parts, where: str) -> None:
    """Raises `UnreadableError` for damaged parts, and `UsageError` for another job's."""
    description = bytes(raw(parts.whole(_DESCRIPTION)))
    if "job" not in parts.about:
        raise UnreadableError("its description of the job is missing")
    _check_same(parts.about["job"], identify(holdings.optimizer), where)
    holdings.rearrange(wanted)
    holdings.optimizer.adopt(description, wanted.optimizer)
    for state in holdings.states():
        place = _place(state.entry.placement, state.cut(wanted))
        parts.read(_key(state), holdings.tensor(state).data, *place)
    holdings.filled()


def identify(optimizer: ShardedOptimizer) -> dict[str, Any]:
    """What a job that resumes must have in common with this one."""
    tensors = {
        entry.name: [str(entry.tensor.dtype)[6:], list(entry.placement.shape)]
        for entry in optimizer.model.entries
    }
    return {"tensors": tensors, **optimizer.kinds()}


def export_plan(optimizer: ShardedOptimizer) -> dict[str, Any]:
    """For `ntp export`: the tensors' names and split dimensions, and the files beside them."""
    module: Any = optimizer.model.module
    entries, files, stem = optimizer.model.entries, {}, "model"
    names = {entry.name: entry.name for entry in entries}
    if module is not optimizer.model.root:  # peft keeps the adapter alone, without its name
        infix, stem = f".{module.active_adapter}.", "adapter_model"
        kept = [e.name for e in entries if infix in e.name or e.tensor.requires_grad]
        names = {n: n.replace(".modules_to_save.", ".").replace(infix, ".") for n in kept}
        settings = {**module.active_peft_config.to_dict(), "inference_mode": True}
        files["adapter_config.json"] = json.dumps(settings, default=sorted, indent=2)
    elif hasattr(getattr(module, "config", None), "to_json_string"):
        config: Any = copy.deepcopy(module.config)
        config.architectures, config.dtype = [type(module).__name__], entries[0].tensor.dtype
        files["config.json"] = config.to_json_string()
    dims = {e.name: e.placement.dim if e.placement.segments else None for e in entries}
    return {"stem": stem, "files": files, "tensors": {n: [to, dims[n]] for n, to in names.items()}}


def _key(state: StateTensor) -> str:
    return f"{state.entry.name}::{state.key}" if state.key else state.entry.name


def _place(placement: Placement, cut: Cut) -> tuple[int | None, Runs]:
    if not placement.segments:
        return None, ()
    return placement.dim, [(start, n) for _, start, n in placement.runs(cut, placement.whole)]


def _check_same(saved: dict[str, Any], ours: dict[str, Any], where: str) -> None:
    def flat(job: dict[str, Any]) -> dict[str, Any]:
        return {**job["tensors"], **{f"the {k}": v for k, v in job.items() if k != "tensors"}}

    theirs, mine = flat(saved), flat(ours)
    for name in {**mine, **theirs}:
        if theirs.get(name) != mine.get(name):
            raise UsageError(
                f"{where} is of a different job: {name} is {theirs.get(name) or 'absent'} there, "
                f"and {mine.get(name) or 'absent'} here. Run the same job, or use another run.dir."
            )
