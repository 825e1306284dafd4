"""`python -m tests.soak.families [TYPE ...]`: checks each model type, and writes docs/families.md.

Each is built from its default config on the meta device, and gets the start-up check. Its shrunken
copy is then held against one whole process with stages, with sequence parallelism at degree 3, and
after a load of what `save_pretrained` wrote. With types named, the other rows stay as they are.
"""

import copy
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

import torch
import transformers
from transformers.models.auto import modeling_auto

import ntp
from ntp.parallel.checked import checked_plan
from ntp.parallel.comparing import prepared
from ntp.parallel.layers.vocabulary import has_standard_loss
from ntp.parallel.plans.families import Anatomy, DerivedPlan
from ntp.parallel.shrunken import shrunken, text_ids
from tests.numerics import test_stage_forward
from tests.support import families, together

PAGE = Path(__file__).parents[2] / "docs/families.md"
TEXT = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TOLERANCE = 1e-4  # the check's own
_EXPERTS = {"num_experts_per_tok": 2}
# What some default configs lack to make a model that runs.
SETTINGS = {
    **{kind: {"head_dim": 128} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "deepseek_v2": _EXPERTS,
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, **_EXPERTS},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "nemotron": {"num_key_value_heads": 8},
}
HEADING = """\
# Model families

`make families` writes this page, here with transformers {version}, on a CPU. [Models](models.md)
explains the check. Each type has its default config. Yours is checked when a job starts, and may
differ.

| types | all blocks split | some left replicated | refused | not tried |
|---|---|---|---|---|
{counts}

*Replicated* names each part of a layer in which over 5% of the layer's weights, experts aside, are
not split. *Stages* and *sequence parallel* say whether a small copy was exact with that setting, or
ntp refused it. *Packed* says whether `position_ids` keep documents apart. Of vision-language types
only the language model was run, and of most of them only the start-up check. An empty
cell in those columns was not tried.
"""
GROUPS = {
    "Language models that declare a `base_model_tp_plan`": "with a declared plan",
    "Other language models": "without one",
    "Vision-language models": "vision-language",
}
COLUMNS = (
    "| `model_type` | replicated | stages | sequence parallel | packed |\n|---|---|---|---|---|"
)


def group_of(kind):
    declared = transformers.CONFIG_MAPPING[kind].base_model_tp_plan
    return list(GROUPS)[0 if kind in TEXT and declared else 2 if kind in IMAGES else 1]


def on_meta(kind):
    auto = transformers.AutoModelForCausalLM
    auto = auto if group_of(kind) != list(GROUPS)[2] else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        return auto.from_config(transformers.AutoConfig.for_model(kind, **SETTINGS.get(kind, {})))


def row(kind):
    try:
        model = on_meta(kind)
    except Exception:
        return ["not tried: its default config builds no model here", "", "", ""]
    try:
        plan = checked_plan(model)
    except ntp.UsageError as error:
        print(f"  {kind}: {str(error)[:300]}")
        reason = re.split(r": |\. Describe", str(error))[1 if "no plan" in str(error) else 0]
        return [f"refused: {reason}", "", "", ""]
    left, packs = replicated(model, plan), "yes" if plan.packs else "refused"
    if not has_standard_loss(model):
        left = f"{left}; needs `gather_logits`".removeprefix("; ")
    if kind not in TEXT:
        return [left, "", "", packs]
    small, plan = small_copy(model, plan)
    gather = not has_standard_loss(small)
    batch = {"input_ids": text_ids(small), "use_cache": False}
    batch |= {"output_router_logits": True} if hasattr(small.config, "output_router_logits") else {}

    def loss(model):
        if gather:
            return model(**batch).logits.square().mean()
        return model(**batch, labels=batch["input_ids"]).loss

    def staged():
        test_stage_forward.check(copy.deepcopy(small), loss, plan, 2, tolerance=TOLERANCE)

    def split():
        options = {"sequence_parallel": True, "gather_logits": gather}
        together.check(copy.deepcopy(small), loss, 3, plan, TOLERANCE, **options)

    if not gather and outcome(kind, lambda: reloaded(small, plan)) != "yes":
        left = f"{left}; no `weights=`".removeprefix("; ")
    return [left, "" if gather else outcome(kind, staged), outcome(kind, split), packs]


