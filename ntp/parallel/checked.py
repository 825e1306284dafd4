"""The plan of a transformers model: those proposals that pass a check on a shrunken copy.

A kind of block that fails stays replicated, which is exact. The verdict is kept in the run's
folder, so one worker checks for all that share it, and a replacement or a resumed job only reads.
"""

import contextlib
import copy
import hashlib
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.layout.units import Geometry, Share
from ntp.parallel.comparing import CPU, Reference, prepared
from ntp.parallel.layers.vocabulary import has_standard_loss
from ntp.parallel.plans.changes import checksum, own_attention, repeat_changes
from ntp.parallel.plans.families import (
    VOCABULARY,
    Anatomy,
    DerivedPlan,
    bare,
    plan_for,
    refuse_old_transformers,
    unwrap,
)
from ntp.parallel.plans.plan import MLP, Attention, Block, Plan, Vocabulary
from ntp.parallel.shrunken import counterparts, shrunken, text_ids
from ntp.waiting import poll_until, try_lock

FILE_NAME = "checked-plans.jsonl"
_WAIT_S = 20  # for another worker's check, before this one makes its own
_WORKERS = 3
# A copy's type, and how many times narrower it may be. Some models take only the later ones.
_COPIES = (torch.float64, 16), (torch.float32, 16), (torch.float64, 8)


@dataclass
class Verdict:
    chosen: dict[str, int]  # for each kind of block that passed, its proposal
    failed: dict[str, str]  # for each other, why
    no_layers: str
    packs: bool


