"""Joins the models that never train to the one that does, so that the job sees one geometry.

    spaces    replicated | the trained model's | the first frozen one's | ...
    regions                the trained model's | the first frozen one's | ...

Each was sharded by itself, in any order, and its layers keep their own numbering. `Geometry` deals
each model's spaces apart, so all of them already store their part of the joint share.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from ntp import private
from ntp.errors import UsageError
from ntp.layout.units import REPLICATED, Geometry, Share, Space
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.placement import Segment
from ntp.parallel.plans.registry import Entry

_PASSES = 3  # a backward pass is twice the work of a forward one


def freeze(module: nn.Module) -> None:
    if isinstance(module, nn.Module):  # anything else is refused when it is sharded
        module.requires_grad_(False).eval()


def check_apart(module: nn.Module, others: Sequence[ShardedModel]) -> None:
    known = {id(entry.tensor) for other in others for entry in other.entries}
    named = module.state_dict(keep_vars=True) if isinstance(module, nn.Module) else {}
    for name in (name for name, tensor in named.items() if id(tensor) in known):
        raise UsageError(
            f"{name} belongs to a model that job.parallelize has already sharded. Load the other "
            "model anew, or copy.deepcopy it before the first call. With LoRA, the reference is "
            "the same model under `with torch.no_grad(), model.disable_adapter():`."
        )


class JointModel(ShardedModel):
    """The trained model, with the frozen ones' spaces, regions and entries after its own."""

    def __init__(self, trained: ShardedModel, frozen: Sequence[ShardedModel]) -> None:
        vars(self).update(vars(trained))
        self._trained, self.frozen, self.long_regions = trained, frozen, trained.long_regions
        spaces, work = list(trained.geometry.spaces), list(trained.work)
        for number, part in enumerate(frozen, start=1):
            self._add(number, part, spaces)
            work = [a + b / _PASSES for a, b in zip(work, part.work, strict=True)]
        self.work = tuple(work)
        self.parameters = [e for e in self.entries if isinstance(e.tensor, nn.Parameter)]
        self.geometry = Geometry(spaces, trained.geometry.grid, self.work)
        self.share = trained.share + tuple(x for part in frozen for x in part.share[1:])
        self._changes = self._count_changes()

    @property
    def trained(self) -> ShardedModel:
        return self._trained

    def _add(self, number: int, part: ShardedModel, spaces: list[Space]) -> None:
        prefix, context = f"<frozen {number}>.", part.context
        context.first_region, context.space_offset = len(self.regions), len(spaces) - 1
        moved = context.joint_space
        whole, *own = part.geometry.spaces
        count = spaces[REPLICATED].item_params + whole.item_params
        spaces[REPLICATED] = replace(spaces[REPLICATED], item_params=count)
        for space in own:
            follows = space.follows and moved(space.follows)
            spaces.append(replace(space, name=prefix + space.name, follows=follows, model=number))

        def joint(entry: Entry) -> Entry:
            old = entry.placement
            places = ((moved(x.index), x.width) for x in old.segments)
            segments = tuple(Segment(index, spaces[index], width) for index, width in places)
            placement = replace(old, segments=segments, space=moved(old.space))
            regions = tuple(context.first_region + region for region in entry.regions)
            return Entry(prefix + entry.name, entry.tensor, placement, regions, frozen_model=number)

        entries = {entry: joint(entry) for entry in part.entries}
        places = [(entries[entry], owner, name) for entry, owner, name in part.buffer_places]
        self.entries = [*self.entries, *entries.values()]
        self.buffer_places = [*self.buffer_places, *places]
        self.long_regions |= {context.first_region + region for region in part.long_regions}
        self.regions = [*self.regions, *((prefix + name, x) for name, x in part.regions)]
        self.structure = self.structure | {prefix + k: x for k, x in part.structure.items()}
        self.options = self.options | {prefix + k: x for k, x in part.options.items()}

    def resized(self, share: Share) -> None:
        self.share = share
        for part in (self.trained, *self.frozen):
            own = map(part.context.joint_space, range(len(part.geometry.spaces)))
            part.resized(tuple(share[space] for space in own))
        self.stage, self.own_regions = self.trained.stage, self.trained.own_regions
        self._changes = self._count_changes()

    def check_tensors(self) -> None:
        for part in (self.trained, *self.frozen):
            part.check_tensors()

    def check_frozen(self) -> None:
        for entry, changes in self._changes.items():
            if entry.tensor.requires_grad:
                raise UsageError(
                    f"{entry.name} requires a gradient, but its model was given to job.parallelize "
                    "with frozen=True. Put all the parts that train in the other model."
                )
            if private.count_changes(entry.tensor) != changes:
                raise UsageError(
                    f"{entry.name} was changed, but its model was given to job.parallelize with "
                    "frozen=True. After a fault, two models' shards need not have the same units. "
                    "Set its weights before job.steps."
                )

    def _count_changes(self) -> dict[Entry, int]:
        return {e: private.count_changes(e.tensor) for e in self.parameters if e.frozen_model}
