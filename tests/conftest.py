import os

# Jobs are forked from the test process, which must therefore start no OpenMP pool.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"

import pytest
import torch
import torch._dynamo  # imported once here, not by each launch

import ntp.job.main  # noqa: F401 (likewise)
from ntp.comm.lookups import stop_reverse_lookups

pytest.register_assert_rewrite("tests.support")
stop_reverse_lookups()


# Where it sees GPUs, autograd starts threads that no fork survives. Marked tests run commands.
# xdist's workers inherit an environment without them, so the first process hands them on.
_ALL = ",".join(map(str, range(torch.cuda.device_count())))
_CHOSEN = _ALL and os.environ.get("CUDA_VISIBLE_DEVICES", _ALL)
VISIBLE = os.environ.setdefault("NTP_TESTS_VISIBLE_DEVICES", _CHOSEN)
GPUS = len(VISIBLE.split(",")) if VISIBLE else 0
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    if mark := request.node.get_closest_marker("cuda"):
        if mark.kwargs["gpus"] > GPUS:
            pytest.skip(f"needs {mark.kwargs['gpus']} CUDA devices, and this machine has {GPUS}")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE)
    yield
    from tests.support.launching import end_leftovers

    end_leftovers()


@pytest.fixture(scope="session")
def _nvml_library(tmp_path_factory):
    from tests.support import fake_nvml

    return fake_nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def make_gpus(_nvml_library, _isolated, tmp_path, monkeypatch):
    from tests.support import fake_nvml

    return fake_nvml.install(_nvml_library, tmp_path, monkeypatch)


@pytest.fixture
def network():
    from tests.support.network import Network

    made = Network()
    yield made
    made.close()
    for process in made.processes:
        print(f"--- {process.log}\n{process.output[-6000:]}")
