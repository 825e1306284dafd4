"""wandb's real client, offline; and a real Prometheus."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from pytest import approx

from ntp.config.loading import resolve
from ntp.errors import UsageError
from ntp.goodput.account import report
from ntp.goodput.folder import hold_folder
from ntp.launcher import sinks
from tests.support import forking
from tests.support.launching import (
    ROOT,
    TIMEOUT_S,
    alive,
    begin,
    descendants,
    inject,
    launch,
    read_events,
    shape,
    wait_until,
)
from tests.support.logs import Log
from tests.support.servers import serving
from tests.support.tiny import Rows, steps

MONITORING = ROOT / "monitoring"
SOAK = pytest.mark.soak
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool on PATH",
)


@pytest.fixture
def forked_sinks(monkeypatch):
    """They share this process's import of wandb."""
    import ntp.goodput.tracking  # noqa: F401

    monkeypatch.setattr(os, "execv", forking.execv)


def wandb_records(folder):
    """A .wandb file is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("*.wandb")
    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # it is whole, or this is its last part
            yield Record.FromString(whole)
            whole = b""


def wandb_run(run_dir):
    """The ids, the config and the history of all its offline folders."""
    ids, config, history = set(), {}, []
    for folder in sorted(run_dir.glob("wandb/offline-run-*")):
        for record in wandb_records(folder):
            ids |= {(record.run.project, record.run.run_id)} - {("", "")}
            config |= values(record.config.update)
            history += [values(record.history.item)] * record.HasField("history")
    return ids, config, history


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def command_line(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    return []


def sink_of(job, kind):
    return next((p for p in descendants(job.process.pid) if kind in command_line(p)[4:5]), None)


def get(url, **query):
    with build_opener(ProxyHandler({})).open(f"{url}?{urlencode(query)}", timeout=30) as answer:
        return json.load(answer)["data"]


def test_a_lost_leader_a_rollback_and_a_restart_are_one_account_and_one_wandb_run(
    timed, forked_sinks
):
    def train(job):
        for step in steps(job, Rows(), count=int(Path("count").read_text()), batch=1):
            if step.committed and step.index == 7 and not Path("crashed").exists():
                time.sleep(600)

    settings = [*shape(1, 3), "recovery.rejoin_after_s=null", "checkpoint.every=6"]
    settings += ["snapshot.every=2", "wandb.project=a <b>"]
    Path("count").write_text("9")
    job = begin(train, *settings, inject((0, 3, "forward")))
    wait_until(lambda: len(read_events("run", "step")) == 9, "step 7")
    wait_until(lambda: read_events("run", "checkpoint"), "the checkpoint")
    wait_until(lambda: list(Path("run").glob("wandb/offline-run-*/*.wandb")), "wandb")
    family = descendants(job.process.pid)
    job.process.kill()
    wait_until(lambda: not any(map(alive, family)), "the job's processes to end, wandb's too")
    Path("crashed").touch()
    launch(train, *settings).succeeded(1)
    Path("count").write_text("10")
    run = launch(train, *settings, "run.seed=0", "audit.every=7").succeeded()

    found, lines = report(run.dir), run.events("step")
    assert run.degrees == [(3,), (2,), (3,), (3,)]
    assert [line["step"] for line in lines] == [0, 1, 2, 2, 3, 4, 5, 6, 7, 6, 7, 8, 9]
    assert {line["tokens"] for line in lines} == {5} and found["tokens"] == 50
    assert [incident["lost_steps"] for incident in found["incidents"]] == [1, 2, 0]
    seconds, badput_s = [line["productive_s"] for line in lines], found["badput_s"]
    undone_s = seconds[2] + seconds[7] + seconds[8]
    assert found["productive_s"] == approx(sum(seconds) - undone_s, abs=0.01)
    assert badput_s["repeated"] > undone_s  # with the try that the kill cut short
    starts, ends = run.events("start"), run.events("end")
    down_s = starts[1]["time"] - lines[8]["time"] + starts[2]["time"] - ends[0]["time"]
    assert badput_s["downtime"] == approx(down_s, abs=0.01)
    wall_s = ends[-1]["time"] - starts[0]["time"]
    assert found["productive_s"] + sum(badput_s.values()) == approx(wall_s, abs=0.01)
    assert not timed or badput_s["other"] < 0.02 * wall_s

    ids, config, history = wandb_run(run.dir)
    assert ids == {("a <b>", starts[0]["job"])} and config["audit"] == {"every": 7}
    logged = [(row["step"], row["loss"]) for row in history if "loss" in row]
    assert logged == [(line["step"], line["loss"]) for line in lines]
    order = [row["_step"] for row in history]
    assert order == sorted(set(order)) and history[-1]["goodput"] == approx(found["goodput"])
    assert [row["incident/lost_steps"] for row in history if "incident/cause" in row] == [1, 2, 0]


class Unauthorized(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("trouble", ["no key", "wrong key", pytest.param("no server", marks=SOAK)])
def test_wandb_logs_offline_and_asks_for_nothing(trouble, monkeypatch, capfd, request):
    if trouble != "no key":  # that one has an interpreter of its own, as in a real job
        request.getfixturevalue("forked_sinks")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setenv("NETRC", "no-such-file")
    log, metrics = Log().start().steps(2), {"reward": 2, "loss": 3, "grad_norm/head": 4, "no": None}
    log.write("step", 1, step=2, loss=1, tokens=5, degrees=[3, 3], metrics=metrics)
    log.write("evaluation", step=3, metrics={"loss": 5}).end()
    monkeypatch.setattr(sinks, "FINISH_S", TIMEOUT_S)
    if trouble != "no key":
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    with serving(Unauthorized) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        if trouble == "no server":
            monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
            server.shutdown()
            server.server_close()
        (log.dir / "lock").touch()
        with hold_folder(log.dir.resolve()) as folder:
            kept = sinks.Sinks(resolve(["wandb.project=p"]), folder)
            kept.keep(True, pytest.fail)
            kept.finish(True, hurried=lambda: False)
    assert [child.exit_code for child in kept.children] == [0]
    assert "wandb logs offline" in capfd.readouterr().err
    _, _, last, evaluation, _ = wandb_run(log.dir)[2]
    assert [last[key] for key in ("reward", "metrics/loss", "grad_norm/head")] == [2, 3, 4]
    assert last["loss"] == 1 and (evaluation["step"], evaluation["eval/loss"]) == (3, 5)


@pytest.mark.parametrize("state", ["never started", "just died", "waits to start again"])
def test_wandb_gets_the_last_steps_of_a_job_that_ends_without_its_sink(
    state, monkeypatch, forked_sinks
):
    log, warnings = Log().start().steps(2), []
    monkeypatch.setattr(sinks, "FINISH_S", TIMEOUT_S)
    (log.dir / "lock").touch()
    with hold_folder(log.dir.resolve()) as folder:
        kept = sinks.Sinks(resolve(["wandb.project=p"]), folder)
        if state != "never started":
            kept.keep(True, pytest.fail)
            kept.children[0].kill()
            assert kept.children[0].wait(TIMEOUT_S) is not None
        if state == "waits to start again":
            kept.keep(True, warnings.append)
            assert "starts again" in warnings[0]
        log.steps(1).end()
        kept.finish(False, hurried=lambda: False)  # as on a host without the controller
        assert all(child.exit_code for child in kept.children)
        kept.finish(True, hurried=lambda: False)
    assert [row["step"] for row in wandb_run(log.dir)[2] if "loss" in row] == [0, 1, 2]


def test_training_outlasts_a_frozen_sink_and_a_broken_one():
    def train(job):
        for step in steps(job, Rows(), count=20, batch=1):
            if step.index == 2:
                wait_until(lambda: Path("frozen").exists() and read_events("run", "warning"), "it")

    def hurry():
        sinks.FINISH_S = 0.5

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = begin(train, *shape(1, 1), "wandb.project=p", f"prometheus.port={port}", setup=hurry)
        os.kill(frozen := wait_until(lambda: sink_of(job, b"wandb"), "the sink"), signal.SIGSTOP)
        Path("frozen").touch()
        run = job.wait().succeeded()
    assert len(run.events("step")) == 20 and not alive(frozen)
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in run.output
    assert "the wandb sink did not finish in time" in run.output


@pytest.mark.parametrize("setting", ["wandb.project=a/b", "prometheus.port=70000"])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(UsageError, match=f"{setting} is not valid"):
        resolve([setting])


@contextlib.contextmanager
def prometheus():
    """The repository's set-up, but faster, and with the targets that `targets.json` lists."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0] |= {
        "static_configs": [],
        "file_sd_configs": [{"files": ["*.json"]}],
    }
    Path("prometheus.yml").write_text(yaml.safe_dump(config))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    with Path("prometheus.log").open("w") as log:
        server = subprocess.Popen([*command, "--web.listen-address=127.0.0.1:0"], stderr=log)
    try:
        text = Path("prometheus.log").read_text
        wait_until(lambda: "ready to receive" in text() or server.poll(), "Prometheus")
        yield "http://{}/api/v1".format(re.search(r'Listening on".*? address=(\S+)', text())[1])
    finally:
        server.kill()
        server.wait()


