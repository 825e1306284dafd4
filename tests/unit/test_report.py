"""`ntp report`, and the logs that it must read."""

import contextlib
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from ntp.cli.main import main
from ntp.errors import UsageError
from ntp.goodput import metrics, text
from ntp.goodput.account import Account, Live, report
from ntp.goodput.events import prepare_log, take_over_log
from ntp.goodput.reader import LONGEST_LINE
from ntp.goodput.view import Viewer
from ntp.sim.what_if import estimate
from tests.support.launching import ROOT
from tests.support.logs import Log


@pytest.fixture
def log():
    return Log().start().steps(5).kill(4).boost([3, 5]).steps(5).end()


@pytest.fixture
def ntp(capsys):
    def run(*arguments):
        try:
            code = main(list(map(str, arguments))) or 0
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n \n" + data.replace(b"\n", b"\n\r\n"),
        bytes.rstrip,
        lambda data: data + b'{"event": "step", "ti',
        lambda data: data + b'{"event": "warning", "message": "\xc3',
        lambda data: data + b'{"event": "step", "ti\r\n',
        lambda data: data.replace(b'"step": 3,', b'"step": 3.0,'),
        lambda data: data + b"\0" * 4096,
        lambda data: data.replace(b"\n", b'\n{"event": "new", "step": []}\n'),
        lambda data: data.replace(b'"time"', b'"more": {"a": 1}, "time"'),
    ],
)
def test_as_people_save_it(log, change):
    clean = report(log.dir)
    log.path.write_bytes(change(log.path.read_bytes()))
    assert report(log.dir) == clean and clean["steps"] == 10


def test_a_launch_that_was_cut_off_in_a_line():
    log = Log().start().steps(3)
    with log.path.open("a") as file:
        file.write('{"event": "st')
    prepare_log(log.dir)
    found = log.start(10, step=3).steps(1).end().report()
    assert (found["steps"], found["corrupt_lines"]) == (4, [])


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (b'{"event": "step", "time', "not a JSON object"),
        (b"\xff\xfe", "not a JSON object"),
        (b'{"event": null}', "not a JSON object"),
        (b"[1]", "not a JSON object"),
        (b"[" * 100_000, "not a JSON object"),
        (b"x" * (2 * LONGEST_LINE + 5), "longer than 4 MiB"),
        (b'{"event": "step", "time": 1}', "lacks the field 'step'"),
        (b'{"event": "step", "time": NaN, "step": 2, "tokens": 5}', "not valid"),
        (b'{"event": "step", "time": 1, "step": 2, "tokens": "5"}', "not valid"),
        (b'{"event": "step", "time": 1, "step": 2, "tokens": 1e99}', "not valid"),
    ],
    ids=range(10),
)
def test_a_corrupt_line_is_named(log, ntp, line, why):
    lines = log.path.read_bytes().split(b"\n")
    log.path.write_bytes(b"\n".join([*lines[:10], b"", line, *lines[10:]]))
    code, out, err = ntp("report", "run", "--json")
    assert code == 1 and "events.jsonl, line 12: " in err and why in err
    assert (json.loads(out)["corrupt_lines"], json.loads(out)["steps"]) == ([12], 10)


def test_a_last_line_that_is_whole_and_wrong_is_not_taken_for_torn(log):
    log.path.write_bytes(log.path.read_bytes()[:-2] + b",}\n")
    assert report("run")["corrupt_lines"] == [log.path.read_bytes().count(b"\n")]


