"""Stock transformers models, with no plan, against themselves unsharded."""

import pickle

import peft
import pytest
import torch
import transformers
from torch.utils.data import default_collate

import ntp
from tests.support import families
from tests.support.families import with_lora
from tests.support.launching import inject, launch, shape
from tests.support.parity import Case, own, tokens
from tests.support.sweeps import sweep


def padded():
    """Right padding with a mask, and the padding id among the real tokens too."""
    data = tokens()
    for index, sample in enumerate(data):
        sample["input_ids"][2] = 5
        sample["attention_mask"] = torch.arange(8) < 8 - index % 2
        sample["input_ids"][~sample["attention_mask"]] = 5
        sample["labels"][~sample["attention_mask"]] = -100
    return data


@pytest.mark.parametrize("family", sweep(families.OPTIONS, "llama", "gpt2", "mixtral"))
def test_through_a_shrink_and_a_grow(family):
    case = Case(families.builder(family), padded(), steps=4, regrown_by=(3,))
    run = case.check(*shape(2, 4), inject((5, 1, "backward")), "sync.bucket_bytes=1000", faults=1)
    assert run.degrees == [(4, 4), (4, 3), (4, 4)]


@pytest.mark.parametrize("attention", sweep(["eager", "sdpa"], "sdpa"))
@pytest.mark.parametrize("family", families.OPTIONS)
def test_outputs_and_gradients_at_uneven_degrees(family, attention):
    model = families.builder(family, attn_implementation=attention)()
    for data in (tokens(), padded()):
        ntp.check_plan(model, None, default_collate(data[:3]), degrees=(1, 3, 4, 11))


@pytest.mark.soak
def test_per_head_norms_after_twenty_steps():
    case = Case(families.builder("qwen3", num_attention_heads=6), steps=23)
    case.check(*shape(2, 3), inject((0, 20), (4, 21)), faults=2)


def test_the_padding_row_gets_no_gradient():
    build = families.builder("llama", tie_word_embeddings=False)
    case = Case(build, padded(), lambda m: (torch.optim.SGD(m.parameters(), 0.1), None), steps=3)
    run = case.check(*shape(2, 3), inject((3, 1)), faults=1)
    torch.manual_seed(0)
    before = build().model.embed_tokens.weight
    after = torch.load(run.dir / "weights.pt")["model.embed_tokens.weight"]
    assert torch.equal(before[5], after[5]) and not torch.equal(before, after)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", sweep([False, True], False))
def test_checkpointing_where_some_workers_experts_get_no_token(reentrant):
    def build():
        model = base()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.model.layers[1].mlp.gate.e_score_correction_bias[:4] = -9
        return model

    base = families.builder("glm4_moe", use_cache=False)
    case = Case(build, steps=4, regrown_by=(3,))
    case.check(*shape(2, 3), inject((5, 1)), "sync.bucket_bytes=1", faults=1)


@pytest.mark.parametrize("tp", sweep([2, 6], 2))
def test_the_load_balancing_loss_does_not_grow_with_the_degree(tp):
    build = families.builder("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    case = families.SameMicroBatches(build, steps=3, micro_batch=1, global_batch=4, regrown_by=(2,))
    case.check(*shape(2, tp), inject((1, 1)), faults=1)


def test_label_smoothing_without_whole_logits():
    def loss(model, batch, step):
        return model(**batch, label_smoothing=0.2).loss

    class AgainstTorch(Case):
        def reference_loss(self, model, samples, index, run):
            batch = default_collate(samples)
            logits = model(batch["input_ids"]).logits[:, :-1].flatten(0, 1)
            targets = batch["labels"][:, 1:].flatten()
            return torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.2)

    AgainstTorch(families.builder("llama"), loss=loss, steps=3).check(
        *shape(2, 3), inject((1, 1)), faults=1
    )


def test_sharded_logits_cannot_be_read():
    build = families.builder("llama")

    def loss(model, batch, step):
        output = model(**batch)
        as_tuple = model(**batch, return_dict=False)
        reads = [lambda: output.logits, lambda: output["logits"], lambda: output[1]]
        reads += [lambda: as_tuple[1].argmax(), lambda: torch.softmax(as_tuple[1], -1)]
        for read in reads:
            with pytest.raises(ntp.UsageError, match="gather_logits=True"):
                read()
        assert "logits" in repr(output)
        return output["loss"]

    Case(build, loss=loss, steps=1).run(*shape(1, 2)).succeeded()


def test_a_model_with_no_language_head():
    settings = families.config("llama", num_labels=3)
    model = transformers.AutoModelForSequenceClassification.from_config(settings)
    batch = {"input_ids": torch.randint(6, 67, (2, 8)), "labels": torch.tensor([0, 2])}
    ntp.check_plan(model, None, batch)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", sweep(["llama", "phi3", "gpt2"], "llama", "phi3"))
