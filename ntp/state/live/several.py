"""A script's optimizers as one, and its schedulers as one. A single one is the simplest case."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]
_PLACE = "optimizer"  # in the description of a group, where there are several


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


class Optimizers:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.all = list(optimizers)
        self._owners: dict[Tensor, Optimizer] = {}
        self._count = -1  # of groups, when the owners were found

    @property
    def name(self) -> str:
        return ", ".join(type(optimizer).__name__ for optimizer in self.all)

    @property
    def groups(self) -> list[Group]:
        return [group for optimizer in self.all for group in optimizer.param_groups]

    def of(self, parameter: Tensor) -> Optimizer:
        """The first, for a parameter that is in none."""
        count = sum(len(optimizer.param_groups) for optimizer in self.all)
        if self.all[1:] and count != self._count:
            pairs = ((x, group) for x in self.all for group in x.param_groups)
            self._owners = {p: x for x, group in pairs for p in group["params"]}
            self._count = count
        return self._owners.get(parameter, self.all[0])

    def state(self, parameter: Tensor) -> dict[str, Any]:
        """Reading it adds no entry."""
        found: dict[str, Any] = self.of(parameter).state.get(parameter, {})
        return found

    def describe_groups(self, names: Mapping[Tensor, str]) -> list[Group]:
        return [
            {**group, "params": [names[parameter] for parameter in group["params"]]}
            | ({_PLACE: place} if self.all[1:] else {})
            for place, optimizer in enumerate(self.all)
            for group in optimizer.param_groups
        ]

    def adopt_groups(self, described: Sequence[Group], tensors: Mapping[str, Tensor]) -> None:
        for place, optimizer in enumerate(self.all):
            groups = optimizer.param_groups
            own = [x for x in described if not self.all[1:] or x[_PLACE] == place]
            del groups[len(own) :]
            groups += [{} for _ in own[len(groups) :]]
            for group, known in zip(groups, own, strict=True):
                group.update(known, params=[tensors[name] for name in known["params"]])
                if self.all[1:]:
                    del group[_PLACE]
        self._count = -1

    def describe_attributes(self, names: Sequence[Collection[str]]) -> dict[str, Any]:
        """`names` has each optimizer's."""
        return {
            f"{place}/{key}" if place else key: value
            for place, optimizer in enumerate(self.all)
            for key, value in vars(optimizer).items()
            if key in names[place]
        }

    def adopt_attributes(self, described: Mapping[str, Any]) -> list[set[str]]:
        """Returns each optimizer's names."""
        names: list[set[str]] = [set() for _ in self.all]
        for name, value in described.items():
            place, _, key = name.rpartition("/")
            vars(self.all[int(place or 0)])[key] = value
            names[int(place or 0)].add(key)
        return names


class Schedulers:
    """Named and described as torch's `ChainedScheduler` is, which takes only one optimizer."""

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self._schedulers = list(schedulers)

    @property
    def last_epoch(self) -> int:
        return sum(getattr(x, "last_epoch", 0) for x in self._schedulers)

    def step(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        return {"_schedulers": states, "last_epoch": states[0].get("last_epoch")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for scheduler, own in zip(self._schedulers, state["_schedulers"], strict=True):
            scheduler.load_state_dict(own)
