"""What a snapshot or a checkpoint holds of the training state, and how it is put back."""

from typing import Any

import torch

from ntp import private
from ntp.control.protocol.messages import Difference
from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.layout.layout import Layout
from ntp.layout.units import Geometry, Holding
from ntp.parallel.identity import STARTING_NAME, STARTING_WEIGHTS
from ntp.parallel.plans.placement import Cut, Placement
from ntp.state.checksum import raw
from ntp.state.live.holdings import Holdings, StateTensor, is_frozen
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.storage.parts import Parts, Runs, StoredPiece, UnreadableError

_DESCRIPTION = "::description"


def duty(geometry: Geometry, layout: Layout, worker: int) -> Holding:
    """What `worker` writes to a checkpoint: those that keep a space take turns with it.

    Of the stages that hold a space the last writes it, since only that runs all of a forward pass.
    """
    seat, group = layout.seats[worker], layout.group_of(worker)
    copies, keepers = layout.copies((seat.stage,)), layout.keepers(seat.stage)
    earlier = [group.share(geometry, w) for w in group.workers[: group.workers.index(worker)]]
    share = list(group.share(geometry, worker))
    for space in range(len(share)):
        places = keepers.get(geometry.leaders[space], range(len(copies)))
        writer = copies[places[space % len(places)]]
        if writer is not group or geometry.spans[space][-1] != seat.stage:
            share[space] = ()
        elif not geometry.is_dealt(space):
            for other in earlier:
                share[space] = ranges.subtract(share[space], other[space])
    return Holding.of(tuple(share))


def pieces(
    holdings: Holdings, wanted: Holding, description: bytes | None
) -> tuple[list[StoredPiece], list[StoredPiece]]:
    """What to save of those units: all else, and frozen weights.

    They are views of live tensors, which must stay until copied, or of a buffer's copy.
    """
    changing, frozen = list[StoredPiece](), list[StoredPiece]()
    for state in holdings.states():
        placement = state.entry.placement
        values = holdings.buffers.remembered.get(state.entry, holdings.tensor(state).data)
        cut, stored = state.cut(wanted), state.room(holdings.stored)
        if any(cut):
            values = values if cut == stored else placement.extract(values, stored, cut)
            piece = StoredPiece(_key(state), values, *_place(placement, cut))
            (frozen if is_frozen(state.entry) and not state.key else changing).append(piece)
    if description is not None:
        encoded = torch.frombuffer(bytearray(description), dtype=torch.uint8)
        changing.append(StoredPiece(_DESCRIPTION, encoded))
    return changing, frozen


def restore(
    holdings: Holdings, wanted: Holding, parts: Parts, where: str, script_wins: bool, step: int
) -> list[Difference]:
    """Raises `UnreadableError` for damaged parts, and `UsageError` for another job's."""
    description, model = bytes(raw(parts.whole(_DESCRIPTION))), holdings.model
    if "job" not in parts.about:
        raise UnreadableError("its description of the job is missing")
    _check_same(parts.about["job"], identify(holdings.optimizer), where, script_wins)
    for other in _differences(parts.about.get("structure", {}), model.structure):
        raise UsageError(
            f"{where} is of a different model: {other.name} is {other.checkpoint} there, and "
            f"{other.script} here. Run the same model; or `ntp export` those weights, and start "
            "from them in another run.dir."
        )
    holdings.rearrange(wanted)
    found = holdings.optimizer.resume(description, wanted.optimizer, script_wins, step)
    for state in holdings.states():
        place = _place(state.entry.placement, state.cut(wanted))
        if any(state.cut(wanted)):
            parts.read(_key(state), holdings.tensor(state).data, *place)
    holdings.filled()
    return found + _differences(parts.about.get("options", {}), model.options)


def identify(optimizer: ShardedOptimizer) -> dict[str, Any]:
    """What a job that resumes must have in common with this one."""
    tensors = {
        entry.name: [str(entry.tensor.dtype)[6:], list(entry.placement.shape)]
        for entry in optimizer.model.entries
    }
    return {"tensors": tensors, **optimizer.kinds()}


def _key(state: StateTensor) -> str:
    return f"{state.entry.name}::{state.key}" if state.key else state.entry.name


def _place(placement: Placement, cut: Cut) -> tuple[int | None, Runs]:
    if not placement.segments:
        return None, ()
    return placement.dim, [(start, n) for _, start, n in placement.runs(cut, placement.whole)]


def _differences(saved: dict[str, str], ours: dict[str, str]) -> list[Difference]:
    """What only one side states is left out: another release of a library may have more."""
    implied = STARTING_NAME if STARTING_WEIGHTS in saved.keys() & ours.keys() else None
    return [
        Difference(name, old, ours[name], "checkpoint" if STARTING_WEIGHTS in name else "script")
        for name, old in saved.items()
        if ours.get(name, old) != old and name != implied
    ]


def _check_same(saved: dict[str, Any], ours: dict[str, Any], where: str, script_wins: bool) -> None:
    def flat(job: dict[str, Any]) -> dict[str, Any]:
        kinds = ("optimizer", "state") if script_wins else ("optimizer", "scheduler", "state")
        tensors = {private.plain_name(name): kind for name, kind in job["tensors"].items()}
        return tensors | {f"the {kind}": job[kind] for kind in kinds}

    theirs, mine = flat(saved), flat(ours)
    for name in {**mine, **theirs}:
        if theirs.get(name) != mine.get(name):
            raise UsageError(
                f"{where} is of a different job: {name} is {theirs.get(name) or 'absent'} there, "
                f"and {mine.get(name) or 'absent'} here. Run the same job, or use another run.dir."
                + " Or set resume.settings=script."
                * (name == "the scheduler")
            )