def test_lora_trains_and_peft_loads_the_adapter(family):
    base = families.builder(family)

    class Saving(Case):
        def train(self, job):
            super().train(job)
            with pytest.raises(ntp.UsageError, match="full_state_dict"):
                own.model.save_pretrained("shards")
            with pytest.raises(ntp.UsageError, match="full_state_dict"):
                own.model.get_base_model().save_pretrained("shards")
            weights = job.full_state_dict(trainable_only=True)
            if job.is_leader:
                assert all("lora_" in name for name in weights)
                own.model.save_pretrained("adapter", state_dict=weights)

    case = Saving(lambda: with_lora(base()), steps=4, micro_batch=3, regrown_by=(3,))
    run = case.check(*shape(2, 4), inject((2, 1)), faults=1)
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(base(), "adapter").state_dict()
    torch.testing.assert_close(loaded, torch.load(run.dir / "weights.pt"))
    assert any(value.any() for name, value in loaded.items() if "lora_B" in name)


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"targets": ["embed_tokens"]}],
    ids=str,
)
def test_lora_options_that_cannot_be_split_are_refused(options):
    model = with_lora(families.builder("qwen2")(), **options)
    with pytest.raises(ntp.UsageError, match="LoRA|peft"):  # noqa: RUF043
        ntp.check_plan(model, None, default_collate(tokens()[:2]))


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_a_frozen_input_to_a_block_in_which_a_worker_has_no_unit(family):
    def build():
        if family == "qwen3":
            return with_lora(base(), ["q_proj", "v_proj"])
        model = base()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("experts" in name)
        return model

    base = families.builder(family, **({"num_local_experts": 2} if family == "mixtral" else {}))
    Case(build, steps=3).check(*shape(2, 4), inject((5, 1)), faults=1)


def test_dropout_masks():
    """GPT-2 has dropout on attention, on the residual and on the embedding. Heads split 2, 2, 1."""
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.5)
    build = families.builder("gpt2", attn_implementation="eager", use_cache=False, **rates)
    ids = torch.arange(8)

    def train(job, checkpointing):
        model = job.parallelize(build())
        if checkpointing:
            model.gradient_checkpointing_enable()
        seen = {"residual": [], "attention": []}
        block = model.transformer.h[0]
        block.register_forward_hook(lambda _m, _i, out: seen["residual"].append(out.detach()))
        block.attn.register_forward_hook(lambda _m, _i, out: seen["attention"].append(out[1] == 0))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        data = [{"input_ids": ids, "labels": ids}]
        for step in job.steps(data, optimizer, count=3, global_batch=8, micro_batch=2):
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)
        seen["weights"] = job.full_state_dict()
        (job.run_dir / f"seen-{job.worker}").write_bytes(pickle.dumps(seen))

    def observe(checkpointing):
        run = launch(lambda job: train(job, checkpointing), *shape(2, 3), name=f"r{checkpointing}")
        run.succeeded()
        return [pickle.loads((run.dir / f"seen-{worker}").read_bytes()) for worker in range(6)]

    plain, recomputed = observe(False), observe(True)
    for worker, seen in enumerate(plain):
        torch.testing.assert_close(
            seen["residual"], plain[worker // 3 * 3]["residual"], rtol=0, atol=0
        )
    masks = [
        tuple(head.flatten().tolist())
        for seen in plain
        for batch in seen["attention"]
        for head in batch.flatten(0, 1)
    ]
    assert len(masks) == 3 * 8 * 5 == len(set(masks)), "a head, sample or step repeated a mask"
    torch.testing.assert_close(plain[0]["weights"], recomputed[0]["weights"], rtol=0, atol=1e-12)


def test_fused_weights_and_moments_return_bit_for_bit():
    def freeze_after_first(model, index):
        for parameter in model.parameters():
            parameter.requires_grad_(index == 0 or parameter.dim() == 1)

    case = Case(families.builder("phi3"), steps=4, regrown_by=(3,), before_step=freeze_after_first)
    run = case.check(*shape(2, 4), inject((5, 1)), faults=1)
    for worker in range(8):
        first, last = (pickle.loads((run.dir / f"state-{s}-{worker}").read_bytes()) for s in (0, 3))
        fused = [key for key in first["tensors"] if "qkv_proj" in key[0] or "gate_up" in key[0]]
        assert {key[1] for key in fused} == {"", "exp_avg", "exp_avg_sq"}
        for key in fused:
            assert first["tensors"][key][2].tobytes() == last["tensors"][key][2].tobytes()
