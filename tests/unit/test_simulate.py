"""`ntp simulate`: its times against plain sums, and its fleet against the whole controller."""

import json
import math
import random
from dataclasses import astuple, replace
from itertools import islice
from pathlib import Path

import pytest

from ntp.cli import plan, simulate
from ntp.cli.main import main
from ntp.config.hardware import PowerConfig
from ntp.config.settings import BatchConfig, CheckpointConfig, Config, LayoutConfig
from ntp.errors import UsageError
from ntp.layout.samples import ReplicaTime, deal
from ntp.layout.units import Space
from ntp.outages.sources import Outage, at_rate
from ntp.sim.catalogue import MODELS
from ntp.sim.census import Census
from ntp.sim.cluster import PRESETS
from ntp.sim.decisions import Decisions, deal_by_kind
from ntp.sim.ideal_workers import IdealWorkers
from ntp.sim.models import Model
from ntp.sim.replay import replay
from ntp.sim.simulator import Simulator
from ntp.sim.spec import POLICIES, Change, Costs, JobSpec
from ntp.sim.study import interval

SPACES = (Space("replicated", 1, 0), Space("heads", 12, 100))  # degree 3 of 4 costs 4/3
COSTS = Costs(step_s=1, restart_s=20, stall_s=2, regrow_s=1)
SMALL = ["h100", "--model", "tiny", "--gpus", "256", "--step-s", "2", "--runs", "4"]


def config(replicas=2, tp=4, spares=0, policy="keep", power=1.3, stages=1):
    return Config(
        layout=LayoutConfig(replicas, tp, spares=spares, stages=stages),
        batch=BatchConfig(policy),
        checkpoint=CheckpointConfig(every=25),
        power=PowerConfig(max_ratio=power, budget_ratio=power),
    )


def run(policy, outages, settings=None, costs=COSTS, **options):
    outcome = replay(settings or config(), SPACES, 14, costs, outages, policy, **options)
    assert outcome.productive_s + sum(outcome.badput_s.values()) == pytest.approx(outcome.wall_s)
    return outcome


def lost(outcome):
    return pytest.approx({cause: s for cause, s in outcome.badput_s.items() if s > 1e-6})


def simulated(capsys, *words):
    main(["simulate", *words, "--json"])
    return json.loads(capsys.readouterr().out)


def means(case, key="effective_goodput"):
    return [case["policies"][policy][key]["mean"] for policy in POLICIES]


def test_each_policy_on_one_outage():
    outage = [Outage(30.5, 40, (5,))]
    # 8 and 6 samples take 8/7 s. The 34th such step is under way at the return.
    ntp = run("ntp", outage, steps=100)
    assert lost(ntp) == {"repeated": 0.5, "recovery": 3}
    assert (ntp.steps, ntp.wall_s) == (100, pytest.approx(66 + 34 * 8 / 7 + 3.5))
    assert ntp.effective_goodput == pytest.approx(100 / ntp.wall_s)
    assert run("drop", outage, steps=100).wall_s == pytest.approx(80 + 20 * 2 + 3.5)
    smaller = run("restart", outage, steps=100)
    assert lost(smaller) == {"repeated": 5.5, "recovery": 20}
    assert smaller.productive_s == 25 + 75 * 2
    waiting = run("restart", outage, steps=100, waits=True)
    assert lost(waiting) == {"repeated": 5.5, "downtime": 40, "recovery": 20}
    assert (waiting.productive_s, waiting.goodput) == (100, pytest.approx(100 / 165.5))


def test_a_boost_gives_what_its_power_buys():
    def last_rate(power):
        return run("boost", [Outage(0, None, (5,))], config(power=power), steps=50).rates[-1][1]

    assert last_rate(2) == pytest.approx(1)
    assert last_rate(1.45) == pytest.approx(1.45**0.63 * 3 / 4)
    assert last_rate(1) == pytest.approx(7 / 8)


def test_spares_saves_and_brief_outages():
    costs = replace(COSTS, save_s=5, startup_s=7, fixed_s=0.3, join_s=4)
    spared = run(
        "ntp", [Outage(13, 9, (0,)), Outage(50, 9, (0,))], config(spares=1), costs, steps=50
    )
    assert lost(spared) == {"startup": 7, "checkpoint": 10, "recovery": 2}
    assert (spared.halts, spared.productive_s) == (1, 50)
    brief = run("restart", [Outage(25, 0, (0,))], steps=50)
    assert (brief.productive_s, brief.wall_s) == (50, 70)
    assert run("drop", [Outage(0, None, (0,))], costs=costs, steps=10).productive_s == 17


