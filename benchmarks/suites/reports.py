"""The report, the page and the dashboard, on a month of 32,768 workers with 10,000 incidents."""

import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from benchmarks.harness.common import Figure
from benchmarks.harness.long_log import LongLog
from tests.support.browser import chromium

SHAPE = 128, 8, 32  # replicas, stages and degree, as in the paper
_STEPS = 1000, 100_000, 1_000_000
_open = build_opener(ProxyHandler({})).open
_DRAWN = """const done = arguments[0];
(function look() {
  if (!('drawn' in document.body.dataset)) return setTimeout(look, 5);
  requestAnimationFrame(() => setTimeout(() => done(performance.now())));
})()"""
_CHOSEN = """const [row, done] = arguments, began = performance.now();
document.querySelectorAll('#rows .incident')[row].click();
requestAnimationFrame(() => setTimeout(() => done([performance.now() - began, choice.incident])))"""


def measure(folder: Path) -> Iterator[Figure | str]:
    seconds = {}
    for count in _STEPS:
        (run := folder / str(count)).mkdir()
        (log := LongLog(run / "events.jsonl", *SHAPE)).with_faults(count)
        seconds[count], peak = _ntp("report", run, "--html", run / "report.html")
    size, page = ((run / name).stat().st_size / 1e6 for name in ("events.jsonl", "report.html"))
    name = f"seconds for the page of a million steps, in {size:,.0f} MB"
    yield Figure(name, seconds[count], at_most=20)
    yield Figure("its peak memory, MB", peak, at_most=1000)
    yield Figure("its size, MB", page, at_most=15)
    small, large = ((seconds[x] - seconds[1000]) / (x - 1000) for x in _STEPS[1:])
    yield Figure("time for each step, at a million over that at 100,000", large / small)
    if shutil.which("chromedriver"):
        yield from _page(run / "report.html")
    else:
        yield "the page's times need chromium and chromedriver"
    yield from _refresh(run, log)


def _ntp(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak MB. A child's rusage would count this process's memory before the exec."""
    code = "from ntp.cli.main import main; import sys; main(); assert 'torch' not in sys.modules; "
    code += "print(open('/proc/self/status').read())"
    began = time.monotonic()
    output = subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)], text=True)
    return time.monotonic() - began, int(re.findall(r"VmHWM:\s*(\d+)", output)[-1]) * 1024 / 1e6


def _page(page: Path) -> Iterator[Figure]:
    """Each time lasts until the frame after the drawing."""
    with chromium() as browser:
        browser.get(page.as_uri())
        drawn_s = browser.execute_async_script(_DRAWN) / 1000
        assert browser.execute_script("return run.incidents.length") == 10_000
        browser.execute_script("document.querySelector(\"#orders [data-key='lost_s']\").click()")
        chosen = [browser.execute_async_script(_CHOSEN, row) for row in range(20)]
    assert len({incident for _, incident in chosen}) == len(chosen)
    yield Figure("seconds until the page is drawn", drawn_s, at_most=3)
    yield Figure("seconds to choose an incident, worst of 20", max(chosen)[0] / 1000, at_most=0.3)


def _refresh(run: Path, log: LongLog) -> Iterator[Figure]:
    command = [sys.executable, "-m", "ntp", "dashboard", str(run), "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            url, times = json.loads(server.stdout.readline())["url"], []
            news = json.loads(_open(f"{url}view.json").read())
            for _ in range(20):
                log.steps(4)
                has = ",".join(f"{name}:{count}" for name, count in news["has"].items())
                began = time.monotonic()
                sent = _open(f"{url}view.json?seen={news['version']}&has={has}").read()
                times.append(time.monotonic() - began)
                news = json.loads(sent)
        finally:
            server.kill()
    yield Figure("kB that a refresh of the dashboard sends, after four new steps", len(sent) / 1e3)
    yield Figure("ms that it takes", 1000 * statistics.median(times))