def checked_plan(model: Any, gather_logits: bool = False, folder: Path | None = None) -> Plan:
    """The model's own, if it has one. `folder` is where verdicts are kept."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"job.parallelize takes an nn.Module, not a {type(model).__name__}.")
    refuse_old_transformers(model)
    if (known := plan_for(root := unwrap(model))) is not None:
        return known
    anatomy = Anatomy(root)
    try:
        key = _fingerprint(anatomy, gather_logits)
        verdict = _kept(folder, key, lambda: _Check(anatomy, gather_logits).verdict())
    except _CannotRun as error:
        if not anatomy.is_tested_family:
            raise anatomy.refusal(f"it cannot check one, since {error}") from error
        plan = anatomy.first_proposals()  # such as one with kernels that need a GPU
        plan.notice = f"the changes to the blocks of {anatomy.name} are not checked, since {error}"
        return plan

    plan = DerivedPlan([anatomy.layers_spec] * (not verdict.no_layers))
    for form, index in verdict.chosen.items():
        plan += anatomy.specs(form, anatomy.kinds[form].proposals[index])
    plan.left_whole = {anatomy.kinds[form].label: why for form, why in verdict.failed.items()}
    plan.checked, plan.no_layers, plan.packs = True, verdict.no_layers, verdict.packs
    if anatomy.root.get_output_embeddings() is not None and not has_standard_loss(root):
        plan.notice = (
            f"{anatomy.name} computes its loss by itself, so ntp cannot count its tokens. Unless "
            "all samples have as many, pass their count: step.backward(loss, weight=...)"
        )
    if not verdict.chosen.keys() - {VOCABULARY}:
        blocks = ((label, why) for label, why in plan.left_whole.items() if label != VOCABULARY)
        reasons = (f"{label} cannot be split, as {why}" for label, why in blocks)
        raise anatomy.refusal(next(reasons, "it finds no attention, MLP or experts in its layers"))
    return plan


class _CannotRun(Exception):
    """The shrunken copy fails by itself, before any plan is tried."""


class _Check:
    def __init__(self, real: Anatomy, gather: bool) -> None:
        self._real, errors = real, []
        for dtype, divisor in _COPIES:
            try:
                with torch.device(CPU), torch.enable_grad(), torch.autocast("cpu", enabled=False):
                    self._run_whole(prepared(shrunken(real, divisor), dtype), gather)
                return
            except Exception as error:
                errors.append(error)
        raise _CannotRun(f"a small copy of it raised {_short(errors[0])}") from errors[0]

    def _run_whole(self, model: nn.Module, gather: bool) -> None:
        real, standard = self._real, has_standard_loss(model)
        self._small, self._ids = Anatomy(model), text_ids(model)
        twins = counterparts(real.root, model)
        self._blocks = {  # of each kind, those that the copy has too
            form: [name for name, block in kind.blocks.items() if bare(block) in twins]
            for form, kind in real.kinds.items()
        }
        self._blocks[VOCABULARY] = list(self._small.kinds[VOCABULARY].blocks)
        changed = [x for kind in real.kinds.values() if kind.changes for x in kind.blocks.values()]

        def copied() -> nn.Module:
            made: dict[int, Any] = {}
            duplicate = copy.deepcopy(model, made)
            repeat_changes({x: made[id(twin)] for x, twin in twins.items()}, changed)
            return duplicate

        batch: dict[str, Any] = {"input_ids": self._ids, "use_cache": False}
        batch |= {"labels": self._ids} if standard else {}
        pattern, layers = self._small.layers_spec.module, self._small.layers.named_children()
        self._layers = [pattern.replace("*", name) for name, _ in layers]
        watched = (x for x in real.kinds if isinstance(real.kinds[x].proposals[0], Attention | MLP))
        names = [*self._layers, *(name for form in watched for name in self._blocks[form])]
        self._reference = Reference(copied, batch, names, gather or not standard)
        if not self._reference.is_finite:
            raise FloatingPointError("its result is not finite")

    def verdict(self) -> Verdict:
        """Tries all blocks together, and moves on to the next proposal of the one that is wrong."""
        kinds, problems = self._real.kinds, dict[str, str]()
        chosen = {form: 0 for form in kinds if self._blocks[form]}
        for form in list(chosen):
            if not any(map(self._reference.has_trained, self._blocks[form])):
                problems[form] = "it does not run on text alone, and cannot be checked"
                del chosen[form]
        while chosen and (problem := self._problem(chosen)):
            form, problem = self._blame(chosen, problem)
            problems.setdefault(form, problem)
            chosen[form] += 1
            if chosen[form] == len(kinds[form].proposals):
                del chosen[form]
        unknown = "the model's config does not build it so, and it cannot be checked"
        failed = {form: problems.get(form, unknown) for form in kinds if form not in chosen}
        no_layers = self._reference.wrong_layer(self._layers) or ""
        return Verdict(chosen, failed, no_layers, _packs(self._small.body, self._ids))

    def _blame(self, chosen: Mapping[str, int], problem: str) -> tuple[str, str]:
        """The kind of block that the problem names, or else the first that is wrong by itself."""
        for form in chosen:
            if any(re.search(rf"{re.escape(x)}\b", problem) for x in self._blocks[form]):
                return form, problem
        for form, index in chosen.items():
            if own := self._problem({form: index}):
                return form, own
        raise self._real.refusal(f"its blocks pass the check only one by one: {problem}")

    def _problem(self, chosen: Mapping[str, int]) -> str | None:
        plan: list[Block] = []
        for form, index in chosen.items():
            specs = self._real.specs(form, self._real.kinds[form].proposals[index])
            plan += (
                x for x in specs if isinstance(x, Vocabulary) or x.module in self._blocks[form]
            )
        try:
            found = self._reference.difference(plan, _WORKERS, _uneven)
        except UsageError as error:
            found = str(error)
        return found and re.split(r"\.\s|\n", found)[0].removesuffix(".")


def _uneven(geometry: Geometry) -> Sequence[Share]:
    """One worker gets over half of a space, which splits a group of heads, and one gets none.

    Like spaces are dealt differently, which shows if a block uses the heads of another layer.
    """
    dealt: list[dict[int, ranges.Ranges]] = [{} for _ in range(_WORKERS)]
    turns = Counter[int]()
    for space, _ in sorted(geometry.dealt):
        count = geometry.spaces[space].units
        turn, most = turns[count], max(1, min(count - 1, count // 2 + 1))
        turns[count] += 1
        order = [(unit + turn) % count for unit in range(count)]
        for place, units in enumerate((order[:most], order[most:], [])):
            dealt[(place + turn) % _WORKERS][space] = ranges.merge((x, x + 1) for x in units)
    return list(map(geometry.stages[0].complete, dealt))


def _packs(body: nn.Module, ids: Tensor) -> bool:
    """Whether a document's outputs stay the same when the one before it changes."""
    half = ids.shape[1] // 2
    positions = torch.arange(ids.shape[1], device=CPU) % half
    both = torch.stack([ids[0], torch.cat([ids[1, :half], ids[0, half:]])])
    try:
        with torch.no_grad(), torch.device(CPU):
            hidden = body(input_ids=both, position_ids=positions.expand(2, -1), use_cache=False)[0]
    except Exception:
        return False
    return bool((hidden[0, half:] - hidden[1, half:]).abs().max() <= 1e-6 * hidden.abs().max())


def _short(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _fingerprint(anatomy: Anatomy, gather: bool) -> str:
    """Of all that the verdict depends on: the config, the versions, and the blocks' code."""
    config = anatomy.root.config.to_dict()
    facts: list[Any] = [anatomy.name, gather, sys.modules["transformers"].__version__]
    facts.append({key: value for key, value in config.items() if not key.startswith("_")})
    facts.append((attention := own_attention(anatomy.body.config)) and checksum(attention))
    for form, kind in anatomy.kinds.items():
        facts.append(form)
        facts += [{k: v for k, v in vars(x).items() if k != "resize"} for x in kind.proposals]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def _kept(folder: Path | None, key: str, check: Callable[[], Verdict]) -> Verdict:
    if folder is None:
        return check()
    if known := _recorded(folder / FILE_NAME, key):
        return known
    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError):  # a full disk, or one without locks, costs only time
            file = stack.enter_context((folder / FILE_NAME).open("ab", buffering=0))
            poll_until(lambda: try_lock(file), _WAIT_S)
        if known := _recorded(folder / FILE_NAME, key):
            return known
        verdict = check()
        with contextlib.suppress(OSError):
            if file is not None:
                file.write(f"\n{json.dumps({key: asdict(verdict)})}".encode())
        return verdict


def _recorded(path: Path, key: str) -> Verdict | None:
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError, KeyError):  # another model's, or torn
                return Verdict(**json.loads(line)[key])
    return None