@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.soak)])
def test_no_value_of_any_field_breaks_a_view(every):
    log = Log(2, 2, gpu="H100").start().write("model", token_flops=1, position_flops=1).steps(2)
    log.write("fault", kind="kill", worker=1).write("controller", silent_s=1).kill(1, back=1)
    log.boost([0]).write("interlude", 1, evaluation_s=1).steps(2).write("checkpoint")
    log.write("energy", workers=[0], joules=[1], power_w=[1]).write("drain", worker=2)
    log.write("gpu", worker=1, uuid="GPU-1").write(
        "health", worker=1, uuid="GPU-1", verdict="drain"
    )
    log.write("probe", worker=1, passed=False, quarantined=True).write("restore", worker=1)
    log.write("ready", worker=1).write("evaluation", step=3, ema=False, metrics={"loss": 1.0})
    log.write("partition", workers=[3]).write("corruption", culprits=[0])
    log.write("straggler", worker=0, speed=0.5).end(1, 1, "failed").start(1, step=1).end()
    events = list(map(json.loads, log.path.read_text().splitlines()))
    odd = [None, "\ud800", -1, 0, 1e-320, 1e99, 10**400, math.nan, [], [None], [10**400], {"a": 1}]
    distinct = {(e["event"], e.get("step")): index for index, e in enumerate(events)}
    for index, value in list(itertools.product(distinct.values(), odd))[::every]:
        for name in events[index]:
            changed = [*events[:index], events[index] | {name: value}, *events[index + 1 :]]
            log.path.write_text("\n".join(map(json.dumps, changed)))
            live = Live(Viewer, log.path)
            with contextlib.suppress(UsageError), live.latest() as viewer:  # a newer format
                json.dumps([viewer.view(estimate), viewer.report(estimate)], allow_nan=False)
                assert "goodput" in text.render(viewer, estimate)
            if name != "format":
                assert b"ntp_wall_seconds{" in generate_latest(metrics.registry(live))


def test_what_is_no_log_is_refused(log, ntp):
    Path("empty").touch()
    Path("wide").write_text(log.path.read_text(), "utf-16")
    Path("newer").write_text(log.path.read_text().replace('"format": 1', '"format": 2'))
    refusals = {".": "no events.jsonl", "empty": "no event", "wide": "UTF-8", "newer": "format 2"}
    for name, words in refusals.items():
        code, out, err = ntp("report", name)
        assert (code, out) == (2, "") and words in err


def test_the_text(log, ntp):
    log.start(5, step=10).steps(1).end(1, 1, "\x1b[2Jboom\nTraceback")
    code, out, _ = ntp("report", "run")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 0 and lines[0].endswith("began 2027-01-15 08:00:00 UTC; failed")
    assert lines[1] == r"error: The job failed with code 1: \x1b[2Jboom"
    assert {"goodput 42.1% of 26.2 s", "downtime 5.00 s 19.1%", "2 incidents"} <= set(lines)
    row = "0:00:09 5 0.00 s 0.25 s 0.65 s 0 0.00 s 1 kB 3,3 -> 3,2 +30% power on 2 worker 4 lost"
    assert f"2027-01-15 08:00:09 {row}" in lines


def test_following_reads_each_line_once():
    log, seen = Log().start().steps(3), []
    account = Account(log.path, seen.append)
    whole = log.steps(2).kill(1).steps(2).path.read_bytes()
    for size in range(0, len(whole) + 7, 7):
        log.path.write_bytes(whole[:size])
        assert not account.reader.replaced() and account.read()
    take_over_log(log.dir, 1, lambda: None)
    log.steps(2).end()
    assert not account.reader.replaced() and not account.read(most_lines=1) and account.read()
    assert seen == list(map(json.loads, log.path.read_text().splitlines()))
    assert account.report() == report("run")
    log.path.unlink()
    Log().start().steps(50)
    assert account.reader.replaced()


def test_it_starts_without_torch(log):
    code = "import sys; from ntp.cli.main import main; main(); assert 'torch' not in sys.modules"
    for more in ([], ["--html", Path("a.html").resolve()]):
        command = [sys.executable, "-c", code, "report", log.dir.resolve(), *more]
        subprocess.run(command, check=True, cwd=ROOT, capture_output=True)


@pytest.mark.parametrize(("more", "code", "downtime_s"), [(0, 0, 0), (1, 0, 900), (0, 1, 900)])
def test_a_finished_job_that_is_launched_again_was_down_only_if_it_had_more_to_do(
    log, more, code, downtime_s
):
    before = report(log.dir)
    log.replicas = 1
    after = report(log.start(900, step=10).steps(more).end(code=code).dir)
    assert after["badput_s"]["downtime"] == pytest.approx(downtime_s, abs=1e-3)
    assert after["incidents"][-1]["lost_s"] == pytest.approx(downtime_s + 4, abs=0.6)
    held_s = 6 * downtime_s + 3 * (4.5 + more)
    assert after["gpu_hours"] == pytest.approx(before["gpu_hours"] + held_s / 3600)


def test_into_a_pipe_that_is_closed(log):
    command = [sys.executable, "-m", "ntp", "report", log.dir.resolve()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
