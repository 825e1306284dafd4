"""Real jobs, watched in a browser. Each test leaves screenshots in its folder."""

import ctypes
import json
import math
import os
import re
import signal
import socket
import time
from collections import Counter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from ntp.cli import operate
from tests.support.browser import chromium
from tests.support.endless import trains_at
from tests.support.launching import (
    alive,
    begin,
    command,
    descendants,
    fault,
    finish,
    inject,
    read_events,
    shape,
    start,
    torchrun,
    wait_until,
)
from tests.support.pages import Page
from tests.support.parity import adamw, llama, tokens
from tests.system.test_dashboard import dashboard, fetch
from tests.system.test_hosts import TIMEOUTS, outside_store
from tests.system.test_page import MARKUP, OVERFLOWS

pytestmark = pytest.mark.soak

TRAIN = ["-m", "ntp", "train", "run.dir=run", "run.device=cpu", "train.steps=100000"]
TRAIN += ["model.hidden=16", "model.heads=2", "model.kv_heads=2", "model.channels=32"]
TRAIN += ["data.seq_len=16", "train.global_batch=6", "train.micro_batch=3", "pace.sample_s=0.03"]
STATES = {"healthy": "training", "boosted": "training", "slow": "training", "idle": "spare"}
CLONE_NEWUTS = 0x04000000


@pytest.fixture
def page():
    with chromium() as browser:
        yield Page(browser)
        assert [x for x in browser.get_log("browser") if x["source"] != "network"] == []


def agreed(page, url, name, condition, run="run"):
    """The JSON, once the other four have said the same. No worker may be about to change state."""
    found = json.loads(command("-m", "ntp", "report", run, "--json").output)
    words = command("-m", "ntp", "report", run).output
    status = json.loads(command("-m", "ntp", "status", run, "--json").output)
    samples = [x for f in text_string_to_metric_families(fetch(f"{url}metrics")) for x in f.samples]
    value = {x.name: x.value for x in samples}
    page.refresh()
    page.screenshot(f"{name}.png")
    Path(f"{name}.txt").write_text(f"{words}\n{status}")

    assert page.text("#status") == condition and words.split("\n")[0].endswith(f"; {condition}")
    assert found["running"] == status["running"] == value["ntp_running"] == (condition == "running")
    incidents, failures = len(found["incidents"]), sum(x["failures"] for x in found["workers"])
    assert len(page.texts("#rows .incident")) == value["ntp_incidents_total"] == incidents
    assert f"\n{incidents} incident" in words
    assert (
        int(page.text("#figures [href='#hardware'] b")) == value["ntp_failures_total"] == failures
    )
    legend = (re.search(r"(\d+) (\w+)", x) for x in page.texts("#legend > span"))
    counts = {x[2]: int(x[1]) for x in legend}
    assert counts == {
        x.labels["state"]: x.value for x in samples if "state" in x.labels and x.value
    }
    if status["running"]:
        named = (STATES.get(state, state) for state in Counter(counts).elements())
        assert Counter(named) == Counter(x.replace("broken", "lost") for x in status["workers"])
    else:
        goodput = f"{found['goodput']:.1%}"
        assert page.texts("#figures b")[0] == goodput and f" {goodput}  of " in words
        assert value["ntp_goodput_ratio"] == approx(found["goodput"])
        assert status.get("exit_code") == value.get("ntp_exit_code")
    return found


def test_power_and_energy_through_a_preemption_and_a_killed_launcher(page, make_gpus):
    gpus = make_gpus(4, limit_mw=500_000, power_mw=450_000)
    settings = [*TRAIN, *shape(2, 2), "power.driver=nvml", "health.poll_s=0.1"]
    settings += ["checkpoint.every=100000", "recovery.rejoin_after_s=null", "data.validation=0.001"]

    def lose_worker_3():
        os.kill({x["worker"]: x["pid"] for x in read_events("run", "worker")}[3], signal.SIGKILL)
        wait_until(lambda: gpus[2].limit_w == 650, "the boost")
        trains_at(2, 1)

    def launch():
        job = start(*settings, "train.eval_every=20")
        trains_at(2, 2)
        return job

    with dashboard("run") as url:
        assert page.open(url).text("#status") == "waiting for the job"
        page.screenshot("queued.png")
        job = launch()
        wait_until(lambda: read_events("run", "energy"), "a reading")
        gpus[0].set(energy_mj=8_600_000)
        lose_worker_3()
        agreed(page, url, "boosted", "running")
        assert [page.colour(worker) for worker in (1, 2, 3)] == ["healthy", "boosted", "lost"]
        operate.request(Path("run"), 3, drain=False)
        trains_at(2, 2)
        job.terminate()
        assert finish(job).code == 75
        saved = agreed(page, url, "preempted", "preempted")["steps"]

        job = launch()
        lose_worker_3()
        family = descendants(job.pid)
        job.kill()
        wait_until(lambda: not any(map(alive, family)), "the job's processes to end")
        undone = agreed(page, url, "killed", "not running")["steps"] - saved
        assert page.texts("#legend > span") == ["\u27151 lost", "\u00b73 stopped"]

        job = launch()
        wait_until(lambda: read_events("run", "step")[-1]["step"] > saved + undone, "new steps")
        job.terminate()
        finish(job)
        found = agreed(page, url, "resumed", "preempted")
    assert (
        found["lost_steps"]
        == undone
        == page.js("return run.steps.flags.filter((x) => x & UNDONE).length")
        > 0
    )
    assert found["energy_j"] == 3600 and "0.00100 kWh" in page.text("#figures")
    (worst,) = found["workers"]
    assert (worst["worker"], worst["failures"], worst["uuid"]) == (3, 2, gpus[3].uuid)
    assert gpus[3].uuid in page.text("#failing")
    for event in read_events("run", "start")[1:]:
        for title in "Boost", "Power drawn":
            assert page.reading(title, event["time"] - found["began"] - 0.01) == "no reading"
    at = read_events("run", "energy")[0]["time"] - found["began"] + 0.01
    assert page.reading("Power drawn", at) == "1,800 W"
    wait_until(lambda: page.refresh() or page.text("#status") == "out of date", "the notice")
    page.screenshot("offline.png")


