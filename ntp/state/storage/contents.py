"""What a snapshot or a checkpoint holds of the training state, and how it is put back."""

import copy
import json
from collections.abc import Iterator
from typing import Any

import torch

from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.layout.layout import Layout
from ntp.layout.units import Geometry, Share
from ntp.parallel.plans.placement import Cut, Placement
from ntp.state.checksum import raw
from ntp.state.live.holdings import WEIGHTS, Holdings, StateTensor
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.storage.parts import Parts, Runs, StoredPiece, UnreadableError

_DESCRIPTION = "::description"


def duty(geometry: Geometry, layout: Layout, worker: int) -> Share:
    """The units that `worker` writes to a checkpoint: the replicas take the spaces in turn."""
    running = [replica for replica in layout.replicas if replica.workers]
    own = layout.replica_of(worker)
    earlier = [own.share(geometry, w) for w in own.workers[: own.workers.index(worker)]]
    share = list(own.share(geometry, worker))
    for space in range(len(share)):
        if running[space % len(running)] is not own:
            share[space] = ()
        elif not geometry.is_dealt(space):
            for other in earlier:
                share[space] = ranges.subtract(share[space], other[space])
    return tuple(share)


def pieces(holdings: Holdings, share: Share, description: bytes | None) -> Iterator[StoredPiece]:
    """Of the live tensors, which must not change until they are copied.

    A forward pass may change a buffer, so those are cloned.
    """
    for slot in holdings.slots():
        placement, values = slot.entry.placement, holdings.tensor(slot).data
        cut, stored = placement.cut(share), placement.cut(holdings.model.share)
        if any(cut):
            if cut != stored:
                values = placement.extract(values, stored, cut)
            elif not isinstance(slot.entry.tensor, torch.nn.Parameter):
                values = values.clone()
            yield StoredPiece(_key(slot), values, *_place(placement, cut))
    if description is not None:
        yield StoredPiece(_DESCRIPTION, torch.frombuffer(bytearray(description), dtype=torch.uint8))


def restore(
    trainer: ShardedOptimizer, holdings: Holdings, share: Share, parts: Parts, where: str
) -> None:
    """Raises `UnreadableError` for damaged parts, and `UsageError` for another job's."""
    description = bytes(raw(parts.whole(_DESCRIPTION)))
    if "job" not in parts.about:
        raise UnreadableError("its description of the job is missing")
    _check_same(parts.about["job"], identify(trainer), where)
    holdings.rearrange(share)
    trainer.adopt(description)
    for slot in holdings.slots():
        placement = slot.entry.placement
        parts.read(_key(slot), holdings.tensor(slot).data, *_place(placement, placement.cut(share)))
    holdings.filled()


def identify(trainer: ShardedOptimizer) -> dict[str, Any]:
    """What a job that resumes must have in common with this one."""
    tensors = {
        entry.name: [str(entry.tensor.dtype)[6:], list(entry.placement.shape)]
        for entry in trainer.model.entries
    }
    return {"tensors": tensors, **trainer.kinds()}


def export_plan(trainer: ShardedOptimizer) -> dict[str, Any]:
    """For `ntp export`: the tensors' names and split dimensions, and the files beside them."""
    module: Any = trainer.model.module
    entries, files, stem = trainer.model.entries, {}, "model"
    names = {entry.name: entry.name for entry in entries}
    if module is not trainer.model.root:  # peft keeps the adapter alone, without its name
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


def _key(slot: StateTensor) -> str:
    return slot.entry.name if slot.key == WEIGHTS else f"{slot.entry.name}::{slot.key}"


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
