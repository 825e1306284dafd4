"""What is saved is what plain transformers or peft would have saved."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ntp
from ntp.recipe import outputs
from ntp.state.storage import export as exporting
from tests.support import families
from tests.support.families import with_lora
from tests.support.launching import command, inject, restores, shape
from tests.support.parity import Case, llama, tokens
from tests.support.sweeps import sweep

Auto = transformers.AutoModelForCausalLM


def export():
    return exporting.export(Path("run"), Path("out"), pytest.fail)


@pytest.mark.parametrize(
    "family", sweep(["llama", "gpt2", "phi3", "mixtral", "glm4_moe"], "gpt2", "mixtral")
)
def test_from_pretrained_loads_an_export(family, monkeypatch):
    # In float32, to which from_pretrained rounds GLM's router whatever was saved.
    case = Case(families.builder(family, torch.float32), steps=2)
    case.run(*shape(2, 3), inject((1, 1))).succeeded(1)
    monkeypatch.setattr(exporting, "FILE_BYTES", 10_000)
    assert len(exporting.export(Path("run"), Path("out"), pytest.fail)["files"]) > 3
    loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(notes.values())
    weights = torch.load("run/weights.pt")
    torch.testing.assert_close(loaded.state_dict(), weights, rtol=0, atol=0)


def test_peft_loads_an_exported_adapter():
    base = families.builder("llama")
    Case(lambda: with_lora(base(), bias="all"), steps=2).run(*shape(1, 3)).succeeded()
    exporting.export(Path("run"), Path("out"), pytest.fail)
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(base(), "out").state_dict()
    torch.testing.assert_close(loaded, torch.load("run/weights.pt"))


def test_the_export_command():
    Case(llama(2, 1, 50_257, 1, 2), tokens(), steps=1).run(*shape(1, 7)).succeeded()
    result = json.loads(command("-m", "ntp", "export", "run", "out", "--json").output)
    assert result == {"step": 1, "dir": "out", "files": ["model.safetensors"]}
    with safe_open("out/model.safetensors", "pt") as file:
        assert file.get_slice("model.embed_tokens.weight").get_shape() == [50_257, 4]
    command("-m", "ntp", "export", "run", "out").refused("not an empty folder")
    with pytest.raises(ntp.UsageError, match="no whole checkpoint"):
        exporting.export(Path("nowhere"), Path("other"), pytest.fail)


def compiled_first(model):
    return torch.compile(model, backend="eager")


def wrapped_layers(model):
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    return model


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("wrap", [compiled_first, wrapped_layers])
def test_names_are_those_without_wrappers(wrap, when):
    plain = families.builder("llama", torch.float32)
    once = lambda model, index: index or when == "before" or wrap(model)  # noqa: E731
    case = Case(lambda: wrap(plain()) if when == "before" else plain(), before_step=once, steps=1)
    case.run(*shape(1, 2), setup=lambda: torch.compiler.set_stance("force_eager")).succeeded()
    export()
    loaded, notes = Auto.from_pretrained("out", output_loading_info=True)
    assert not any(notes.values())
    torch.testing.assert_close(loaded.state_dict(), torch.load("run/weights.pt"), rtol=0, atol=0)


def test_an_adapter_keeps_the_tokens_that_were_added():
    families.builder("qwen2", torch.float32)().save_pretrained("base")

    def resized():
        model = Auto.from_pretrained("base")
        model.resize_token_embeddings(70, mean_resizing=False)
        return model

    Case(lambda: with_lora(resized()), tokens(vocab=70), steps=1).run(*shape(1, 2)).succeeded()
    export()
    loaded = peft.PeftModel.from_pretrained(resized(), "out")
    torch.testing.assert_close(loaded.state_dict(), torch.load("run/weights.pt"), rtol=0, atol=0)
    loaded.save_pretrained("plain")
    ours, theirs = (load_file(f"{name}/adapter_model.safetensors") for name in ("out", "plain"))
    assert ours.keys() == theirs.keys()


def test_the_generation_config_and_the_tokenizer_are_kept():
    model = families.builder("llama", torch.float32)()
    model.generation_config.eos_token_id = [2, 9]
    model.save_pretrained("base")
    families.tokenizer().save_pretrained("base")
    Path("text.txt").write_text("w1 w2 w3 " * 99)
    settings = ["model.name=base", "data.path=text.txt", "data.seq_len=8", "train.steps=1"]
    command("-m", "ntp", "train", "run.dir=run", *shape(1, 2), *settings).succeeded()
    export()
    for folder in ("run/model", "out"):
        assert Auto.from_pretrained(folder).generation_config.eos_token_id == [2, 9]
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("w1") == [4]

    before = Path("run/model/model.safetensors").read_bytes()
    over_its_input = ["run.dir=run", *settings, "model.name=run/model"]
    command("-m", "ntp", "train", *over_its_input).refused("would write over")
    assert Path("run/model/model.safetensors").read_bytes() == before


def test_only_a_runs_own_weights_are_replaced():
    for name in ("checkpoints/theirs.pt", "model/model.safetensors", "model/head.safetensors"):
        Path(name).parent.mkdir(exist_ok=True), Path(name).touch()
    with pytest.raises(ntp.UsageError, match="is no run's"):
        outputs.check(Path(), "model", {})
    outputs.replace(Path("model"), lambda folder: (folder / "new").touch())
    assert sorted(path.name for path in Path("model").iterdir()) == ["head.safetensors", "new"]


def test_an_export_outlasts_the_deletion_of_its_checkpoint(monkeypatch):
    def deleted_first(*arguments):
        shutil.rmtree("run/checkpoints")
        write(*arguments)

    Case(steps=1).run(*shape(1, 2)).succeeded()
    write = exporting._write
    monkeypatch.setattr(exporting, "_write", deleted_first)
    assert export()["step"] == 1


def test_a_frozen_base_is_written_once_and_restored():
    base = families.builder("llama", vocab_size=9000)
    case = Case(lambda: with_lora(base()), steps=5)
    run = case.check(*shape(1, 3), "checkpoint.every=1", inject((1, 4)), faults=1)
    first, *rest = (event["bytes"] for event in run.events("checkpoint"))
    assert restores(run) == [("snapshot", 4)] and max(rest[:2]) < first / 10
    assert len(list(Path("run/checkpoints/frozen").iterdir())) <= 3 + 2
    case.steps = 6
    assert restores(case.check(*shape(2, 1), faults=1))[-1] == ("checkpoint", 5)


def test_a_frozen_weight_that_changes_is_written_again():
    def freeze_and_change(model, index):
        model.model.norm.weight.requires_grad_(False).data.add_(index)

    Case(before_step=freeze_and_change, steps=3).check(*shape(1, 2), "checkpoint.every=1", faults=0)
    export()
    ours, theirs = load_file("out/model.safetensors"), torch.load("run/weights.pt")
    assert torch.equal(ours["model.norm.weight"], theirs["model.norm.weight"])
