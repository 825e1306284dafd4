"""With optimizer state in only some replicas, a job trains exactly as one plain process would."""

import pickle
import random
from collections import Counter, defaultdict

import pytest

from ntp.config.settings import STEP_PHASES
from ntp.layout import ranges
from tests.support import order
from tests.support.launching import inject, restores, shape
from tests.support.parity import Case, llama

soak = pytest.mark.soak
SMALL_PIECES = ["sync.bucket_bytes=500", "reshard.chunk_bytes=1500", "layout.min_tp=1"]
TWO, UNSAVED = "layout.state_copies=2", ["snapshot.every=0", "checkpoint.every=0"]


def checked(case, *settings, faults):
    run = case.check(*SMALL_PIECES, *settings, faults=faults, setup=order.install)
    order.assert_one_order()
    return run


def copies(run, step):
    """The counts of workers that hold each unit of the MLPs' first moments."""
    holders = defaultdict(Counter)
    for path in run.dir.glob(f"state-{step}-*"):
        for (name, key), (_, cut, _) in pickle.loads(path.read_bytes())["tensors"].items():
            if key == "exp_avg" and "down_proj.weight" in name:
                holders[name].update(ranges.members(cut[0]))
    return {count for units in holders.values() for count in units.values()}


def test_a_kill_before_the_new_weights_arrive_and_a_return():
    case = Case(llama(6, 2, layers=2), steps=4, micro_batch=1, regrown_by=(3,))
    faults = inject((2, 1, "refresh"))
    run = checked(case, *shape(3, 2), TWO, *UNSAVED, "audit.every=1", faults, faults=1)
    assert run.degrees == [(2, 2, 2), (2, 1, 2), (2, 2, 2)] and not restores(run)
    assert [copies(run, step) for step in range(4)] == [{2}] * 4


@soak
@pytest.mark.parametrize("seed", range(60))
def test_seeded_layouts_and_kills(seed):
    draw = random.Random(seed)
    replicas, tp, stages = draw.choice([(3, 2, 1), (3, 3, 1), (4, 2, 1), (3, 2, 2), (4, 1, 2)])
    workers = replicas * tp * stages
    victims = draw.sample(range(workers), 3)
    phases = [*STEP_PHASES, "refresh", "transfer", "groups"]
    kills = [(worker, 1 + draw.randrange(3), draw.choice(phases)) for worker in victims]
    kills[0] = victims[0], 1, draw.choice(STEP_PHASES)
    case = Case(
        llama(6, draw.choice([1, 2, 6]), layers=2, checkpointing=seed % 2),
        steps=6,
        global_batch=draw.randint(replicas, 9),
        micro_batch=draw.randint(1, 2),
        by_run=draw.random() < 0.5,
    )
    speeds = [draw.choice([1] * 8 + [0.5]) for _ in range(workers)] if seed % 3 == 0 else []
    settings = [
        *(*shape(replicas, tp, stages), inject(*kills), "snapshot.every=1", "audit.every=1"),
        f"layout.state_copies={draw.choice([1, 2, 2, 2, 3])}",
        f"reshard.mode={draw.choice(['overlapped', 'overlapped', 'blocking'])}",
        f"recovery.rejoin_after_s={draw.choice([0, 0, 'null']) if tp > 1 else 0}",
        f"layout.speeds={speeds}",
    ]
    run = case.run(*SMALL_PIECES, *settings, setup=order.install)
    assert run.code == 0 and run.events("fault") and not run.events("corruption"), run.output
    case.compare(run)
    order.assert_one_order()
