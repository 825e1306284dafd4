"""What is loaded is what the files and the script say, or it is refused."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import ntp
from tests.support import families
from tests.support.families import filled, on_meta, stock, with_lora
from tests.support.launching import inject, shape
from tests.support.parity import Case, randomized

UP = "model.layers.0.mlp.up_proj.weight"


def saved_with(change, family="qwen2", **settings):
    """Returns the model whose files, in `saved`, were changed."""
    original = families.builder(family, torch.float32)()
    original.save_pretrained("saved")
    weights = load_file("saved/model.safetensors")
    change(weights)
    save_file(weights, "saved/model.safetensors")
    config = Path("saved/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return original


@pytest.mark.parametrize(
    ("suffix", "block"),
    [("_scale_inv", (8, 6)), ("_scale", (1, 20)), ("_scale", (22, 20))],
    ids=["blocks that do not divide", "rows", "one scale"],
)
def test_fp8_weights_get_their_scales(suffix, block):
    expected = []

    def quantize(weights):
        scale = 0.001 + torch.rand(-(-22 // block[0]), -(-20 // block[1])) / 100
        spread = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:22, :20]
        weights[UP] = (weights[UP] / spread).to(torch.float8_e4m3fn)
        weights[UP + suffix] = scale.reshape(()) if scale.numel() == 1 else scale
        expected.append((weights[UP].float() * spread).double())

    stated = {"quant_method": "fp8", "weight_block_size": block if "inv" in suffix else None}
    saved_with(quantize, quantization_config=stated)
    assert torch.equal(filled(stock("qwen2"), 3, weights="saved")[0][UP], expected[0])


def as_fp8(weights, **more):
    weights |= {UP: weights[UP].to(torch.float8_e4m3fn), **more}


REFUSED = {
    "int8": (lambda w: w.update({UP: w[UP].to(torch.int8)}), "is I8.*unquantized"),
    "fp8 with no scale": (as_fp8, "with no scale"),
    "blocks of no known size": (
        lambda w: as_fp8(w, **{f"{UP}_scale_inv": torch.ones(3, 3)}),
        "unknown size",
    ),
    "a scale that nothing applies": (
        lambda w: w.update({f"{UP}_scale": torch.ones(())}),
        "no place for it",
    ),
    "a bias that the config lacks": (
        lambda w: w.update({UP.replace("weight", "bias"): torch.ones(22)}),
        "up_proj.bias, and the model has no place",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_be_cast_or_dropped_is_refused(case):
    change, words = REFUSED[case]
    saved_with(change, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ntp.UsageError, match=words):
        filled(stock("qwen2"), 2, weights="saved")


def test_two_stored_tensors_are_not_made_one():
    saved_with(lambda weights: None)
    with pytest.raises(ntp.UsageError, match="tie_word_embeddings=False"):
        filled(stock("qwen2", tie_word_embeddings=True), 2, weights="saved")


def test_a_layer_that_is_left_out_and_a_tensor_that_init_fills_are_named():
    families.builder("qwen2", torch.float32, num_hidden_layers=2)().save_pretrained("saved")
    warnings = []
    filled(stock("qwen2"), weights="saved", warn=warnings.append)
    filled(stock("qwen2", num_hidden_layers=3), weights="saved", init=True, warn=warnings.append)
    assert "does not use model.layers.1." in warnings[0]
    assert "lacks model.layers.2." in warnings[1] and len(warnings) == 2


def test_a_saved_adapter_over_a_meta_base_through_a_return():
    base = families.builder("qwen2")
    trained = with_lora(base())
    randomized(trained).save_pretrained("adapter")
    base().save_pretrained("saved")

    def over(model):
        return peft.PeftModel.from_pretrained(model, "adapter", is_trainable=True)

    case = Case(
        lambda: over(on_meta(stock("qwen2"))().double()),
        parallelize={"weights": "saved"},
        reference_build=lambda: over(type(base()).from_pretrained("saved", dtype=torch.float64)),
        steps=3,
        regrown_by=(2,),
    )
    case.check(*shape(2, 2), inject((1, 0)), faults=1)


@pytest.mark.parametrize("kind", ["gaussian", False])
def test_an_adapter_is_drawn_as_its_config_asks(kind):
    saved_with(lambda weights: None)
    lora = lambda: with_lora(stock("qwen2")(), init_lora_weights=kind)  # noqa: E731
    ours, theirs = filled(lora, 2, weights="saved")[0], lora().state_dict()
    for part in ("lora_A", "lora_B"):
        got, want = (
            torch.cat([values.flatten() for name, values in one.items() if part in name]).std()
            for one in (ours, theirs)
        )
        assert float(got) == pytest.approx(float(want), rel=0.15)


def test_an_adapter_that_rewrites_its_base_is_refused_over_files():
    saved_with(lambda weights: None)
    model = with_lora(stock("qwen2")(), init_lora_weights="pissa")
    with pytest.raises(ntp.UsageError, match="'pissa' needs whole, real weights"):
        filled(lambda: model, weights="saved")


def with_adapter(model):
    return peft.PeftModel.from_pretrained(model, "adapter")


def resized_after_a_load(model):
    model.load_state_dict(load_file("saved/model.safetensors"))
    model.resize_token_embeddings(70, mean_resizing=False)
    return model


def without_its_first_layer(model):
    del model.model.layers[0]
    return model


CHANGES = {
    "load_adapter": (lambda model: (model.load_adapter("adapter"), model)[1], "load_adapter"),
    "a merge": (lambda model: with_adapter(model).merge_and_unload(), "was merged or removed"),
    "a resize": (resized_after_a_load, "was resized"),
    "pruning": (without_its_first_layer, "was built as layer 1"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_the_meta_device_would_drop_is_refused(change):
    base = families.builder("qwen2", torch.float32, num_hidden_layers=2)
    base().save_pretrained("saved")
    with_lora(base()).save_pretrained("adapter")
    build, (alter, words) = on_meta(stock("qwen2", num_hidden_layers=2)), CHANGES[change]
    Case(lambda: alter(build()), parallelize={"weights": "saved"}).run(*shape(1, 1)).refused(words)


def test_a_real_head_in_place_of_a_meta_one_is_kept():
    def with_new_head(model):
        model.lm_head = torch.nn.Linear(20, 67, bias=False)
        model.lm_head.weight.data = torch.arange(67 * 20.0).view(67, 20).sin()
        return model.double()

    original = saved_with(lambda weights: None)
    build = on_meta(stock("qwen2"))
    case = Case(lambda: with_new_head(build()), parallelize={"weights": "saved"}, steps=1)
    case.reference_build = lambda: with_new_head(original)
    case.check(*shape(1, 2), faults=0)


def test_an_adapter_beside_the_weights_is_not_ignored():
    with_lora(saved_with(lambda weights: None)).save_pretrained("saved")
    with pytest.raises(ntp.UsageError, match="an adapter beside its weights"):
        filled(stock("qwen2"), weights="saved")
    filled(stock("qwen2"), weights="saved/model.safetensors")
