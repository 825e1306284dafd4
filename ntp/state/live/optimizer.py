"""The user's optimizer, scheduler and other objects: stepped, and described to a joiner."""

import contextlib
import copy
import math
import warnings
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ntp import private
from ntp.control.protocol.messages import Difference
from ntp.errors import UsageError
from ntp.layout.units import Share
from ntp.parallel.gradients.gradient import Gradient
from ntp.parallel.gradients.rounds import gradient_dtype
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.registry import Entry
from ntp.state import codec
from ntp.state.live.alone import step_alone, without
from ntp.state.live.arguments import check_arguments, check_known
from ntp.state.live.configured import SCHEDULE, configured, sampled_schedule, scripts_groups
from ntp.state.live.elementwise import Traits, examine, outline
from ntp.state.live.several import Optimizers, Schedulers, listed
from ntp.state.live.states import States, Update, has_elements


class ShardedOptimizer:
    """Steps the user's optimizer on this worker's shards, with fp32 masters for bf16 weights."""

    def __init__(
        self,
        model: ShardedModel,
        optimizer: Any,
        scheduler: Any,
        objects: Mapping[str, Any],
        own: Mapping[str, Any] | None = None,
        decay: float | None = None,
    ) -> None:
        """`own` are ntp's own objects, which travel with the user's. `decay` is the average's."""
        check_arguments(model, listed(optimizer), scheduler, objects)
        self.model = model
        self._optimizers, self.decay = Optimizers(listed(optimizer)), decay
        self.states = States(model, self._optimizers)
        self.updates: dict[Entry, Update] = {}  # of whole tensors, from `prepare` until `apply`
        if isinstance(scheduler, list | tuple):
            scheduler = Schedulers(scheduler) if scheduler else None
        self._scheduler = scheduler
        self.names = sorted(objects)  # of the user's objects
        compared = {**objects, **_extra_states(model)}
        self._objects = {**compared, **(own or {})}
        # A module's extra state is saved from one stage, and another might have changed it.
        self.alike = sorted(compared) if model.spans.stages > 1 else self.names
        self._stepping = False
        self._stepped: list[Tensor] = []  # parameters whose masters the latest step changed
        self._changes: dict[Tensor, int] = {}  # each of those weights', when it was published
        self.always_compares = False  # weights with their masters
        self._left: dict[Tensor, Tensor] = {}  # those that it left to others, and their weights
        self._epoch = self._scheduler_epoch()
        if model.device.type == "cpu":
            # On a CPU the fused kernels round by a tensor's length, and copies would drift apart.
            for options in (*(x.defaults for x in self._optimizers.all), *self._optimizers.groups):
                if options.get("fused"):
                    options["fused"] = False
        self._first_states = {
            parameter: {
                k: x.flatten()[:1].clone() if has_elements(x) else copy.deepcopy(x)
                for k, x in state.items()
            }
            for one in self._optimizers.all
            for parameter, state in one.state.items()
        }
        self._traits = [Traits() for _ in self._optimizers.all]
        self._outlines = [""] * len(self._traits)  # of the settings that each was tried with
        self.examine()
        self._configured: dict[str, str] = {}  # as in the script whose settings are in force
        self._script = self.describe()
        scripted = self._configuration(self._decode(self._script)) | sampled_schedule(scheduler)
        self._configured = self._scripted = scripted
        self.settings_digest = zlib.crc32(repr(scripted).encode())  # alike in all workers
        self._unedited: dict[Tensor, tuple[Tensor, int]] | None = None  # in the first update
        for one in self._optimizers.all:
            one.register_step_pre_hook(self._refuse_stray_step)
        self._optimizers.all[0].register_step_pre_hook(self._warn_of_edits)

    @property
    def state_elements(self) -> int:
        """How many it will keep for each of a parameter's, beside a master."""
        return max(x.states_per_element for x in self._traits) + (self.decay is not None)

    def needs_whole(self, parameter: Tensor) -> bool:
        return parameter in self._traits_of(parameter).whole

    @property
    def has_whole(self) -> bool:
        return any(traits.whole for traits in self._traits)

    def examine(self) -> None:
        """Try each optimizer whose settings are of a new kind. What earlier trials found stands."""
        for place, (one, traits) in enumerate(zip(self._optimizers.all, self._traits, strict=True)):
            if (now := outline(one)) != self._outlines[place]:
                shapes = {entry.tensor: entry.placement.shape for entry in self.model.parameters}
                check_known(self.model, one)
                found = examine(one, shapes, self._first_states)
                traits.states_per_element = max(traits.states_per_element, found.states_per_element)
                traits.attributes |= found.attributes
                traits.whole |= found.whole
                traits.filled |= found.filled
                self._outlines[place] = now

    def with_filled(self, used: Iterable[bool]) -> list[bool]:
        """Which parameters a step changes, given those that have a gradient."""
        filled = set[Tensor]().union(*(traits.filled for traits in self._traits))
        for entry in self.model.parameters if filled else ():
            parameter = entry.tensor
            apart = self.needs_whole(parameter) or parameter in self.states.masters
            if parameter in filled and apart and not parameter.requires_grad:
                raise UsageError(
                    f"{entry.name} is frozen, and its optimizer steps it all the same, on a "
                    "gradient of zeros. Leave it out of the optimizer, or have that skip it."
                )
        pairs = zip(used, self.model.parameters, strict=True)
        return [bit or (e.tensor in filled and e.tensor.requires_grad) for bit, e in pairs]

    def wide_weights(self, parameter: Tensor) -> Tensor:
        """What the optimizer steps. It is a new tensor if the master is missing or out of date."""
        weights, master = parameter.detach(), self.states.masters.get(parameter)
        if master is None:
            return weights.to(gradient_dtype(parameter))
        if self._seems_unchanged(parameter):
            return master
        return master.where(master.to(weights.dtype) == weights, weights)  # set by hand?

    def unseen_changes(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Counts of the elements that `wide_weights` would miss, as they were set by `.data`."""
        pairs = ((x, self.states.masters.get(x)) for x in parameters if self._seems_unchanged(x))
        return [
            (master.to(x.dtype) != x.detach()).sum()
            for x, master in pairs
            if master is not None and master.shape == x.shape
        ]

    def _seems_unchanged(self, parameter: Tensor) -> bool:
        known = None if self.always_compares else self._changes.get(parameter)
        return known == private.count_changes(parameter)

    def step_whole(
        self, entry: Entry, weights: Tensor, gradient: Tensor, sharded: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Any]]:
        """Steps those copies of a whole parameter and its state."""
        parameter, optimizer = entry.tensor, self._optimizers.of(entry.tensor)
        self._refuse_early_hooks(optimizer)
        rest = {k: x for k, x in self._optimizers.state(parameter).items() if k not in sharded}
        attributes, state = self._traits_of(parameter).attributes, copy.deepcopy(rest) | sharded
        return step_alone(optimizer, attributes, parameter, weights, gradient, state)

    def apply(self, gradients: Iterable[Gradient]) -> None:
        """Step the optimizer and the scheduler. A bf16 parameter's master steps in its place."""
        if self._scheduler_epoch() != self._epoch:
            self._refuse_stray_step()
        narrow: dict[Tensor, Tensor] = {}
        self._left, (updates, self.updates) = {}, (self.updates, {})
        for gradient in gradients:
            entry, parameter = gradient.entry, gradient.entry.tensor
            if left := gradient.total.shape != parameter.shape:  # other groups keep its state
                self._left[parameter] = parameter.data
                parameter.data = torch.empty_like(gradient.total, dtype=parameter.dtype)
            if gradient_dtype(parameter) != parameter.dtype:
                self.states.masters[parameter] = self.wide_weights(parameter)
                narrow[parameter] = parameter.data
                parameter.data = self.states.masters[parameter]
            if self.decay is not None and parameter not in self.states.averages:
                self.states.averages[parameter] = parameter.detach().clone()
            if self.needs_whole(parameter):
                share = self.model.geometry.nothing if left else self.model.share
                self.states.adopt(entry, updates[entry].form, share, updates[entry].tensors)
                parameter.data.copy_(gradient.total)  # which has the new weights by now
            else:
                parameter.grad = gradient.total
        if self._unedited is None:
            grads = (
                (e.tensor, e.tensor.grad) for e in self.model.parameters if e.placement.segments
            )
            self._unedited = {p: (g, private.count_changes(g)) for p, g in grads if g is not None}
        self._stepping = True
        whole = {e.tensor for e in self.model.parameters if self.needs_whole(e.tensor)}
        for optimizer in self._optimizers.all:
            with without(optimizer, whole):
                optimizer.step()
        self._stepping = False
        self.clear_gradients()
        self._stepped = [parameter for parameter in narrow if parameter not in self._left]
        for parameter, weights in (narrow | self._left).items():
            parameter.data = weights
        self._update_averages()
        if self._scheduler is not None:
            self._scheduler.step()
        self._epoch = self._scheduler_epoch()

    def _update_averages(self) -> None:
        """Also those of parameters that this step did not use."""
        averages, masters = self.states.averages, self.states.masters
        if self.decay is None:
            return averages.clear()  # a checkpoint's, which would go out of date
        for parameter, average in averages.items():
            if average.numel():
                average.lerp_(masters.get(parameter, parameter.data), 1 - self.decay)

    def publish(self) -> None:
        """Bring the weights up to the masters that `apply` changed.

        Those that other groups updated are stale until a refresh. Each gets a NaN, so that a script
        which computes with them meanwhile cannot get a plausible result.
        """
        left, self._left = self._left, {}
        if firsts := [weights.view(-1)[:1] for weights in left.values()]:
            private.foreach_mul_(firsts, math.nan)
        if self._stepped:
            masters = [self.states.masters[parameter] for parameter in self._stepped]
            private.foreach_copy_([parameter.data for parameter in self._stepped], masters)
            self._changes |= {weights: private.count_changes(weights) for weights in self._stepped}

    def clear_gradients(self) -> None:
        for entry in self.model.parameters:
            entry.tensor.grad = None

    def save_objects(self) -> bytes:
        states = {name: thing.state_dict() for name, thing in self._objects.items()}
        return codec.encode(states, "state", exact=True) if states else b""

    def digest_objects(self) -> int:
        states = [self._objects[name].state_dict() for name in self.alike]
        return codec.digest(states, "state") if states else 0

    def load_objects(self, saved: bytes) -> None:
        for name, state in codec.decode(saved, self.model.device).items() if saved else ():
            self._objects[name].load_state_dict(state)

    def kinds(self) -> dict[str, Any]:
        scheduler = None if self._scheduler is None else type(self._scheduler).__name__
        return {"optimizer": self._optimizers.name, "scheduler": scheduler, "state": self.names}

    def rates(self) -> list[dict[str, float]]:
        """The numbers among each group's options."""
        return [
            {key: float(x) for key, x in group.items() if type(x) is float or _is_number(key, x)}
            for group in self._optimizers.groups
        ]

    def describe(self) -> bytes:
        """All but the element-wise tensors, which a transfer carries. Alike in every worker."""
        names = {entry.tensor: entry.name for entry in self.model.parameters}
        parameters = {
            entry.name: {"requires_grad": entry.tensor.requires_grad, **self.states.form(entry)}
            for entry in self.model.parameters
        }
        attributes = [traits.attributes for traits in self._traits]
        description = {
            "parameters": parameters,
            "optimizer": self._optimizers.describe_groups(names),
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
            "objects": self.save_objects(),
            "attributes": self._optimizers.describe_attributes(attributes),
            "configured": self._configured,
            "tried": [
                [tried, *(sorted(names[p] for p in x) for x in (traits.whole, traits.filled))]
                for tried, traits in zip(self._outlines, self._traits, strict=True)
            ],
        }
        return codec.encode(description, "job.steps")

    def adopt(self, description: bytes, share: Share) -> None:
        """Take on another worker's description. New tensors are sized for `share`, and unfilled."""
        self._adopt(self._decode(description), share)

    def resume(
        self, description: bytes, share: Share, script_wins: bool, step: int
    ) -> list[Difference]:
        """`adopt`, from an archive of that step. Returns how its settings differ from ours."""
        saved, side = self._decode(description), "script" if script_wins else "checkpoint"
        theirs = saved["configured"] = saved.get("configured") or self._configuration(saved)
        ours = self._scripted
        found = [Difference(k, x, ours[k], side) for k, x in theirs.items() if ours.get(k, x) != x]
        if not (script_wins or any((saved["scheduler"] or {}).get("lr_lambdas", ()))):
            found = [replace(x, used="script") if x.name == SCHEDULE else x for x in found]
            theirs |= {name: value for name, value in ours.items() if name == SCHEDULE}
        if not (script_wins and (found or theirs.keys() != ours.keys())):
            self._adopt(saved, share)
            return found
        script, differing = self._decode(self._script), {difference.name for difference in found}
        then, now = ((one["scheduler"] or {}).get("last_epoch") for one in (saved, script))
        saved["optimizer"] = scripts_groups(saved, script, differing)
        if any(name.startswith(("parameters of", "the number of")) for name in differing):
            for name, known in saved["parameters"].items():
                known["requires_grad"] = script["parameters"][name]["requires_grad"]
        self._adopt(saved | {"scheduler": script["scheduler"], "configured": ours}, share)
        if self._scheduler is not None:  # many find each rate from the one before
            with warnings.catch_warnings(action="ignore"):
                for _ in range(step if then is None or now is None else then - now):
                    self._scheduler.step()
            self._epoch = self._scheduler_epoch()
        return found

    def _configuration(self, description: dict[str, Any]) -> dict[str, str]:
        kind = {"the scheduler": str(self.kinds()["scheduler"])}
        return configured(description) | (kind if "attributes" in description else {})

    def _decode(self, description: bytes) -> dict[str, Any]:
        """Format 1 may have the names that wrappers gave."""
        values: dict[str, Any] = codec.decode(description, self.model.device)
        values["parameters"] = {private.plain_name(n): x for n, x in values["parameters"].items()}
        for group in values["optimizer"]:
            group["params"] = list(map(private.plain_name, group["params"]))
        return values

    def _adopt(self, values: dict[str, Any], share: Share) -> None:
        had, self._stepped, self._changes = self.states.take_all(), [], {}
        self._adopt_settings(values)
        tensors = {entry.name: entry.tensor for entry in self.model.parameters}
        for place, (tried, whole, filled) in enumerate(values.get("tried", ())):
            self._outlines[place] = tried
            self._traits[place].whole |= {tensors[name] for name in whole}
            self._traits[place].filled |= {tensors[name] for name in filled}
        for entry in self.model.parameters:
            known = values["parameters"][entry.name]
            entry.tensor.requires_grad_(known["requires_grad"])
            # An optimizer may have started two of its states as one tensor.
            copies = {key: x.contiguous().clone() for key, x in had.pop(entry).items()}
            self.states.adopt(entry, known, share, copies)

    def adopt_settings(self, description: bytes) -> None:
        """Only the optimizer's groups, the scheduler and the user's objects."""
        self._adopt_settings(self._decode(description))

    def _adopt_settings(self, values: dict[str, Any]) -> None:
        tensors = {entry.name: entry.tensor for entry in self.model.parameters}
        self._optimizers.adopt_groups(values["optimizer"], tensors)
        if self._scheduler is not None:
            with warnings.catch_warnings(action="ignore"):
                self._scheduler.load_state_dict(values["scheduler"])
        self._epoch = self._scheduler_epoch()
        self._configured = values["configured"]
        for traits, names in zip(
            self._traits,
            self._optimizers.adopt_attributes(values.get("attributes", {})),
            strict=True,
        ):
            traits.attributes |= names
        self.load_objects(values["objects"])

    def _traits_of(self, parameter: Tensor) -> Traits:
        return self._traits[self._optimizers.all.index(self._optimizers.of(parameter))]

    def _refuse_early_hooks(self, optimizer: Optimizer) -> None:
        tables = [table for key, table in vars(optimizer).items() if key.endswith("step_pre_hooks")]
        if any(getattr(x, "__self__", None) is not self for one in tables for x in one.values()):
            raise UsageError(
                f"{type(optimizer).__name__} has a step pre-hook, which would run too late: it "
                "needs whole tensors, and those are updated before the vote. Remove the hook."
            )

    def _scheduler_epoch(self) -> int | None:
        return getattr(self._scheduler, "last_epoch", None)

    def _warn_of_edits(self, *_: Any) -> None:
        """It runs after the user's hooks, which no trial of the optimizer can include."""
        before, self._unedited = self._unedited or {}, {}
        if any(p.grad is not g or private.count_changes(g) != n for p, (g, n) in before.items()):
            self.model.context.warn(
                "a hook of the optimizer changes the gradients, and sees only shards of them. "
                "That is right only if it treats each element by itself"
            )

    def _refuse_stray_step(self, *_: Any) -> None:
        if not self._stepping:
            raise UsageError(
                "Leaving `with step:` steps the optimizer and the scheduler, so remove the calls "
                "to their step(). Remove any GradScaler too: use bfloat16, which needs none."
            )


def _is_number(key: str, value: Any) -> bool:
    return key == "lr" and (
        isinstance(value, int) or (isinstance(value, Tensor) and not value.dim())
    )


def _extra_states(model: ShardedModel) -> dict[str, Any]:
    """The modules' that can be sent, as objects like the user's."""
    found = {}
    for name, module in model.module.named_modules():
        if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
            with contextlib.suppress(UsageError):
                codec.encode(module.get_extra_state(), name, exact=True)
                found[f"<{private.plain_name(name)}>"] = SimpleNamespace(
                    state_dict=module.get_extra_state, load_state_dict=module.set_extra_state
                )
    return found
