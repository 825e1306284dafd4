"""Choosing a GPU where NVML and CUDA disagree, on a stand-in for torch's counts."""

from types import SimpleNamespace

import pytest
import torch

from ntp.hardware.device import open_device


@pytest.fixture(autouse=True)
def _cuda_lacks_the_second_of_three(monkeypatch):
    usable, started = ["a", "c"], []

    def properties(index):
        started.append(True)
        assert index < len(usable), "Invalid device id"
        return SimpleNamespace(uuid=usable[index])

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(usable) if started else 3)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: len(usable), raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)


def test_a_worker_finds_its_gpu_in_a_shifted_list():
    assert open_device("cuda", 2, "GPU-c") == torch.device("cuda", 1)


@pytest.mark.parametrize(("index", "uuid"), [(1, "GPU-b"), (2, "")])
def test_a_gpu_that_cuda_lacks_is_a_device_error(index, uuid):
    with pytest.raises(torch.AcceleratorError, match=uuid or "NVML lists 3, and CUDA 2"):
        open_device("cuda", index, uuid)
