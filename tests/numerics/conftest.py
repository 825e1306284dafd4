import pytest

from tests.support.parity import Case


@pytest.fixture(autouse=True)
def _no_saving(monkeypatch):
    """Nothing here would read a snapshot or a checkpoint back. tests/jobs does."""
    monkeypatch.setattr(Case, "usual", ("snapshot.every=0", "checkpoint.every=0"))