def replicated(model, plan):
    anatomy, sizes, found = Anatomy(model), Counter(), set()
    modules = dict(model.named_modules())
    blocks = (
        modules[x.module] for x in plan if isinstance(x, ntp.Attention | ntp.MLP | ntp.Experts)
    )
    split = {id(tensor) for block in blocks for tensor in block.parameters()}
    for layer in anatomy.layers:
        sizes.clear()
        for name, tensor in layer.named_parameters():
            sizes[name.partition(".")[0]] += tensor.numel() * (id(tensor) not in split)
        dense = sum(x.numel() for x in layer.parameters() if x.dim() < 3)
        found |= {f"`{name}`" for name, size in sizes.items() if size > 0.05 * dense}
    whole = not any(isinstance(spec, ntp.Vocabulary) for spec in plan)
    return ", ".join([*sorted(found), *["the vocabulary"] * whole])


def small_copy(model, plan):
    """And the part of the plan that it has the layers for."""
    for dtype, divisor in (torch.float64, 16), (torch.float32, 16), (torch.float64, 8):
        try:
            small = prepared(shrunken(Anatomy(model), divisor), dtype)
            copy.deepcopy(small)(input_ids=text_ids(small), use_cache=False)
            break
        except Exception:
            continue
    names = dict(small.named_modules())
    own = DerivedPlan(
        x for x in plan if isinstance(x, ntp.Layers | ntp.Vocabulary) or x.module in names
    )
    own.no_layers = plan.no_layers
    return small, own


def reloaded(small, plan):
    def build():
        empty = {id(x): torch.nn.Parameter(x.to("meta")) for x in small.parameters()}
        return copy.deepcopy(small, empty | {id(x): x.to("meta") for x in small.buffers()})

    with tempfile.TemporaryDirectory() as folder:
        copy.deepcopy(small).save_pretrained(folder)
        merged, _ = families.filled(build, 1, folder, plan=plan, warn=lambda message: None)
    for name, tensor in small.named_parameters():
        assert torch.equal(merged[name], tensor.double()), name


def outcome(kind, trial):
    try:
        trial()
    except ntp.UsageError as error:
        print(f"  {kind}: {str(error)[:250]}")
        return "refused"
    except Exception as error:
        print(f"  {kind}:", *traceback.format_exception(error, limit=-2))
        FAULTS.append(kind)
        return "FAULT"
    return "yes"


FAULTS = []


def write(rows):
    tables, counts = [], []
    for title, label in GROUPS.items():
        own = {kind: cells for kind, cells in sorted(rows.items()) if group_of(kind) == title}
        states = Counter(state(cells[0]) for cells in own.values())
        numbers = " | ".join(str(states[x]) for x in ("all", "some", "refused", "not tried"))
        counts.append(f"| {len(own)} {label} | {numbers} |")
        lines = (f"| `{kind}` | {' | '.join(cells)} |" for kind, cells in own.items())
        tables.append("\n".join([f"\n## {title}\n", COLUMNS, *lines]))
    heading = HEADING.format(version=transformers.__version__, counts="\n".join(counts))
    PAGE.write_text(heading + "\n".join(tables) + "\n")


def state(left):
    if left.startswith(("refused", "not tried")):
        return left.partition(":")[0]
    return "some" if left.startswith(("`", "the vocabulary")) else "all"


def main(kinds):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    known = re.findall(r"^\| `([\w-]+)` \|(.*)\|$", PAGE.read_text(), re.M) if kinds else []
    rows = {k: [x.strip() for x in cells.split("|")] for k, cells in known if k != "model_type"}
    for kind in kinds or {**TEXT, **IMAGES}:
        rows[kind] = row(kind)
        print(kind, *rows[kind], sep=" | ", flush=True)
        write(rows)
    sys.exit(f"Wrong, or failed with no refusal: {', '.join(FAULTS)}" if FAULTS else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
