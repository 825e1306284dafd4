"""A small job's goodput on given faults, from its measured costs and the whole controller."""

import math
from collections.abc import Sequence

from ntp.config.rules import require, require_choice, require_positive
from ntp.config.settings import Config, check_batch
from ntp.errors import UsageError
from ntp.layout.units import Space
from ntp.outages.sources import Outage
from ntp.sim.ideal_workers import IdealWorkers
from ntp.sim.simulator import Outcome, Simulator
from ntp.sim.spec import POLICIES, Costs, JobSpec


def replay(
    config: Config,
    spaces: Sequence[Space],
    global_batch: int,
    costs: Costs,
    outages: Sequence[Outage],
    policy: str,
    *,
    span_s: float = math.inf,
    steps: int | None = None,
    domain: int | None = None,
    waits: bool = False,
    work: Sequence[float] = (),
) -> Outcome:
    """Runs for `span_s` or `steps`, whichever ends first, or until it has stopped for good.

    `config` is the job's own; `policy` sets `layout.min_tp` and whether boosts are granted. For a
    model's `spaces` and its stages' `work`, see `ntp.sim.models.Model`. Workers share one host, or
    have `domain` each.

    Under `restart` the job starts again on the whole replicas that it has, and takes the others
    back at a later restart; with `waits`, it starts only when all are whole.
    """
    config.validate()
    shape = config.layout
    require_choice("policy", policy, POLICIES)
    check_batch(global_batch, 1, shape.replicas)
    require_positive("span_s or steps", min(span_s, math.inf if steps is None else steps))
    for name, value in vars(costs).items():
        require(0 <= value < math.inf, f"costs.{name}", value, "0 or more")
    require(costs.fixed_s < costs.step_s, "costs.step_s", costs.step_s, "above costs.fixed_s")
    for outage in outages:
        if not (outage.workers and 0 <= min(outage.workers) <= max(outage.workers) < shape.workers):
            raise UsageError(f"{outage} must name workers from 0 to {shape.workers - 1}.")
    job = JobSpec(config, tuple(spaces), global_batch, costs, work=tuple(work))
    engine = IdealWorkers(job, policy, domain or shape.workers)
    simulator = Simulator(job, engine, policy, shape.replicas if waits else 1)
    return simulator.run(outages, span_s, math.inf if steps is None else steps)
