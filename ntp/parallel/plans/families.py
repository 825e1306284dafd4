"""Finds the parts of a transformers model, and makes a plan of the proposals for them."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ntp import private
from ntp.config.versions import refuse_older
from ntp.errors import UsageError
from ntp.parallel.plans.changes import changes_in, own_attention
from ntp.parallel.plans.derive import proposals
from ntp.parallel.plans.plan import Block, Layers, Plan, Vocabulary

# The test suite checks these with each option that changes their blocks, so they start unchecked.
TESTED = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma3_text",
    "mixtral",
    "glm4_moe",
    "phi3",
    "gpt2",
)
OWN_PLAN = (
    "Describe its blocks with ntp.Attention, ntp.MLP, ntp.Experts and ntp.Vocabulary, try them "
    "with ntp.check_plan, and call job.parallelize(model, plan)."
)
VOCABULARY = "the vocabulary"
_ADDED_BY_PEFT = re.compile(r"lora_|modules_to_save")
_RENAMED_BY_PEFT = re.compile(r"(base_layer|original_module)\.")


class DerivedPlan(list[Block | Layers]):
    """With what the check has found. One of a tested family has had none."""

    checked = False
    left_whole: Mapping[str, str] = {}  # the blocks that failed it, each with the reason
    no_layers = ""  # why it has none
    notice = ""  # for the log
    packs = True  # packed documents do not see each other


@dataclass
class Kind:
    """The blocks that have the same place in their layers, class, parameters and changes."""

    label: str
    blocks: dict[str, nn.Module]
    proposals: list[Block]
    changes: Sequence[str] = ()  # that the script has made to them


class Anatomy:
    """A transformers model's blocks, and its `body`: the part with the embedding and the layers."""

    def __init__(self, root: Any) -> None:
        self.root, self.name = root, type(root).__name__
        if not is_pretrained(root):
            raise UsageError(
                f"ntp has no plan for {self.name}, which is no transformers model. {OWN_PLAN}"
            )
        if getattr(root.config, "add_cross_attention", False):
            raise UsageError("ntp cannot shard cross-attention: set add_cross_attention=False.")
        if getattr(root.config, "is_encoder_decoder", False):
            raise self.refusal("it has both an encoder and a decoder")
        try:
            embedding = root.get_input_embeddings()
        except NotImplementedError:
            raise self.refusal("it has no token embedding") from None
        names = {module: private.plain_name(name) for name, module in root.named_modules()}
        bodies = [x for x in names if is_pretrained(x) and embedding in x.modules()]
        if not bodies:
            raise self.refusal("it has no token embedding")
        self.body: Any = bodies[-1]
        self.layers = self._find_layers()
        self.layers_spec = Layers(f"{names[self.layers]}.*")
        self.kinds = self._find_kinds(names)
        head = names.get(root.get_output_embeddings())
        ends: list[Block] = [
            Vocabulary(names[embedding], head=x) for x in dict.fromkeys((head, None))
        ]
        self.kinds[VOCABULARY] = Kind(VOCABULARY, {names[embedding]: embedding}, ends)

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"ntp has no plan for {self.name}: {reason}. {OWN_PLAN}")

    @property
    def is_tested_family(self) -> bool:
        return self.root.config.model_type in TESTED and from_transformers(type(self.body))

    @property
    def is_tested(self) -> bool:
        """Of such a family, and with no block that the script has changed."""
        kinds = [kind for form, kind in self.kinds.items() if form != VOCABULARY]
        complete = sum(len(kind.blocks) for kind in kinds) >= 2 * len(self.layers)
        usual = complete and own_attention(self.body.config) is None
        return self.is_tested_family and usual and all(map(_is_as_tested, kinds))

    def specs(self, form: str, proposal: Block) -> list[Block]:
        """That proposal for each block of the kind."""
        if isinstance(proposal, Vocabulary):
            return [proposal]
        return [replace(proposal, module=name) for name in self.kinds[form].blocks]

    def first_proposals(self) -> DerivedPlan:
        blocks = (
            x for form, kind in self.kinds.items() for x in self.specs(form, kind.proposals[0])
        )
        return DerivedPlan([self.layers_spec, *blocks])

    def _find_layers(self) -> nn.ModuleList:
        declared = getattr(self.body.config, "base_model_pp_plan", None) or ()
        others = [x for x in self.body.modules() if is_pretrained(x) and x is not self.body]
        foreign = {part for model in others for part in model.modules()}
        named = self.body.named_modules()
        lists = [(n, x) for n, x in named if isinstance(x, nn.ModuleList) and x not in foreign]
        if not lists:
            raise self.refusal("it has no list of layers")

        def rank(found: tuple[str, nn.ModuleList]) -> tuple[bool, int]:
            return found[0] in declared, sum(1 for _ in found[1].parameters())

        return max(lists, key=rank)[1]

    def _find_kinds(self, names: Mapping[nn.Module, str]) -> dict[str, Kind]:
        declared = getattr(self.body.config, "base_model_tp_plan", None) or {}
        inner = names[self.layers].removeprefix(f"{names[self.body]}.")
        kinds: dict[str, Kind] = {}
        for index, layer in self.layers.named_children():
            for block, found in proposals(layer, f"{inner}.{index}", declared):
                place = names[block].removeprefix(f"{names[self.layers]}.{index}.")
                label = f"{names[self.layers]}.*.{place}"
                form = f"{place}: {type(bare(block)).__name__}({', '.join(own_parameters(block))})"
                changes = changes_in(block)
                kind = kinds.setdefault(" ".join([form, *changes]), Kind(label, {}, found, changes))
                kind.blocks[names[block]] = block
        return kinds


