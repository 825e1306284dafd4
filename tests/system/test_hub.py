"""Hub names, with the real client and a hub on loopback that changes under the job."""

from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file

import ntp
from ntp.config.hub import FILE_NAME, pinned
from ntp.parallel.weights.files import locate
from ntp.recipe.sources import Sources
from tests.support import families
from tests.support.hub import NAME, Hub
from tests.support.launching import begin, finish, inject, read_events, shape, start, wait_until
from tests.support.parity import llama
from tests.support.servers import serving


@pytest.fixture
def hub(monkeypatch, tmp_path):
    made = Hub()
    with serving(made.handler()) as server:
        url, home = f"http://127.0.0.1:{server.server_port}", tmp_path / "hf"
        for name, value in {
            "HF_ENDPOINT": url,
            "HF_HOME": home,
            "HF_HUB_CACHE": home / "hub",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "NTP_HUB_COMMITS": {},
        }.items():
            monkeypatch.setenv(name, str(value))
        for name, value in {  # as this process has read the variables already
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield made


def push_weights(hub, folder, value):
    Path(folder).mkdir()
    weights = {name: torch.full_like(t, value) for name, t in llama()().state_dict().items()}
    save_file(weights, f"{folder}/model.safetensors")
    return hub.push(folder)


def test_a_run_keeps_its_commit_and_asks_the_hub_once(hub):
    def train(job):
        with torch.device("meta"):
            model = llama()()
        job.parallelize(model, weights=NAME)
        Path("value").write_text(str(next(model.parameters()).flatten()[0].item()))
        raise ntp.UsageError("far enough")

    def value(name):
        begin(train, *shape(1, 1), name=name).wait()
        return float(Path("value").read_text())

    first = push_weights(hub, "v1", 1)
    assert value("run") == 1
    push_weights(hub, "v2", 2)
    hub.requests.clear()
    assert (value("run"), hub.requests) == (1, [])
    assert Path("run", FILE_NAME).read_text() == f"{NAME} {first}\n"
    assert value("another") == 2


def test_a_revision_of_a_model_in_several_files(hub, monkeypatch):
    families.builder("qwen2")().save_pretrained("v1", max_shard_size="30KB")
    first = hub.push("v1")
    push_weights(hub, "v2", 2)
    assert pinned(f"{NAME}@v1", Path()) == f"{NAME}@{first}"
    files = locate(f"{NAME}@{first}")
    assert len(files) > 1 and {file.parent.name for file in files} == {first}
    hub.requests.clear()
    assert (locate(pinned(f"{NAME}@v1", Path())), hub.requests) == (files, [])
    for name in (f"{NAME}@v3", "owner/other"):
        with pytest.raises(ntp.UsageError, match="the hub said"):
            pinned(name, Path())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    Path("offline").mkdir()
    assert pinned(f"{NAME}@v1", Path("offline")) == f"{NAME}@{first}"


def test_hosts_that_loaded_different_commits_are_refused_until_the_next_launch(hub, monkeypatch):
    class Auto:
        @staticmethod
        def from_pretrained(name, revision, **_):
            return revision

    def host():
        monkeypatch.setenv("NTP_HUB_COMMITS", "{}")
        sources = Sources("run")
        return sources, sources.load(Auto, NAME, "model.name")

    first = push_weights(hub, "v1", 1)
    early, _ = host()
    push_weights(hub, "v2", 2)
    late, _ = host()
    Path("run").mkdir()
    early.pin(Path("run"))
    with pytest.raises(ntp.UsageError, match="changed on the hub"):
        late.pin(Path("run"))
    assert Sources("run").load(Auto, NAME, "model.name") == host()[1] == first


@pytest.mark.soak
@pytest.mark.parametrize("way", ["fork", "exec"])
def test_a_replacement_in_ntp_train_asks_the_hub_nothing(hub, way):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "</s>": 1, "b": 2}, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained("v1")
    families.builder("llama", torch.float32)().save_pretrained("v1")
    first = hub.push("v1")
    Path("a.txt").write_text("a b " * 500)
    settings = [f"model.name={NAME}@main", "data.path=a.txt", "data.seq_len=8", f"run.start={way}"]
    settings += [*shape(1, 2), "train.steps=1000000", "recovery.rejoin_after_s=null"]
    job = start("-m", "ntp", "train", "run.dir=run", *settings, inject((1, 2)))

    def until(condition, what):
        wait_until(lambda: condition() or job.poll() is not None, what)
        assert job.poll() is None, finish(job).output

    until(lambda: read_events("run", "lost"), "the kill")
    push_weights(hub, "v2", 2)
    hub.requests.clear()
    finish(start("-m", "ntp", "restore", "run", 1)).succeeded()
    until(lambda: len(read_events("run", "layout")) == 3, "the return")
    assert hub.requests == []
    assert Path("run", FILE_NAME).read_text() == f"{NAME}@main {first}\n"
