"""A run as Prometheus metrics. What a restore takes back is a gauge, and not a counter."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ntp.goodput.account import Account, Live
from ntp.goodput.reader import finite


def registry(live: Live[Any]) -> CollectorRegistry:
    made = CollectorRegistry()
    made.register(_Run(live))
    return made


class _Run(Collector):
    def __init__(self, live: Live[Any]) -> None:
        self._live = live

    def collect(self) -> Iterator[Metric]:
        with self._live.latest() as account:
            run, rows = account.name.encode(errors="replace").decode(), list(_rows(account))
        for name, meaning, value in rows:
            name, *labels = name.replace(" by ", " ").split()
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"ntp_{name}", meaning, labels=["run", *labels])
            for key, amount in value.items() if labels else [((), value)]:
                if finite(amount) is not None:
                    keys = key if isinstance(key, tuple) else (key,)
                    family.add_metric([run, *map(str, keys)], amount)
            yield family


def _rows(account: Account) -> Iterator[tuple[str, str, Any]]:
    figures, ledger, workers = account.figures(), account.ledger, account.workers
    step, ending = account.last_step, ledger.ending
    yield "exit_code", "Of a job that has ended.", ending and ending["exit_code"]
    yield "running", "1 while the job runs.", int(bool(account.running and ledger.began))
    yield "wall_seconds", "Time accounted for, since the first launch.", figures["wall_s"]
    yield "productive_seconds", "Time in steps that stand.", figures["productive_s"]
    yield "badput_seconds by cause", "The rest of the time.", figures["badput_s"]
    yield "goodput_ratio", "Productive time over wall time.", figures["goodput"]
    yield "effective_goodput_ratio", "Of the healthy rate.", figures["effective_goodput"]
    yield "mfu_ratio", "Model FLOPs over the GPUs' dense bf16 peak.", figures["mfu"]
    yield "tokens", "Of the steps that stand.", figures["tokens"]
    yield "healthy_tokens_per_second", "The healthy rate.", figures["healthy_tokens_per_s"]
    yield "step", "The index of the latest commit.", step.get("step")
    yield "loss", "Of the latest commit.", step.get("loss")
    yield "grad_norm", "Of the latest commit, before clipping.", step.get("grad_norm")
    yield "last_commit_timestamp_seconds", "Of the latest commit.", step.get("time")
    yield "last_checkpoint_timestamp_seconds", "When it became durable.", account.saved_at
    yield "incidents_total", "Changes of layout, and restarts.", len(ledger.incidents_so_far())
    yield "failures_total", "Of workers, also while joining.", len(account.failures.all)
    yield "lost_steps_total", "Committed steps that were undone.", figures["lost_steps"]
    yield "skipped_steps_total", "Commits that made no update.", figures["skipped_steps"]
    yield "healthy_degree", "layout.tp.", workers.tp
    yield "replica_degree by replica", "0 if it is parked.", dict(enumerate(ledger.degrees or ()))
    if ledger.stage_degrees:
        rows = enumerate(ledger.stage_degrees)
        each = {(replica, stage): x for replica, row in rows for stage, x in enumerate(row)}
        yield "stage_degree by replica stage", "0 if its replica is parked.", each
    yield "workers by state", "How many are in each state.", workers.counts(account.vanished)
    boost_w = {str(workers.simulated).lower(): workers.boost_w * (not account.vanished)}
    yield "boost_watts by simulated", "Power limits above the usual, as read back.", boost_w
    drawn = workers.draw_w and not account.vanished
    yield "power_watts", "Drawn by all GPUs.", workers.power_w if drawn else None
    yield "energy_joules_total", "Used by all GPUs.", figures["energy_j"]