def _is_as_tested(kind: Kind) -> bool:
    spec: Any = kind.proposals[0]
    unusual = any(getattr(spec, x, ()) for x in ("per_head", "per_kv_head", "full_norms"))
    if unusual or set(getattr(spec, "shared", ())) - {"q_norm", "k_norm"}:
        return False
    return not kind.changes


def is_pretrained(module: nn.Module) -> bool:
    return any(
        x.__name__ == "PreTrainedModel" and from_transformers(x) for x in type(module).__mro__
    )


def text_config(model: nn.Module) -> Any:
    """Its config, or the language model's if it has one inside it. None if it has none."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def bare(module: Any) -> Any:
    """Without torch's and peft's wrappers."""
    module = private.unwrapped(module)
    return bare(module.base_layer) if hasattr(module, "base_layer") else module


def own_parameters(module: nn.Module) -> list[str]:
    """Their names, as they are without an adapter."""
    names = (private.plain_name(name) for name, _ in module.named_parameters())
    return sorted(_RENAMED_BY_PEFT.sub("", x) for x in names if not _ADDED_BY_PEFT.search(x))


def from_transformers(thing: object) -> bool:
    return getattr(thing, "__module__", "").startswith("transformers.")


def refuse_old_transformers(model: nn.Module) -> None:
    """Only if the model has code from it."""
    kinds = {type(module) for module in model.modules()}
    if any(from_transformers(base) for kind in kinds for base in kind.__mro__):
        refuse_older(sys.modules["transformers"])


def unwrap(model: nn.Module) -> nn.Module:
    """The model that a plan's names refer to: the one inside torch's and peft's wrappers."""
    wrapper: Any = (model := private.unwrapped(model))
    if not (type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model")):
        return model
    if wrapper.active_peft_config.peft_type != "LORA":
        raise UsageError(
            f"ntp cannot shard a {type(wrapper.active_peft_config).__name__} adapter: use LoRA."
        )
    return private.unwrapped(wrapper.get_base_model())


def plan_for(model: Any) -> Plan | None:
    """The model's own, or that of a tested family. Any other must be checked first."""
    if hasattr(model, "ntp_plan"):
        own: Plan = model.ntp_plan()
        return own
    anatomy = Anatomy(model)
    return anatomy.first_proposals() if anatomy.is_tested else None
