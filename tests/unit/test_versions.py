"""The oldest torch and transformers: what is older is refused, and all files name the same ones."""

import re
import runpy
import sys

import pytest
import torch
from torch.utils.data import default_collate

import ntp
from ntp.config.versions import OLDEST
from tests.support import families
from tests.support.launching import ROOT
from tests.support.parity import llama, tokens


def test_an_older_torch_is_refused(monkeypatch):
    package = ROOT / "ntp/parallel/__init__.py"
    for version in ("2.11.0a0+gitb558c98.nv26.2", "2.100.0", "3.0.0.dev20270101+cpu"):
        monkeypatch.setattr(torch, "__version__", version)
        runpy.run_path(package)
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(ntp.UsageError, match=r"torch 2\.11 or later, and this is 2\.9\.1"):
        runpy.run_path(package)


def test_an_older_transformers_is_refused_only_for_its_models(monkeypatch):
    stock, batch = families.builder("llama")(), default_collate(tokens()[:1])
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.9.0")
    with pytest.raises(ntp.UsageError, match=r"transformers 5\.17 or later, and this is 5\.9\.0"):
        ntp.check_plan(stock, None, batch)
    ntp.check_plan(llama()(), None, batch, degrees=(2,))


@pytest.mark.parametrize("name", OLDEST)
def test_the_bounds_are_the_versions_that_are_tested(name):
    oldest = ".".join(map(str, OLDEST[name]))
    assert set(re.findall(rf'"{name}>=(.+?)"', (ROOT / "pyproject.toml").read_text())) == {oldest}
    assert f":= {name}=={oldest}.0\n" in (ROOT / "Makefile").read_text()