def test_a_host_is_lost_with_the_controller_and_returns(page, network, monkeypatch):
    def enter(host, enter_network=network._enter):
        enter_network(host)
        assert ctypes.CDLL(None).unshare(CLONE_NEWUTS) == 0
        socket.sethostname(f"<i>node-{host}")

    settings = [*TRAIN, *TIMEOUTS, *shape(2, 2), outside_store(network.build(2))]
    monkeypatch.setattr(network, "_enter", enter)

    def node(index):
        return network.start(index, *torchrun(2), *settings, f"cluster.node={index}")

    nodes = [node(0), node(1)]
    with dashboard("run") as url:
        trains_at(2, 2)
        trains_at(2, 2)
        page.open(url)
        nodes[0].kill()
        trains_at(0, 2)
        page.refresh()
        page.screenshot("lost.png")
        assert [page.colour(worker) for worker in range(4)] == ["lost"] * 2 + ["healthy"] * 2
        assert page.text("#status") == "running"
        nodes[0] = node(0)
        trains_at(2, 2)
        nodes[1].popen.terminate()
        for each in nodes:
            each.popen.wait(60)
        page.refresh()
        page.press("groupings", "host")
        found = agreed(page, url, "hosts", "preempted")
    assert {x["worker"]: x["host"] for x in found["workers"]} == dict.fromkeys([0, 1], "<i>node-0")
    assert page.texts("#failing td")[:2] == ["<i>node-0", "2"]
    assert page.js("return document.querySelectorAll('#failing i').length") == 0


def test_stages_with_a_quarantine_skipped_steps_and_a_failure(page):
    def train(job):
        if job.worker == 6 and Path("flapping").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        model = job.parallelize(llama(layers=2)())
        options = {"count": 10**6, "global_batch": 4, "micro_batch": 1, "clip": 0.5}
        for step in job.steps(tokens(), adamw(model)[0], **options):
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)
                step.log(MARKUP, step.index)
                step.log("odd", (1.0, math.inf, 2.0, math.nan)[step.index % 4])
            if step.committed and step.index % 5 == 0:
                job.evaluate(
                    lambda batch: {MARKUP: model(**batch).loss}, tokens()[:4], micro_batch=1
                )
            if Path("fail").exists():
                raise RuntimeError(MARKUP)
            time.sleep(0.1)

    name = "<b>run &amp; é"
    settings = [*shape(2, 2, 2), "recovery.rejoin_after_s=0.2", "recovery.quarantine_after=3"]
    job = begin(train, *settings, inject(*(fault("nonfinite", 0, x) for x in range(8))), name="run")
    Path(name).symlink_to("run")
    with dashboard(name) as url:
        wait_until(lambda: len(read_events("run", "step")) > 16, "steps")
        Path("flapping").touch()
        os.kill({x["worker"]: x["pid"] for x in read_events("run", "worker")}[6], signal.SIGKILL)
        wait_until(lambda: "quarantined" in operate.status(job.dir)["workers"], "the quarantine")
        operate.request(job.dir, 1, drain=True)
        wait_until(lambda: "drained" in operate.status(job.dir)["workers"], "the drain")
        trains_at(*read_events("run", "layout")[-1]["degrees"])
        page.open(url)
        (worst,) = agreed(page, url, "stages", "running", name)["workers"]
        assert (worst["worker"], worst["failures"], worst["state"]) == (6, 3, "quarantined")
        assert (page.colour(6), page.colour(1)) == ("quarantined", "drained")
        assert page.text(".alert.error").startswith("8 of ")
        Path("fail").touch()
        assert job.wait().code == 1
        agreed(page, url, "failed", "failed", name)
    assert MARKUP in page.text(".alert.error") and page.text("#more-plots").count(MARKUP) == 2
    page.report(name, width=390, dark=True).screenshot("phone.png")
    assert page.js(OVERFLOWS) == [] and page.js("return document.images.length") == 0
