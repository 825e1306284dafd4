"""Models built on the meta device."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ntp
from ntp.recipe.llama import Llama
from tests.support import families
from tests.support.families import filled, on_meta, stock, with_lora
from tests.support.launching import inject, shape
from tests.support.parity import Case, llama


@pytest.mark.parametrize("files", ["one", "indexed"])
@pytest.mark.parametrize("family", families.OPTIONS)
def test_each_family_loads_what_save_pretrained_wrote(family, files):
    original = families.builder(family, torch.float32)()
    original.save_pretrained("saved", max_shard_size="9KB" if files == "indexed" else "1GB")
    assert Path("saved/model.safetensors.index.json").exists() == (files == "indexed")
    merged, model = filled(stock(family), 3, weights="saved")
    for name, values in merged.items():
        assert torch.equal(values, original.state_dict()[name].double()), name
    torch.testing.assert_close(dict(model.named_buffers()), dict(original.named_buffers()))


def test_tied_embeddings_from_the_meta_device_through_a_fault():
    original = families.builder("llama")()
    original.save_pretrained("saved")

    def optimize(model):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return torch.optim.AdamW(model.parameters(), eps=1e-6), None

    case = Case(
        on_meta(lambda: stock("llama")().double()),
        optimize=optimize,
        parallelize={"weights": Path("saved").resolve()},
        reference_build=lambda: original,
        steps=4,
        regrown_by=(3,),
    )
    case.check(*shape(2, 3), inject((1, 1)), faults=1)


def test_weights_saved_without_the_base_models_prefix():
    original = families.builder("gpt2", torch.float32)()
    original.transformer.save_pretrained("saved")
    merged, _ = filled(stock("gpt2"), 2, weights="saved/model.safetensors")
    assert torch.equal(merged["transformer.wte.weight"], original.lm_head.weight.double())


def test_lora_on_the_meta_device_starts_as_the_base_model():
    families.builder("qwen2", torch.float32)().save_pretrained("saved")
    merged, _ = filled(lambda: with_lora(stock("qwen2")()), 3, weights="saved")
    for name, values in merged.items():
        assert bool(values.any()) == ("lora_B" not in name), name


@pytest.mark.parametrize(
    ("build", "init"),
    [
        (llama(), Llama.init_weights),
        (stock("mixtral"), True),
        (stock("gpt2", num_hidden_layers=2), True),
    ],
    ids=["built-in", "mixtral", "gpt2"],
)
def test_init_gives_the_same_values_under_any_layout(build, init):
    whole, _ = filled(build, 1, init=init)
    torch.testing.assert_close(filled(build, 3, init=init)[0], whole, rtol=0, atol=0)
    matrices = {name: values for name, values in whole.items() if values.dim() > 1}
    assert len({float(values.flatten()[0]) for values in matrices.values()}) == len(matrices)
    for name, values in matrices.items():  # GPT-2 scales these from their parent module
        assert float(values.std()) == pytest.approx(0.01 if "c_proj" in name else 0.02, rel=0.3)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda w: w.pop("model.layers.0.mlp.up_proj.weight"), "no tensor model.layers.0.mlp.up_"),
        (lambda w: w.update({"model.norm.weight": torch.ones(3)}), r"norm.weight has shape \[3\]"),
    ],
    ids=["missing", "misshapen"],
)
def test_a_bad_tensor_is_named(damage, words):
    stock("qwen2")().save_pretrained("saved")
    weights = load_file("saved/model.safetensors")
    damage(weights)
    Path("damaged").mkdir()
    save_file(weights, "damaged/model.safetensors")
    with pytest.raises(ntp.UsageError, match=words):
        filled(stock("qwen2"), 2, weights="damaged")


def test_bad_files_are_named():
    stock("qwen2")().save_pretrained("saved", max_shard_size="9KB")
    index = Path("saved/model.safetensors.index.json")
    index.write_text("\ufeff" + json.dumps(json.loads(index.read_text()), indent=1), newline="\r\n")
    filled(stock("qwen2"), weights="saved")
    part = next(Path("saved").glob("*.safetensors"))
    part.write_bytes(part.read_bytes()[:-5])
    Path("empty").mkdir()
    for weights, words in (
        ("saved", part.name),
        ("empty", "no safetensors"),
        ("./no", "not exist"),
    ):
        with pytest.raises(ntp.UsageError, match=words):
            filled(stock("qwen2"), weights=weights)


def test_nothing_is_left_unset():
    def with_table():
        model = llama()()
        model.register_buffer("table", torch.arange(4), persistent=False)
        return model

    with pytest.raises(ntp.UsageError, match="on the meta device. Give"):  # noqa: RUF043
        filled(llama())
    with pytest.raises(ntp.UsageError, match=r"init left \S+norm\.weight unset"):
        filled(llama(), init=lambda m: isinstance(m, nn.RMSNorm) or Llama.init_weights(m))
    with pytest.raises(ntp.UsageError, match="buffer table"):
        filled(with_table, init=Llama.init_weights)
