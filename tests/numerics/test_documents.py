"""Documents that are packed into one sequence attend only within themselves."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers

import ntp
from ntp import private
from ntp.parallel.checked import checked_plan
from tests.support import derived, families, together
from tests.support.launching import inject, shape
from tests.support.parity import Case, assert_close, llama, tokens

LENGTHS = (3, 5), (2, 2, 4), (8,)
POSITIONS = torch.stack([torch.cat(list(map(torch.arange, row))) for row in LENGTHS])
IDS = torch.randint(6, 60, (3, 8), generator=torch.Generator().manual_seed(0))


def one_by_one(model):
    """The logits of each document, given by itself."""
    rows = zip(IDS, LENGTHS, strict=True)
    return torch.stack([torch.cat([model(x[None]).logits[0] for x in y.split(n)]) for y, n in rows])


def packed(model, options=None, **more):
    plan = checked_plan(model, gather_logits=True)
    workers = together.sharded(model, 3, plan, gather_logits=True, **options or {})

    def work(worker, _):
        with torch.no_grad():
            return worker.module(IDS, position_ids=POSITIONS, **more).logits

    return together.run_together(workers, work)[0]


@pytest.mark.parametrize("family", ["built-in", "llama", "gpt2", "gemma3_text"])
def test_though_the_config_asks_for_a_cache(family):
    model = (llama() if family == "built-in" else families.builder(family))()
    assert_close(packed(model), one_by_one(model), 1e-5, "the logits")


def test_where_the_script_calls_the_body():
    def hidden(model, **options):
        return model.model(IDS, position_ids=POSITIONS, **options).last_hidden_state

    model = families.builder("llama")()
    got = together.run_together(together.sharded(model, 2), lambda x, _: hidden(x.module))[0]
    assert_close(got, hidden(model, use_cache=False), 1e-5, "the hidden state")


def test_what_defeats_it_is_said():
    for more in ({"attention_mask": torch.ones_like(IDS)}, {"use_cache": True}):
        notices = []
        packed(families.builder("llama")(), {"warn": notices.append}, **more)
        assert "attend to each other" in notices[0] and next(iter(more)) in notices[0]


def test_a_recurrent_family_is_refused():
    with pytest.raises(ntp.UsageError, match="In Qwen3NextForCausalLM, position_ids do not keep"):
        packed(derived.builder("qwen3_next")())


def test_flash_attention_is_told_the_bounds_in_a_batch_of_several(monkeypatch):
    """With a stand-in for the kernel, which like the real call ignores such a batch's positions."""

    def kernel(query, key, value, mask, cu_seq_lens_q=None, max_length_q=None, **_):
        bounds = range(0, 25, 8) if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
        assert mask is None and max_length_q in (None, 8)
        flat = [x.flatten(0, 1).transpose(0, 1) for x in (query, key, value)]
        documents = ([x[:, a:b] for x in flat] for a, b in itertools.pairwise(bounds))
        parts = [
            F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True) for x in documents
        ]
        return torch.cat(parts, dim=1).transpose(0, 1).reshape(query.shape)

    model = derived.builder("olmo2")()
    expected = one_by_one(model)
    monkeypatch.setattr(
        transformers.integrations.flash_attention, "_flash_attention_forward", kernel
    )
    private.set_attention(model.config, "flash_attention_2")
    assert_close(packed(model), expected, 1e-5, "the logits")


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("split", [False, True])
def test_flex_attention_forward(split):
    """Uncompiled, and with no backward pass, which torch lacks on a CPU."""
    model = derived.builder("granite", torch.float32)()
    expected = one_by_one(model)
    model.set_attn_implementation("flex_attention")
    with torch.compiler.set_stance("force_eager"):
        assert_close(packed(model, {"sequence_parallel": split}), expected, 1e-5, "the logits")


@pytest.mark.soak
def test_through_a_lost_worker_with_stages_and_split_tokens():
    class Uncached(Case):
        def reference_loss(self, model, samples, index, run):
            return model(**torch.utils.data.default_collate(samples), use_cache=False).loss

    data = [sample | {"position_ids": POSITIONS[i % 3]} for i, sample in enumerate(tokens())]
    case = Uncached(derived.builder("olmo3"), data, steps=3)
    case.check(*shape(2, 3, 2), "layout.sequence_parallel=true", inject((4, 1)), faults=1)