def test_a_job_that_loses_every_copy_goes_back():
    column = run("ntp", [Outage(37, 0, (1, 5))], steps=50)
    assert column.badput_s["repeated"] == pytest.approx(7)  # to the snapshot
    everyone = run("ntp", [Outage(37, 100, tuple(range(8)))], steps=50)
    assert lost(everyone) == {"repeated": 12, "downtime": 100, "recovery": 20}
    assert run("ntp", [Outage(37, None, tuple(range(8)))], steps=50).steps == 25


def test_replay_refuses_bad_input():
    with pytest.raises(UsageError, match="workers from 0 to 7"):
        run("ntp", [Outage(1, 1, (8,))], steps=5)
    with pytest.raises(UsageError, match="span_s or steps"):
        run("ntp", [])
    with pytest.raises(UsageError, match="one of restart"):
        run("pray", [], steps=5)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("batch_policy", "spares"), [("keep", 0), ("shrink", 0), ("shrink", 1)])
def test_the_fleet_decides_as_the_whole_controller_does(policy, batch_policy, spares):
    """After each of many losses and returns, down to parked replicas."""
    settings = config(3, 6, 3 * spares, batch_policy)
    job = JobSpec(settings, Model(60, 16, 1, 16, 16, 60).spaces(6), 24, COSTS)
    whole, fleet = IdealWorkers(job, policy, 6 + spares), Census(Decisions(job), policy)
    draw, down, degrees = random.Random(1), set(), set()
    for turn in range(80):
        worker = draw.randrange(2 * (6 + spares))  # the third replica keeps a copy
        if down and draw.random() < (0 if turn < 40 else 0.9):
            worker = draw.choice(sorted(down))
        act = "admit" if worker in down else "lose"
        down ^= {worker}
        changes = [getattr(engine, act)([worker]) for engine in (whole, fleet)]
        while whole.watching:
            whole.stepped()
        assert fleet.pace.whole == whole.pace.whole
        rates = [engine.pace.samples / engine.pace.time for engine in (whole, fleet)]
        slack = 0.015 if policy == "boost" else 0  # a gain that the controller does not pause for
        assert -1e-9 < rates[1] / rates[0] - 1 < slack + 1e-9, (turn, sorted(down))
        assert spares or changes[0] == changes[1]
        degrees.update(whole.record.layout.degrees)
    assert degrees == ({0, 6} if policy in ("restart", "drop") else {0, 3, 4, 5, 6})


@pytest.mark.parametrize(
    ("policy", "gap"), [("restart", 0.002), ("drop", 0.002), ("ntp", 0.002), ("boost", 0.01)]
)
def test_the_fleets_goodput_with_shared_kv_heads(policy, gap):
    job = JobSpec(config(3, 6), Model(60, 16, 1, 16, 2, 60).spaces(6), 24, COSTS)
    outages = at_rate(18, 4000, 20, [(0.7, 400), (0.3, 20)])
    whole, fleet = (
        Simulator(job, engine, policy).run(outages, 4000, math.inf)
        for engine in (IdealWorkers(job, policy, 6), Census(Decisions(job), policy))
    )
    assert fleet.halts == whole.halts >= 8
    assert fleet.effective_goodput == pytest.approx(whole.effective_goodput, abs=gap)


def test_the_fleet_knows_who_trains_and_who_has_the_last_copy():
    job = JobSpec(config(spares=2, policy="shrink"), SPACES, 14, COSTS)
    script = [
        ("lose", [0], Change(halted=True)),
        ("admit", [0], Change()),  # as the spare
        ("lose", [0], Change()),
        ("admit", [0], Change()),
        ("lose", [0], Change()),
        ("lose", [4], Change(halted=True)),
        ("admit", [0], Change(paused=True)),
        ("lose", [1, 6], Change(halted=True, restored=True)),
    ]
    for engine in (IdealWorkers(job, "ntp", 5), Census(Decisions(job), "ntp")):
        for act, workers, change in script:
            assert getattr(engine, act)(workers) == change, (engine, act, workers)