@needs_prometheus
def test_prometheus_scrapes_a_run_through_a_kill_and_a_new_controller(timed):
    def train(job):
        for step in steps(job, Rows(), count=10**6, batch=2):
            time.sleep(0.1)
            if step.committed and job.worker == 0 and Path("kill").exists():
                os.kill(os.getpid(), signal.SIGKILL)

    def ask(query):
        return [float(series["value"][1]) for series in get(f"{api}/query", query=query)["result"]]

    job = begin(train, *shape(2, 2), "recovery.rejoin_after_s=null", "prometheus.port=0")
    with contextlib.ExitStack() as stack:
        stack.callback(job.process.kill)
        said = lambda: job.log.exists() and re.search("at http://(.+)/metrics", job.log.read_text())  # noqa: E731
        Path("targets.json").write_text(json.dumps([{"targets": [wait_until(said, "it")[1]]}]))
        api = stack.enter_context(prometheus())
        wait_until(lambda: ask("ntp_step > 3") and ask("ntp_replica_degree") == [2, 2], "a scrape")
        Path("kill").touch()
        wait_until(lambda: ask("ntp_replica_degree") == [1, 2], "the kill")
        workers = {line["pid"] for line in read_events("run", "worker")}
        (agent,) = [p for p in descendants(job.process.pid) - workers if writes_the_log(p)]
        os.kill(agent, signal.SIGKILL)
        wait_until(lambda: read_events("run", "controller"), "a new controller")
        step = read_events("run", "step")[-1]["step"]
        wait_until(lambda: ask(f"ntp_step > {step + 3}"), "the new controller's steps")
        assert ask('ALERTS{alertname="NtpWorkersLost", run="run"}') == [1]
        assert ask("ntp_incidents_total") == ask('ntp_workers{state="lost"}') == [1]
        assert ask("sum(ntp_badput_seconds) + sum(ntp_productive_seconds - ntp_wall_seconds)") == [
            approx(0, abs=1e-6)
        ]

        board = json.loads((MONITORING / "grafana.json").read_text())
        queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
        queries += [note["expr"] for note in board["annotations"]["list"]]
        empty = [q for q in queries if not ask(q.replace("$run", "run").replace("$window", "5m"))]
        assert [re.findall(r"ntp_\w+", q) for q in empty] == [
            ["ntp_mfu_ratio"],
            ["ntp_stage_degree"],
            ["ntp_power_watts"],
        ]
        assert {rule["health"] for rule in get(f"{api}/rules")["groups"][0]["rules"]} == {"ok"}

        os.kill(job.process.pid, signal.SIGTERM)
        run = job.wait()
        found = report(run.dir)
        assert run.code == 75
        assert not timed or found["badput_s"]["other"] < 0.02 * found["wall_s"]
        assert wait_until(lambda: ask("last_over_time(ntp_exit_code[1m])"), "the end") == [75]
        assert ask("last_over_time(ntp_goodput_ratio[1m])") == [approx(found["goodput"])]


