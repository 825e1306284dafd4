"""The JSON, the text, the metrics, `ntp status` and the page's data, against one oracle."""

import json
from collections import Counter

import pytest
from pytest import approx

from ntp.cli import operate
from ntp.decoding import json_line
from ntp.goodput import metrics, text
from ntp.goodput.account import Account, Live, report
from ntp.goodput.lines import LineParser
from ntp.goodput.view import Viewer
from ntp.sim.what_if import estimate
from tests.support.histories import RandomRun
from tests.support.views import Shown

SEEDS = [*range(17), 92, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(100, 480))]
WORDS = {"killed": "not running", "at a loss": "not running"}


@pytest.mark.parametrize("seed", SEEDS)
def test_every_report_tells_what_happened(seed):
    with RandomRun(seed).played() as run:
        found, live = report(run.dir, estimate), Live(Viewer, run.path)
        check_json(run, found)
        check_metrics(run, live)
        with live.latest() as viewer:
            check_text(run, text.render(viewer, estimate))
            check_view(run, Shown(viewer.view(estimate)))
    each = [incident["slowdown_s"] for incident in found["incidents"]]
    assert sum(each) >= found["slowdown_s"] - 1e-6  # more, where a stretch was faster by chance
    if run.ending != "running":  # or it would ask the job's store
        assert operate.status(run.dir) == {"running": False, **(found["end"] or {})}


def check_json(run, found):
    standing = run.standing()
    assert found["corrupt_lines"] == [] and found["running"] == (run.ending == "running")
    assert (found["steps"], found["lost_steps"]) == (len(standing), len(run.steps) - len(standing))
    assert found["tokens"] == sum(step["tokens"] for step in standing)
    assert found["skipped_steps"] == sum(step["skipped"] for step in run.steps)
    assert found["productive_s"] == approx(sum(step["productive_s"] for step in standing))
    assert found["badput_s"]["downtime"] == approx(run.downtime_s)
    assert found["badput_s"]["data"] == approx(0.01 * len(run.steps))
    assert found["wall_s"] == approx(
        run.now - run.began, abs=1.0 * (run.ending == "at a loss") + 1e-3
    )
    assert (len(found["incidents"]), found["launches"]) == (run.incidents, run.launches)
    assert {x.pop("worker"): x for x in json.loads(json.dumps(found["workers"]))} == {
        worker: {
            **{"failures": len(own), "out_s": approx(run.out_s[worker], abs=1e-3)},
            **{"state": run.final_state(worker), "host": own[-1][1], "uuid": own[-1][2]},
            "causes": Counter(cause for cause, _, _ in own),
        }
        for worker, own in run.failures.items()
    }


def check_metrics(run, live):
    samples = (sample for family in metrics.registry(live).collect() for sample in family.samples)
    values = {(x.name, *(x.labels[k] for k in x.labels if k != "run")): x.value for x in samples}
    states = {key[1]: count for key, count in values.items() if key[0] == "ntp_workers" and count}
    assert states == Counter(map(run.final_state, range(run.size)))
    assert values["ntp_running",] == (run.ending == "running")
    assert values["ntp_boost_watts", "false"] == 150 * len(run.boosted)
    assert values["ntp_incidents_total",] == run.incidents
    assert values["ntp_failures_total",] == sum(map(len, run.failures.values()))


def check_text(run, rendered):
    lines = [" ".join(line.split()) for line in rendered.splitlines()]
    assert lines[0].endswith(f"; {WORDS.get(run.ending, run.ending)}")
    assert f" {len(run.standing()):,} steps " in lines[0] and f"{run.incidents} incidents" in lines
    worker = min(run.failures, key=lambda w: (-len(run.failures[w]), -run.out_s[w], w))
    worst = lines[
        next(i for i, x in enumerate(lines) if x.startswith("worker failures")) + 1
    ].split()
    assert worst[:2] == [str(worker), str(len(run.failures[worker]))]
    assert worst[4] == run.final_state(worker)


def check_view(run, shown):
    assert shown.view["condition"][0] == WORDS.get(run.ending, run.ending)
    steps, every = shown.tables["steps"], list(enumerate(run.steps))
    assert steps["at"] == approx([step["time"] - run.began for step in run.steps], abs=1e-3)
    assert steps["loss"] == approx([step["loss"] for step in run.steps], rel=2e-5)
    assert all(steps[key] == [step[key] for step in run.steps] for key in ("step", "tokens"))
    assert shown.undone() == {row for row, step in every if step["undone"]}
    assert shown.tables["skipped"]["row"] == [row for row, step in every if step["skipped"]]
    logged = {row: step["metrics"]["accuracy"] for row, step in every if "metrics" in step}
    assert dict(shown.rows("m0")) == approx(logged, rel=2e-5)
    for time, watts in run.boosts:
        assert shown.level("boost_w", time - run.began) == watts

    for worker, _, number in run.losses:
        incident = shown.incidents[number]
        assert incident["workers"] == [worker] and incident["kind"] != "pause"
        assert shown.grid(*incident["moment"][:2]).states[worker] == "lost"
    grid, seats = shown.grid(), [worker for group in run.groups for worker in group]
    assert sorted(grid.places) == list(range(run.size))
    assert all(seat in (None, worker) for seat, worker in zip(seats, grid.places, strict=False))
    assert grid.degrees == [run.tp - group.count(None) for group in run.groups]
    if not shown.view["vanished"]:  # then the page's script says "stopped"
        assert grid.states == list(map(run.final_state, range(run.size)))
    for grouping, column in ("host", 1), ("GPU", 2):
        counts = Counter(failure[column] for own in run.failures.values() for failure in own)
        assert {row["name"]: len(row["of"]) for row in shown.hardware[grouping]} == counts
        total_s = sum(row["out_s"] for row in shown.hardware[grouping])
        assert total_s == approx(run.out_s.total(), abs=1e-3)


@pytest.mark.parametrize("seed", [*SEEDS[:4], *SEEDS[18:120]])
def test_however_it_is_read(seed):
    """In runs of steps or one by one; and by a page that follows it, or that opens at its end."""
    with RandomRun(seed).played(12) as run:
        whole, parser = run.path.read_bytes(), LineParser()
        for line in whole.splitlines(keepends=True):
            assert parser.parse(line) == json_line(line)
        singly, at_once = Account(run.path, lambda event: None), Viewer(run.path)
        for account in singly, at_once:
            account.update()
        one, other = singly.figures(), at_once.figures()
        assert one.pop("badput_s") == approx(other.pop("badput_s"), abs=1e-4)
        assert one.pop("end") == other.pop("end") and one == approx(other, abs=1e-4)

        following = Viewer(run.path)
        shown = Shown(following.view())
        for size in (*sorted(run.rng.sample(range(len(whole)), 25)), len(whole)):
            run.path.write_bytes(whole[:size])
            following.update()
            shown.take(following.view(has=shown.view["has"]))
        opened = Shown(at_once.view())
    for part in "tables", "incidents", "launches", "devices", "hardware":
        assert json.dumps(vars(shown)[part], sort_keys=True) == json.dumps(
            vars(opened)[part], sort_keys=True
        )
