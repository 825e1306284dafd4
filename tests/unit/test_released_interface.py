"""Each release's names, arguments, settings, flags and report keys must stay."""

import json

import pytest

from tests.support.interface import interface
from tests.support.launching import ROOT


@pytest.mark.parametrize(
    "stored", sorted(ROOT.glob("tests/stored/interface-*")), ids=lambda path: path.name
)
def test_a_released_interface_is_kept(stored):
    released, present = json.loads((stored / "interface.json").read_text()), interface()
    assert [name for name in released if name not in present] == []
    changed = {name: set(facts) - set(present[name]) for name, facts in released.items()}
    assert {name: facts for name, facts in changed.items() if facts} == {}