@pytest.mark.parametrize("batch_policy", ["keep", "shrink"])
def test_boosted_replicas_of_a_large_job_get_their_samples_back(batch_policy):
    job = JobSpec(config(32, policy=batch_policy, power=2), SPACES, 256, COSTS)
    whole = IdealWorkers(job, "boost", 4)
    for worker in range(0, 32, 4):
        whole.lose([worker])
        while whole.watching:
            whole.stepped()
        assert (whole.pace.samples, whole.pace.time) == (256, pytest.approx(1))


def test_dealing_by_kind_is_the_planners_deal():
    draw = random.Random(0)
    for _ in range(300):
        stages, sizes = draw.randint(1, 8), [draw.randint(1, 30) for _ in range(draw.randint(1, 4))]
        paces = [ReplicaTime.of([draw.uniform(1, 2) for _ in range(stages)]) for _ in sizes]
        batch = draw.randint(1, 2000)
        listed = [pace for pace, n in zip(paces, sizes, strict=True) for _ in range(n)]
        counts = iter(deal(batch, listed, "keep"))
        assert deal_by_kind(batch, paces, sizes) == [max(islice(counts, n)) for n in sizes]


def staged(replicas, work, batch_policy="shrink", spares=0, replicated=0):
    """A job of degree 4, with 8 samples a replica."""
    heads = (replace(SPACES[1], stages=(stage,)) for stage in range(len(work)))
    spaces = (replace(SPACES[0], item_params=replicated), *heads)
    settings = config(replicas, 4, spares * replicas * len(work), batch_policy, stages=len(work))
    return JobSpec(settings, spaces, 8 * replicas, COSTS, work=work)


@pytest.mark.parametrize(
    ("policy", "batch_policy", "spares"),
    [("drop", "keep", 0), ("ntp", "keep", 0), ("ntp", "shrink", 0), ("ntp", "shrink", 1)],
)
def test_the_fleet_packs_stages_as_the_whole_controller_does(policy, batch_policy, spares):
    """Replicated weights keep replicas from ending at once: the planner breaks such ties by id."""
    job, domain = staged(3, (0.8, 1.0), batch_policy, spares, replicated=7), 4 + spares
    whole, fleet = IdealWorkers(job, policy, domain), Census(Decisions(job), policy)
    # Of stage 0 in the first two replicas and stage 1 in the last two, so that copies are left.
    workers = [w for group in (0, 2, 3, 5) for w in range(group * domain, (group + 1) * domain)]
    random.Random(2).shuffle(workers)
    moved = False
    for act, worker in [(act, w) for act in ("lose", "admit") for w in workers[:-3]]:
        for engine in (whole, fleet):
            getattr(engine, act)([worker])
        assert astuple(fleet.pace) == pytest.approx(astuple(whole.pace)), (act, worker)
        moved |= any(group.origin is not None for group in whole.record.layout.groups)
    assert moved


def test_a_boost_in_a_quicker_stage_keeps_the_bubble_as_it_was():
    job = staged(2, (0.8, 1.0))
    job.config.power = PowerConfig(max_ratio=2, budget_ratio=2)
    whole, fleet = IdealWorkers(job, "boost", 4), Census(Decisions(job), "boost")
    for engine in (whole, fleet):
        engine.lose([0])
    while whole.watching:
        whole.stepped()
    assert astuple(fleet.pace) == pytest.approx((16, 1, 1)) == astuple(whole.pace)


def test_groups_swap_only_within_a_stage_and_spare_domains_fill_in():
    decisions = Decisions(staged(4, (1.0,) * 3))

    def pace(policy, domains, spare_domains=0):
        fleet = Census(decisions, policy, spare_domains)
        fleet.lose([4 * domain for domain in domains])
        return fleet.pace.samples, fleet.pace.time

    assert [pace("drop", [0, 4, 11]), pace("drop", [0, 3, 6])] == [(24, 1), (8, 1)]
    assert [pace("drop", [0, 5], spares)[0] for spares in (1, 2, 3)] == [24, 24, 32]
    # 5 samples and a bubble of 2, at 4/3 each, fit into a healthy replica's 8 and 2.
    assert pace("ntp", [0, 4, 11]) == (29, 1)
    assert pace("ntp", [0, 4, 11], 3) == (32, 1)
    assert Census(decisions, "ntp").lose([0, 12, 24, 36]).restored
    assert not Census(decisions, "ntp").lose([0, 4, 8, 12]).restored


