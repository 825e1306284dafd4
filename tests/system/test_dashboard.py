"""The server behind the page, and the size of what it sends."""

import contextlib
import json
import random
import signal
import socket
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ntp.goodput.curves import MOST_NAMES
from ntp.goodput.view import Viewer
from tests.support.launching import TIMEOUT_S, command, start
from tests.support.logs import Log
from tests.support.views import Shown


@contextlib.contextmanager
def dashboard(run, fresh=False):
    server = start("-m", "ntp", "dashboard", run, "--port=0", "--json", fresh=fresh)
    try:
        yield json.loads(server.stdout.readline())["url"]
    finally:
        server.send_signal(signal.SIGINT)
        output, _ = server.communicate(timeout=TIMEOUT_S)
    assert (server.returncode, output) == (130, "")


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=TIMEOUT_S) as answer:
        return answer.read().decode()


def test_the_server():
    log = Log().start().steps(3)
    with dashboard("run", fresh=True) as url:
        assert url.startswith("http://127.0.0.1:")
        first = json.loads(fetch(f"{url}view.json"))
        unchanged = json.loads(fetch(f"{url}view.json?seen={first['version']}"))
        assert unchanged.keys() == {"version", "quiet_s"}

        # What has been read is not read again: these lines would now be corrupt.
        log.path.write_bytes(log.path.read_bytes().replace(b'"worker"', b"????????"))
        log.kill(1).steps(2)
        second = json.loads(fetch(f"{url}view.json?seen={first['version']}&has=steps:3"))
        (shown := Shown(first)).take(second)
        assert shown.tables["steps"]["step"] == [0, 1, 2, 3, 4]
        assert "events.jsonl, line" not in str(second["alerts"])
        assert second["tables"]["steps"]["count"] == 3  # the last again, and the new ones
        families = text_string_to_metric_families(fetch(f"{url}metrics"))
        samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
        assert samples["ntp_replica_degree", "0", "run"] == 2 and samples["ntp_tokens", "run"] == 25

        log.path.unlink()
        for path, code in ("view.json", 503), ("events.jsonl", 404):
            with pytest.raises(HTTPError, match=str(code)):
                fetch(url + path)
        Log().start().steps(1)
        third = json.loads(fetch(f"{url}view.json?seen={second['version']}&has=steps:5"))
        assert third["anew"] and Shown(third).tables["steps"]["step"] == [0]


def test_it_can_be_started_before_its_job():
    with dashboard("queued") as url:
        assert json.loads(fetch(f"{url}view.json"))["condition"][0] == "waiting for the job"
        assert 'ntp_running{run="queued"} 0.0' in fetch(f"{url}metrics")
        assert not Path("queued").exists()
        Log(name="queued").start().steps(2).end()
        assert json.loads(fetch(f"{url}view.json"))["condition"][0] == "finished"


def test_refusals():
    before = Log().start().path.read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"--port={taken.getsockname()[1]}"
        command("-m", "ntp", "dashboard", "run", port).refused("already in use", "--port")
    command("-m", "ntp", "report", "run", "--html", "run").refused("Is a directory")
    command("-m", "ntp", "report", "run", "--html", "run/events.jsonl").refused("overwrite")
    assert Path("run/events.jsonl").read_bytes() == before


def test_figures_that_do_not_fit_a_saved_page_are_thinned_and_keep_their_extremes():
    log, draw = Log().start(), random.Random(0).random
    for step in range(3000):
        figures = {f"m{name}": draw() + 5 * (step == 1234) for name in range(MOST_NAMES + 1)}
        log.write("step", 1, step=step, tokens=5, loss=draw(), productive_s=1, metrics=figures)
    viewer = Viewer(log.path)
    viewer.update()
    view = viewer.view(most_bytes=100_000)
    assert len(json.dumps(view)) <= 101_000 < len(json.dumps(viewer.view()))
    assert view["tables"]["m0"]["stride"] > 1 and view["most_names"] == len(view["metrics"])
    shown = Shown(view)
    assert len(shown.rows("steps")) == 3000 and max(shown.rows("m0"), key=lambda x: x[1])[0] == 1234