def writes_the_log(pid):
    """The sink reads this log, and forks inherit other logs that earlier tests left open."""
    paths, log = [], Path("run/events.jsonl").stat().st_ino
    with contextlib.suppress(OSError):
        paths = list(Path(f"/proc/{pid}/fdinfo").iterdir())
    for path in paths:
        with contextlib.suppress(OSError):
            facts = dict(re.findall(r"(?m)^(flags|ino):\s+(\d+)$", path.read_text()))
            if int(facts["flags"], 8) & os.O_APPEND and int(facts["ino"]) == log:
                return True
    return False


@needs_prometheus
def test_each_alert_fires_for_its_own_trouble_alone():
    healthy = {
        **{"running": "1x480", "wall_seconds": "0+60x480", "productive_seconds": "0+58x480"},
        **{"last_commit_timestamp_seconds": "0+60x480", "replica_degree": "8x480"},
        **{"last_checkpoint_timestamp_seconds": "0+60x480", "incidents_total": "0x480"},
        **{"skipped_steps_total": "0x480", "workers{state='lost'}": "0x480"},
    }
    troubles = {
        "healthy": {},
        "preempted": {"running": "1x460 0 stale", "exit_code": "_x461 75 stale"},
        "NtpFailed": {"running": "1x460 0 stale", "exit_code": "_x461 1 stale"},
        "NtpVanished": {"running": "1x460 stale"},
        "killed": {"running": "1x460 0x20", "workers{state='stopped'}": "0x460 8x20"},
        "quarantined": {"workers{state='quarantined'}": "1x480"},
        "NtpStalled": {"last_commit_timestamp_seconds": "0+60x460 27600x20"},
        "NtpNonFiniteGradients": {"skipped_steps_total": "0+1x480"},
        "NtpLowGoodput": {"productive_seconds": "0+40x480"},
        "NtpManyIncidents": {"incidents_total": "0+1x480"},
        "NtpNoRecentCheckpoint": {"last_checkpoint_timestamp_seconds": "_x480"},
        "NtpReplicaParked": {"replica_degree": "8x460 0x20"},
        "NtpWorkersLost": {"workers{state='lost'}": "1x480"},
        "NtpStraggler": {"workers{state='slow'}": "1x480"},
    }
    series = []
    for run, changes in troubles.items():
        for name, samples in (healthy | changes).items():
            name, _, labels = name.rstrip("}").partition("{")
            series.append({"series": f"ntp_{name}{{run='{run}',{labels}}}", "values": samples})
    rules = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
    names = [rule["alert"] for rule in rules if "alert" in rule]
    firing = [(x, x) for x in names] + [
        ("NtpVanished", "killed"),
        ("NtpWorkersLost", "quarantined"),
    ]
    check = {
        "expr": 'count by (alertname, run) (ALERTS{alertstate="firing"})',
        "eval_time": "8h",
        "exp_samples": [
            {"labels": f'{{alertname="{a}",run="{r}"}}', "value": 1} for a, r in firing
        ],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    files = {"rule_files": [str(MONITORING / "alerts.yml")], "evaluation_interval": "5m"}
    Path("cases.yml").write_text(yaml.safe_dump(files | {"tests": [case]}))
    for command in (
        ["test", "rules", "cases.yml"],
        ["check", "config", MONITORING / "prometheus.yml"],
    ):
        result = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
