"""An optimizer's and a scheduler's settings as a script gave them, to compare on a resume.

`configured` and `scripts_groups` take what `ShardedOptimizer.describe` encodes. Its live rates
would not do, since a schedule or the loop changes those.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ntp import private

_RUNNING = ("last_epoch", "base_lrs", "lr_lambdas", "T_cur", "verbose")
_LONGEST = 60
_SAMPLED_STEPS = (*range(1000), *(round(1000 * 1.01**power) for power in range(900)))
SCHEDULE = "the schedule's function"


def configured(description: Mapping[str, Any]) -> dict[str, str]:
    groups = description["optimizer"]
    found = {"the number of parameter groups": str(len(groups))}
    for index, group in enumerate(groups):
        options = {key: x for key, x in group.items() if key not in ("params", "param_names")}
        options["lr"] = options.pop("initial_lr", options.get("lr"))
        trained = sorted(
            n for n in group["params"] if description["parameters"][n]["requires_grad"]
        )
        found[_name("parameters", index)] = f"{len(trained)} tensors ({_digest(repr(trained))})"
        found |= {_name(key, index): shown(value) for key, value in options.items()}
    return found | dict(_flat(description["scheduler"] or {}, "the scheduler's "))


def sampled_schedule(scheduler: Any) -> dict[str, str]:
    """A `LambdaLR`'s functions are not state, so they are known by their values."""
    factors = []
    for part in (scheduler, *private.inner_schedulers(scheduler)):
        for function in {id(one): one for one in getattr(part, "lr_lambdas", ())}.values():
            for step in _SAMPLED_STEPS:
                try:
                    factors.append(float(f"{function(step):.4g}"))
                except Exception:  # it is not meant for so many steps
                    break
    return {SCHEDULE: shown(factors)} if factors else {}


def scripts_groups(
    saved: Mapping[str, Any], script: Mapping[str, Any], differing: set[str]
) -> list[dict[str, Any]]:
    """The script's groups. What it has not changed keeps its running value, such as a count."""
    groups = []
    for index, group in enumerate(script["optimizer"]):
        running = dict(saved["optimizer"][index]) if index < len(saved["optimizer"]) else {}
        replaced = {key for key in group if _name(key, index) in differing} | {
            "params",
            "param_names",
        }
        if saved["scheduler"] or script["scheduler"]:
            replaced |= {"lr", "initial_lr"}
        groups.append(group | {key: x for key, x in running.items() if key not in replaced})
    same_groups = "the number of parameter groups" not in differing
    return groups + (saved["optimizer"][len(groups) :] if same_groups else [])


def shown(value: Any) -> str:
    text = repr(value.tolist() if isinstance(value, Tensor) else value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... ({_digest(text)})"


def _name(key: str, index: int) -> str:
    return f"{key} of group {index}"


def _flat(state: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in state.items():
        if key == "_schedulers":
            for index, inner in enumerate(value):
                yield from _flat(inner, f"{prefix}part {index}: ")
        elif key not in _RUNNING and (key[:1] != "_" or key in ("_milestones", "_schedule_phases")):
            yield prefix + key.lstrip("_"), shown(value)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=3).hexdigest()
