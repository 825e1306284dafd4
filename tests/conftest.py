import gc
import os

# Jobs are forked from the test process, which must therefore start no OpenMP pool.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
gc.disable()  # until the tests are collected: imports make much to scan, and little to free

import pytest  # noqa: E402
import torch  # noqa: E402

from ntp.comm.lookups import stop_reverse_lookups  # noqa: E402

pytest.register_assert_rewrite("tests.support")
stop_reverse_lookups()


# Where it sees GPUs, autograd starts threads that no fork survives. Marked tests run commands.
# xdist's workers inherit an environment without them, so the first process hands them on.
_ALL = ",".join(map(str, range(torch.cuda.device_count())))
_CHOSEN = _ALL and os.environ.get("CUDA_VISIBLE_DEVICES", _ALL)
VISIBLE = os.environ.setdefault("NTP_TESTS_VISIBLE_DEVICES", _CHOSEN)
GPUS = len(VISIBLE.split(",")) if VISIBLE else 0
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    """Imports, once, what each job or each of its workers would import at its first use."""
    import multiprocessing.synchronize  # noqa: F401

    import ntp.job.main  # noqa: F401
    from ntp.config.loading import resolve

    resolve(["layout.tp=1"])
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    torch.optim.AdamW([weight]).step()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    gc.freeze()
    gc.enable()


@pytest.fixture(params=["untimed", pytest.param("timed", marks=pytest.mark.soak)])
def timed(request):
    """Whether to assert on wall time, which only `make soak` does."""
    return request.param == "timed"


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
