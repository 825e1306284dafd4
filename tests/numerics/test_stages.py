"""With pipeline stages, the model trains exactly as one unsharded process would."""

import pytest

from tests.support import families
from tests.support.launching import inject, shape
from tests.support.parity import Case, llama


@pytest.mark.parametrize("by_run", [False, True])
def test_thin(by_run):
    case = Case(
        llama(layers=4), steps=4, global_batch=8, micro_batch=1, regrown_by=(3,), by_run=by_run
    )
    run = case.check(*shape(2, 2, 3), inject((3, 1, "backward")), "sync.bucket_bytes=500", faults=1)
    print(run.stage_degrees)


@pytest.mark.parametrize("family", families.OPTIONS)
def test_families(family):
    case = Case(families.builder(family, num_hidden_layers=2), steps=2, micro_batch=1)
    case.check(*shape(1, 2, 2), faults=0)
