"""The user's optimizer, scheduler and other objects: stepped, and described to a joiner."""

import contextlib
import math
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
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
from ntp.parallel.layers.region import refuse_fp16
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.registry import Entry
from ntp.state import codec
from ntp.state.live.configured import SCHEDULE, configured, sampled_schedule, scripts_groups
from ntp.state.live.elementwise import examine, has_modes

MASTER = "<master>"  # beside the optimizer's own keys: the fp32 copy of a bf16 parameter


class ShardedOptimizer:
    """Steps the user's optimizer on this worker's shards, with fp32 masters for bf16 weights."""

    def __init__(
        self,
        model: ShardedModel,
        optimizer: Any,
        scheduler: Any,
        objects: Mapping[str, Any],
        own: Mapping[str, Any] | None = None,
    ) -> None:
        """`own` are ntp's own objects, which travel with the user's."""
        _check(model, optimizer, scheduler, objects)
        self.model = model
        self.optimizer: Optimizer = optimizer
        self._scheduler = scheduler
        self.names = sorted(objects)  # of the user's objects
        compared = {**objects, **_extra_states(model)}
        self._objects = {**compared, **(own or {})}
        # A module's extra state is saved from one stage, and another might have changed it.
        self.alike = sorted(compared) if model.spans.stages > 1 else self.names
        self._masters: dict[Tensor, Tensor] = {}
        self._stepping = False
        self._stepped: list[Tensor] = []  # parameters whose masters the latest step changed
        self._changes: dict[Tensor, int] = {}  # each of those weights', when it was published
        self._left: dict[Tensor, Tensor] = {}  # those that it left to others, and their weights
        self._epoch = self._scheduler_epoch()
        if model.device.type == "cpu":
            # On a CPU the fused kernels round by a tensor's length, and copies would drift apart.
            for options in (optimizer.defaults, *optimizer.param_groups):
                if options.get("fused"):
                    options["fused"] = False
        traits = examine(optimizer, {e.tensor: e.placement.shape for e in model.parameters})
        self.states_per_element, self._attributes = traits.states_per_element, traits.attributes
        self._configured: dict[str, str] = {}  # as in the script whose settings are in force
        self._script = self.describe()
        scripted = self._configuration(self._decode(self._script)) | sampled_schedule(scheduler)
        self._configured = self._scripted = scripted
        self.settings_digest = zlib.crc32(repr(scripted).encode())  # alike in all workers
        self._unedited: dict[Tensor, tuple[Tensor, int]] | None = None  # in the first update
        optimizer.register_step_pre_hook(self._refuse_stray_step)
        optimizer.register_step_pre_hook(self._warn_of_edits)

    def states(self, entry: Entry) -> Iterator[tuple[str, Tensor]]:
        """The tensors that have an element for each of the parameter's."""
        if entry.tensor in self._masters:
            yield MASTER, self._masters[entry.tensor]
        state = self.optimizer.state.get(entry.tensor, {})
        yield from ((key, state[key]) for key in sorted(state) if _elementwise(state[key]))

    def state(self, entry: Entry, key: str) -> Tensor:
        parameter = entry.tensor
        return self._masters[parameter] if key == MASTER else self.optimizer.state[parameter][key]

    def set_state(self, entry: Entry, key: str, tensor: Tensor) -> None:
        if key == MASTER:
            self._masters[entry.tensor] = tensor
        else:
            self.optimizer.state[entry.tensor][key] = tensor

    def apply(self, gradients: Iterable[Gradient]) -> None:
        """Step the optimizer and the scheduler. A bf16 parameter's master steps in its place."""
        if self._scheduler_epoch() != self._epoch:
            self._refuse_stray_step()
        narrow: dict[Tensor, Tensor] = {}
        self._left = {}
        for gradient in gradients:
            parameter = gradient.entry.tensor
            dtype = gradient_dtype(parameter)
            if gradient.total.shape != parameter.shape:  # other groups keep its state
                self._left[parameter] = parameter.data
                parameter.data = torch.empty_like(gradient.total, dtype=parameter.dtype)
            if dtype != parameter.dtype:
                if parameter not in self._masters:
                    self._masters[parameter] = parameter.detach().to(dtype)
                elif self._changes.get(parameter) != private.count_changes(parameter):
                    master, weights = self._masters[parameter], parameter.detach()  # set by hand?
                    master.copy_(master.where(master.to(weights.dtype) == weights, weights))
                narrow[parameter] = parameter.data
                parameter.data = self._masters[parameter]
            parameter.grad = gradient.total
        if self._unedited is None:
            grads = (
                (e.tensor, e.tensor.grad) for e in self.model.parameters if e.placement.segments
            )
            self._unedited = {p: (g, private.count_changes(g)) for p, g in grads if g is not None}
        self._stepping = True
        self.optimizer.step()
        self._stepping = False
        self.clear_gradients()
        self._stepped = [parameter for parameter in narrow if parameter not in self._left]
        for parameter, weights in (narrow | self._left).items():
            parameter.data = weights
        if self._scheduler is not None:
            self._scheduler.step()
        self._epoch = self._scheduler_epoch()

    def publish(self) -> None:
        """Bring the weights up to the masters that `apply` changed.

        Those that other groups updated are stale until a refresh. Each gets a NaN, so that a script
        which computes with them meanwhile cannot get a plausible result.
        """
        left, self._left = self._left, {}
        if firsts := [weights.view(-1)[:1] for weights in left.values()]:
            private.foreach_mul_(firsts, math.nan)
        if self._stepped:
            masters = [self._masters[parameter] for parameter in self._stepped]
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
        optimizer = type(self.optimizer).__name__
        return {"optimizer": optimizer, "scheduler": scheduler, "state": self.names}

    def rates(self) -> list[dict[str, float]]:
        """The numbers among each group's options."""
        return [
            {key: float(x) for key, x in group.items() if type(x) is float or _is_number(key, x)}
            for group in self.optimizer.param_groups
        ]

    def describe(self) -> bytes:
        """All but the element-wise tensors, which a transfer carries. Alike in every worker."""
        names = {entry.tensor: entry.name for entry in self.model.parameters}
        parameters = {
            entry.name: {
                "requires_grad": entry.tensor.requires_grad,
                "tensors": {key: str(value.dtype)[6:] for key, value in self.states(entry)},
                "scalars": {
                    key: value
                    for key, value in self.optimizer.state.get(entry.tensor, {}).items()
                    if not _elementwise(value)
                },
            }
            for entry in self.model.parameters
        }
        description = {
            "parameters": parameters,
            "optimizer": [
                {**group, "params": [names[parameter] for parameter in group["params"]]}
                for group in self.optimizer.param_groups
            ],
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
            "objects": self.save_objects(),
            "attributes": {k: x for k, x in vars(self.optimizer).items() if k in self._attributes},
            "configured": self._configured,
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
        had = {id(entry): dict(self.states(entry)) for entry in self.model.parameters}
        self.optimizer.state.clear()
        self._masters, self._stepped, self._changes = {}, [], {}
        for entry in self.model.parameters:
            known = values["parameters"][entry.name]
            entry.tensor.requires_grad_(known["requires_grad"])
            if known["scalars"]:
                self.optimizer.state[entry.tensor].update(known["scalars"])
            own, shape = had.pop(id(entry)), entry.placement.shape_of(entry.placement.cut(share))
            for key, name in known["tensors"].items():
                tensor = entry.tensor.new_empty(shape, dtype=vars(torch)[name])
                self.set_state(entry, key, tensor.copy_(own[key]) if key in own else tensor)
        self._adopt_settings(values)

    def adopt_settings(self, description: bytes) -> None:
        """Only the optimizer's groups, the scheduler and the user's objects."""
        self._adopt_settings(self._decode(description))

    def _adopt_settings(self, values: dict[str, Any]) -> None:
        tensors = {entry.name: entry.tensor for entry in self.model.parameters}
        groups = self.optimizer.param_groups
        del groups[len(values["optimizer"]) :]
        groups += [{} for _ in values["optimizer"][len(groups) :]]
        for group, known in zip(groups, values["optimizer"], strict=True):
            group.update(known, params=[tensors[name] for name in known["params"]])
        if self._scheduler is not None:
            with warnings.catch_warnings(action="ignore"):
                self._scheduler.load_state_dict(values["scheduler"])
        self._epoch = self._scheduler_epoch()
        self._configured = values["configured"]
        vars(self.optimizer).update(values.get("attributes", {}))
        self.load_objects(values["objects"])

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


def _elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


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


def _check_optimizer(model: ShardedModel, optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"job.steps takes a torch optimizer, not a {name}.")
    if inner := [key for key, value in vars(optimizer).items() if isinstance(value, Optimizer)]:
        raise UsageError(
            f"{name} wraps another optimizer, whose state ntp would miss. Pass the inner one, "
            f"optimizer.{inner[0]}, and leave out accelerator.prepare if that made it."
        )
    known = {entry.tensor: entry for entry in model.parameters}
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if parameter not in known:
            raise UsageError(
                "The optimizer has a parameter that job.parallelize did not see. Put it in the "
                "model, and add any adapter, before that call."
            )
        states = filter(_elementwise, optimizer.state.get(parameter, {}).values())
        if any(state.shape != parameter.shape for state in states):
            raise UsageError(
                f"{name} has state for {known[parameter].name} that is not shaped as this worker's "
                "shard. Create it after job.parallelize, and resume by run.dir."
            )
        if has_modes(optimizer) and parameter.requires_grad and parameter.element_size() < 4:
            raise UsageError(
                f"{name}'s eval() and train() change the weights, and would miss the fp32 copies "
                "that ntp steps for bf16 ones. Keep the weights in fp32, under torch.autocast."
            )


def _check(model: ShardedModel, optimizer: Any, scheduler: Any, objects: Any) -> None:
    _check_optimizer(model, optimizer)
    if type(scheduler).__name__ == "AcceleratedScheduler":
        raise UsageError("Pass the scheduler itself, and leave out accelerator.prepare.")
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise UsageError(
            "ReduceLROnPlateau needs a metric. Pass it as state={'plateau': scheduler}, and step "
            "it yourself after a committed step."
        )
    if not isinstance(objects, Mapping):
        raise UsageError("job.steps takes `state` as a dict from names to objects.")
    carried = {f"state[{name!r}]": thing for name, thing in objects.items()}
    for name, thing in {
        **carried,
        **({} if scheduler is None else {"scheduler": scheduler}),
    }.items():
        if isinstance(thing, torch.amp.GradScaler):
            refuse_fp16(torch.float16)
        if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            raise UsageError(f"{name} needs state_dict and load_state_dict, to survive a fault.")
