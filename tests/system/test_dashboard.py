"""The page in a real browser, and the server behind it."""

import contextlib
import json
import signal
import socket
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from ntp.cli.main import main
from ntp.goodput.page import Viewer
from tests.support.browser import chromium
from tests.support.launching import TIMEOUT_S, command, start, wait_until
from tests.support.logs import Log, eventful

MARKUP = '</script><img src=x onerror="document.title=1"><a href="x">a</a> &amp; {{view}} %{x}'
# Each cell's box, state, colour and mark; and whether anything is cut off or sticks out.
CELLS = """return [...document.querySelectorAll('#grid .cell')].map((cell) => {
  const box = cell.getBoundingClientRect(), mark = getComputedStyle(cell, '::after').content;
  return {...box.toJSON(), title: cell.title, look: [getComputedStyle(cell).backgroundColor, mark]};
})"""
HOVER = """const plots = document.getElementById('plots');
Plotly.Fx.hover(plots, [{curveNumber: plots.data.length - 1, pointNumber: 0}], 'xy8')"""
OVERFLOWS = """return [document.documentElement, ...document.querySelectorAll('section, .scroll')]
  .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.outerHTML.slice(0, 60))"""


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


def test_the_page_in_a_browser():
    def text(selector):
        code = "return [...document.querySelectorAll(arguments[0])].map((x) => x.textContent)"
        return browser.execute_script(code, selector)

    with chromium() as browser:
        for replicas, tp in (2, 8), (16, 72):
            found = eventful(replicas, tp, f"{tp}").report()
            main(["report", f"{tp}", "--html", "page.html"])
            browser.get(Path("page.html").resolve().as_uri())
            shown = {f"{found[name]:.1%}" for name in ("goodput", "effective_goodput", "mfu")}
            assert shown <= set(text("#figures b"))
            assert text("#spent td:first-child") == ["productive", *found["badput_s"]]
            assert len(text("#rows tr")) == len(found["incidents"]) == 4
            assert len(text("#plots .annotation")) == 5 and text("#plots .heatmaplayer image")
            assert len(text("#plots .point")) == 4  # a marker for each incident

            cells = browser.execute_script(CELLS)
            assert len(cells) == replicas * tp and len({cell["top"] for cell in cells}) == replicas
            assert min(min(cell["width"], cell["height"]) for cell in cells) >= 12
            assert browser.execute_script(OVERFLOWS) == []
            looks = {cell["title"].split(": ")[1]: cell["look"] for cell in cells}
            assert looks.keys() == {"healthy", "boosted", "lost", "joining", "slow"}
            assert all(len(set(part)) == 5 for part in zip(*looks.values(), strict=True))
            browser.find_element("css selector", "#rows tr:last-child").click()
            titles = [cell["title"] for cell in browser.execute_script(CELLS)]
            assert [title for title in titles if "lost" in title] == [f"worker {tp + 3}: lost"]

        log = Log(name="<b onclick=x>&lt;").start().steps(3)
        with dashboard(log.dir) as url:
            browser.get(url)
            assert text("#rows tr") == [] and "6 healthy" in text("#legend > span")
            log.lose(4).layout(1, MARKUP).steps(2).end(1, 1, MARKUP)
            wait_until(lambda: text("#status") == ["ended"], "the page to follow the log")
            assert "1 lost" in text("#legend > span")
            for _ in ("as fetched", "as served"):
                assert text("#name") == [log.dir.name] and browser.title == f"{log.dir.name} - ntp"
                assert text("#rows td:last-child") == [MARKUP] and MARKUP in text("#headline")[0]
                browser.execute_script(HOVER)
                assert wait_until(lambda: text(".hovertext"), "the label") == [MARKUP]
                assert text("main img, main a, header b") == []
                browser.refresh()
            assert browser.get_log("browser") == []  # no error, and no request was refused
        wait_until(lambda: "not updating" in text("#status")[0], "the page to miss its server")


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
        second = json.loads(fetch(f"{url}view.json?seen={first['version']}"))
        assert second["steps"]["step"] == [0, 1, 2, 3, 4] and not second["problems"]
        families = text_string_to_metric_families(fetch(f"{url}metrics"))
        samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
        assert samples["ntp_replica_degree", "0", "run"] == 2 and samples["ntp_tokens", "run"] == 25

        log.path.unlink()
        for path, code in ("view.json", 503), ("events.jsonl", 404):
            with pytest.raises(HTTPError, match=str(code)):
                fetch(url + path)
        Log().start().steps(1)
        assert json.loads(fetch(f"{url}view.json"))["steps"]["step"] == [0]


def test_refusals():
    before = Log().start().path.read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"--port={taken.getsockname()[1]}"
        command("-m", "ntp", "dashboard", "run", port).refused("already in use", "--port")
    command("-m", "ntp", "dashboard", "nowhere").refused("no events.jsonl")
    command("-m", "ntp", "report", "run", "--html", "run").refused("Is a directory")
    command("-m", "ntp", "report", "run", "--html", "run/events.jsonl").refused("overwrite")
    assert Path("run/events.jsonl").read_bytes() == before


def test_a_long_history_is_thinned_and_keeps_its_sums():
    log = Log().start()
    for _ in range(600):
        log.steps(3).kill(1, recovery=0, after=0).steps(1).bring_back(1, pause=0)
    viewer = Viewer(log.steps(1).end(0).path)
    viewer.read()
    view = viewer.view()

    def area(times, values):
        return sum(v * (b - a) for a, b, v in zip(times, times[1:], values, strict=False))

    steps, degrees = view["steps"], view["degrees"]
    assert len(steps["at"]) <= 1000 and len(degrees["at"]) <= 1000 and len(view["moments"]) <= 501
    assert area([0, *steps["at"]], steps["rate"]) == approx(2401 * 5, rel=1e-3)
    first = [row[0] for row in degrees["values"]]
    assert area(degrees["at"], first) == approx(1801 * 3 + 600 * 2, rel=1e-3)
    assert (len(view["incidents"]), view["incident_count"]) == (1000, 1200)