def test_a_step_has_the_bubble():
    cluster = replace(PRESETS["h100"], model="small", gpus=64)
    one, two = (replace(cluster, stages=stages).job().costs.step_s for stages in (1, 2))
    assert two / one == pytest.approx((8 + 1) / 8 / 2, rel=0.01)


def test_dropping_loses_the_replicas_that_chance_says(capsys):
    free = ["--stall-s", "0", "--save-s", "0", "--restart-s", "0"]
    result = simulated(
        capsys, *SMALL, *free, "--down", "0", "2%", "--repair-h", "24", "--runs", "12"
    )
    healthy, case = result["cases"]
    assert result["simulated"] and not result["projection"]
    assert means(healthy) == [1, 1, 1, 1]
    assert case["down"] == pytest.approx(0.02, rel=0.1)
    drop = case["policies"]["drop"]["effective_goodput"]
    assert drop["low"] < 0.98**8 < drop["high"] < drop["low"] + 0.03
    assert means(case)[:3] == sorted(means(case)[:3])
    for summary in case["policies"].values():
        assert sum(summary["lost"].values()) == pytest.approx(
            1 - summary["effective_goodput"]["mean"]
        )


def test_a_job_that_restarts_saves_at_youngs_interval(capsys):
    Path("t.csv").write_text("start_h,duration_h,worker\n6,1,3\n12,1,9\n")
    (case,) = simulated(capsys, *SMALL, "--trace", "t.csv", "--days", "1", "--save-s", "6")["cases"]
    assert [summary["checkpoint_every"] for summary in case["policies"].values()] == [
        360,
        *[500] * 3,
    ]


def test_a_seed_fixes_the_result(capsys):
    first, again, other = (simulated(capsys, *SMALL, "--rate", "0.005", "--seed", s) for s in "112")
    assert first == again != other


def test_a_trace_spares_and_plots(capsys):
    Path("t.csv").write_text("start_h;duration_h;node\n6;12;3\n")
    words = [*SMALL, "--trace", "t.csv", "--days", "1", "--save-s", "0", "--runs", "2"]
    none, one = simulated(capsys, *words, "--spare-domains", "0", "1", "--plot", "a.svg")["cases"]
    assert means(none, "throughput")[2] == pytest.approx(1 - 0.5 / 32, abs=1e-4)
    assert means(one, "throughput") == [1, 1, 1, 1]
    assert means(one, "per_gpu_owned")[2] == pytest.approx(means(one)[2] * 32 / 33)
    assert "<!-- spare domains -->" in Path("a.svg").read_text()
    main(["simulate", *words, "--stages", "2", "--runs", "1"])
    text = capsys.readouterr().out
    assert text.startswith("Simulated") and "in 2 stages with a bubble of 12%" in text


def test_intervals_cover_the_mean_as_often_as_they_claim():
    draw = random.Random(0)
    for count in (3, 8):
        found = [interval([draw.gauss(0.5, 0.01) for _ in range(count)]) for _ in range(2000)]
        assert sum(i["low"] < 0.5 < i["high"] for i in found) == pytest.approx(1900, abs=30)


def test_every_preset_fits_and_is_in_the_help():
    for cluster in PRESETS.values():
        assert 0.1 < cluster.job().costs.step_s < 60
    assert f"presets: {', '.join(PRESETS)}\n" in simulate._EPILOG
    assert f"models: {', '.join(MODELS)}\n" in plan._EPILOG


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("h900", "no preset h900"),
        ("h100 --spares 1", "need a domain of 9"),
        ("h100 --gpus 7", "--gpus 7 is not valid"),
        ("h100 --model llama3-70b", "It fits one GPU short with --stages 4."),
        ("h100 --stages 33", "--stages 33 is not valid"),
        ("h100 --days nan", "--days nan is not valid"),
        ("h100 --down 4", "--down 4.0 is not valid"),
        ("h100 --rate 900", "Change the rate"),
        ("h100 --rate 1 2 --spare-domains 0 1", "but not both"),
        ("h100 --plot a.doc", "must be a .png"),
        ("h100 --trace absent.csv", "Cannot read the trace"),
        ("h100 --trace spot.csv --days 3", "covers only"),
    ],
)
def test_bad_flags(capsys, words, complaint):
    Path("spot.csv").write_text("0,add,a\n9000,remove,a\n")
    with pytest.raises(SystemExit, match="2"):
        main(["simulate", *words.split()])
    assert complaint in capsys.readouterr().err
