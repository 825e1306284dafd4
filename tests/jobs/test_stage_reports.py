"""What the trainer, the reports, the sinks and `ntp experiment` make of pipeline stages."""

import json
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
from prometheus_client import generate_latest
from pytest import approx

from ntp.cli import operate
from ntp.config.loading import resolve
from ntp.errors import UsageError
from ntp.experiment.trial import Setup, Trial
from ntp.goodput import metrics, text, words
from ntp.goodput.account import Account, Live, report
from ntp.goodput.tracking import Tracker
from ntp.goodput.view import Viewer
from ntp.recipe.trainer import Recipe
from tests.support.launching import ROOT, command, inject, shape
from tests.support.logs import Log
from tests.support.views import Shown


def packed():
    """2 x 3 x 4. Workers 9 and 14 are lost, and the group of worker 9 joins replica 1."""
    log = Log(2, 4, stages=3).start().steps(5).kill(9).steps(5)
    return log.swap(2, 0, 1).kill(14).steps(5)


def read(kind, log):
    account = kind(log.path)
    account.read()
    assert account.reader.problems() == []
    return account


def test_the_trainer_loses_a_worker_of_its_last_stage():
    sizes = ["model.dtype=float64", "model.hidden=16", "model.heads=2", "model.kv_heads=2"]
    loop = ["train.steps=4", "train.global_batch=4", "train.micro_batch=1", "data.seq_len=8"]
    Path("text").write_text("Stages pass activations on. " * 20)
    settings = [*shape(1, 2, 2), *sizes, *loop, "data.path=text", "train.verify=true"]
    settings += ["run.dir=run", "run.device=cpu", "snapshot.every=1", inject((3, 2, "forward"))]
    run = command("-m", "ntp", "train", *settings, "recovery.rejoin_after_s=null").succeeded(1)
    for line in "1 replica x 2 stages x 2 workers", "degrees 2/2 -> 2/1;", "  degrees 2/1":
        assert line in run.output
    found = report(run.dir)
    assert found["incidents"][0]["stage_degrees"] == [[2, 1]] and not found["corrupt_lines"]
    assert found["gpu_hours"] == approx(4 * found["wall_s"] / 3600)


@pytest.mark.parametrize("model", ["model.layers=3", "model.name=hf"])
@pytest.mark.parametrize(
    "cut", [["layout.stages=4"], ["layout.stages=2", "layout.stage_layers=[2,2]"]]
)
def test_a_cut_that_cannot_be_made_is_refused_before_workers_start(model, cut):
    Path("hf").mkdir()
    Path("hf/config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 3}))
    key = cut[-1].partition("=")[0]
    with pytest.raises(UsageError, match=f"^{key}=.* has 3 layers"):
        Recipe().configure([model, *cut])


def test_every_stages_workers_count_towards_capacity():
    log = Log(2, 4, spares=1, gpu="H100", stages=3).start(startup=0)
    log.write("model", token_flops=989e9, position_flops=0).steps(10, tokens=10_000)
    found = log.end(0).report()
    assert (found["gpu_hours"], found["mfu"]) == approx((25 * 10 / 3600, 10 / 25))
    assert read(Account, log).workers.counts()["healthy"] == 24


def test_a_launch_with_no_healthy_step_borrows_the_rate_of_a_worker():
    log = Log(2, 4).start(startup=0).steps(10, tokens=800).end(0)
    log.stages = 2
    found = log.start(startup=0, step=10).kill(5, 0, after=0).steps(5, tokens=1200).report()
    assert found["healthy_tokens_per_s"] == approx(1600)
    assert "4,4 -> 4/3,4/4" in text.render(read(Account, log))
    shown = Shown(read(Viewer, log).view())
    assert (shown.grid(0).degrees, shown.grid(1).degrees) == ([4, 4], [4, 3, 4, 4])


def test_an_incident_names_the_stage():
    found = (log := packed()).report()
    assert found["incidents"][1]["stage_degrees_before"] == [[4, 4, 3], [4, 4, 4]]
    assert "4/4/3,4/4/4 -> 4/4/4,3/4/3" in text.render(read(Account, log))
    assert words.degrees([8] * 4 + [7], [[8] * 4] * 4 + [[8, 8, 7, 8]]) == "8/8/8/8 (x4),8/8/7/8"


def test_one_stage_reads_as_a_log_that_names_none():
    log = Log().start().steps(3).kill(1).steps(3).end()
    before = log.report(), generate_latest(metrics.registry(Live(Account, log.path)))
    events = list(map(json.loads, log.path.read_text().splitlines()))
    events[0]["config"]["layout"]["stages"] = 1
    for event in events:
        event |= {"stage_degrees": [[x] for x in event["degrees"]]} if "degrees" in event else {}
    log.path.write_text("\n".join(map(json.dumps, events)))
    assert (log.report(), generate_latest(metrics.registry(Live(Account, log.path)))) == before
    assert "stage" not in str(before)


def test_a_lost_host_is_shown_in_the_replica_that_is_parked():
    log = Log(2, 2, stages=2).start().steps(2).lose(0).lose(1).lose(6).lose(7)
    nobody = {"degrees": [0, 0], "stage_degrees": [[], []], "seats": [[None] * 4] * 2}
    log.layout(1, "lost", **nobody, idle=[2, 3, 4, 5], leader=None)
    assert read(Account, log).ledger.stage_degrees == [[0, 0], [0, 0]]
    chained = {"stage_degrees": [[2, 2], [0, 0]], "seats": [[4, 5, 2, 3], [None] * 4]}
    workers = read(Account, log.layout(1, "lost", degrees=[2, 0], **chained)).workers
    assert list(map(workers.seating.worker_at, range(8))) == [4, 5, 2, 3, 0, 1, 6, 7]
    assert workers.unusual() == dict.fromkeys([0, 1, 6, 7], "lost")


@pytest.mark.parametrize(
    "wrong", [{"stage_degrees": [[4], [4]]}, {"stage_degrees": 4}, {"seats": [[0]] * 3}]
)
def test_a_layout_of_another_shape_is_a_corrupt_line(wrong):
    log = packed().layout(0, "replanned", **wrong)
    viewer = Viewer(log.path)
    viewer.read()
    assert list(viewer.reader.corrupt) == [len(log.path.read_text().splitlines())]
    assert Shown(viewer.view()).grid().degrees == [4, 4, 4, 3, 4, 3]


@pytest.mark.parametrize("rotated", [False, True])
def test_the_metrics_have_each_stages_degree(rotated):
    log = packed()
    if rotated:
        lines = log.path.read_text().splitlines()
        start = json.loads(lines[0]) | {"continued": True, "degrees": log.degrees}
        log.path.write_text(f"{json.dumps(start)}\n{lines[-1]}\n")
    value = metrics.registry(Live(Account, log.path)).get_sample_value
    labels = [{"run": "run", "replica": r, "stage": s} for r in "01" for s in "012"]
    assert [value("ntp_stage_degree", x) for x in labels] == [4, 4, 4, 3, 4, 3]


def test_wandb_gets_each_stages_lowest_degree(monkeypatch):
    monkeypatch.setattr(Tracker, "_open", Mock(return_value=(run := Mock())))
    Tracker(packed().path, "project", print).follow()
    (row,) = run.log.call_args.args
    assert [row[f"lowest_degree/stage_{stage}"] for stage in range(3)] == [3, 4, 3]


def test_the_status():
    facts = {"running": True, "step": 3, "count": 9, "degrees": [3, 0], "workers": []}
    assert operate.describe(facts) == "step 3 of 9, degrees 3,0"
    assert operate.describe(facts | {"stage_degrees": [[4, 3], [0, 0]]}).endswith(" 4/3,0/0")


def test_a_restart_makes_replicas_of_the_groups_that_are_whole(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", started := Mock())
    setup = Setup(resolve(shape(3, 2, 2)), (), (), 1, False, print)
    trial = Trial(setup, "restart", Path("restart"))
    for down in set(), {6}, {6, 10}, {6, 10, 4}:  # the group of worker 10 is left over
        trial._restart(down)
    launches = [call.args[0] for call in started.call_args_list]
    counts = [word for launch in launches for word in launch if word.startswith("layout.replicas")]
    assert counts == [f"layout.replicas={count}" for count in (3, 2, 1)]


def test_the_local_launch_puts_a_stage_on_each_node():
    Path("python").write_text(
        '#!/bin/sh\nif [ "$3" = store ]; then echo 127.0.0.1:1; exec sleep 60; fi\necho "$@"\n'
    )
    Path("python").chmod(0o755)

    def launch(nodes):
        settings = ["PYTHON=./python", f"NODES={nodes}", "STAGES=3"]
        return subprocess.run(["env", *settings, ROOT / "launch/local.sh"], capture_output=True)

    lines = launch(6).stdout.decode().splitlines()
    layout = resolve([word for word in lines[0].split() if word.startswith("layout.")]).layout
    assert (len(lines), layout.replicas, layout.stages, layout.workers) == (6, 2, 3, 12)
    refused = launch(4)
    assert refused.returncode == 2 and b"divides NODES=4" in refused.stderr
