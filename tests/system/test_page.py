"""The page in a real browser: what it draws, and what a user can do with it."""

import fcntl
import re
from collections import Counter

import pytest
from pytest import approx
from selenium.webdriver import ActionChains, Keys

from tests.support.browser import chromium
from tests.support.histories import RandomRun
from tests.support.launching import wait_until
from tests.support.logs import Log, eventful
from tests.support.pages import Page, served

MARKUP = '</script><img src=x onerror="document.title=1"><a href="x">a</a> &amp; {{view}} %{x}'
OVERFLOWS = """return [document.documentElement, ...document.querySelectorAll('section, #rows')]
  .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.outerHTML.slice(0, 60))"""


@pytest.fixture(scope="module")
def _browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(_browser):
    yield Page(_browser)
    _browser.get("about:blank")
    assert [x for x in _browser.get_log("browser") if x["source"] != "network"] == []


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(x, marks=pytest.mark.soak) for x in range(2, 20))]
)
def test_it_shows_what_happened(page, seed):
    with RandomRun(seed).played(15) as run:
        page.report(run.dir)
    counts = Counter(map(run.final_state, range(run.size)))
    legend = (re.search(r"([\d,]+) (\w+)", x) for x in page.texts("#legend > span"))
    assert {x[2]: int(x[1].replace(",", "")) for x in legend} == counts
    assert len(page.texts("#rows .incident")) == run.incidents
    assert page.text("#figures a[href='#hardware'] b") == str(sum(map(len, run.failures.values())))
    flags = page.js("return [...run.steps.flags].map((x) => [!!(x & UNDONE), !!(x & SKIPPED)])")
    assert flags == [[step["undone"], step["skipped"]] for step in run.steps]
    for worker, _, number in run.losses:
        page.js("chooseIncident(arguments[0])", number)
        assert page.colour(worker) == "lost"


def test_an_early_incident_of_700_and_a_stop_in_a_run_of_days(page):
    log = Log(4, 8).start().steps(5, 60)
    for turn in range(350):
        log.kill(turn % 32, silent_s=319 * (turn == 2), recovery=0.6).steps(6, 60)
        log.bring_back(turn % 32).steps(6, 60)
    page.report(log.dir)
    page.press("orders", "lost_s")
    assert page.texts("#rows .incident")[0].endswith("step 29320.00 sworker 2 lost")
    page.find("#rows .incident").click()
    assert [page.colour(worker) for worker in (1, 2)] == ["healthy", "lost"]
    assert page.text("#moment") == "in the past: 2027-01-15 08:34:26"

    fault = 4 + 29 * 60 + 2 * 1.1
    start, stop = page.js("return choice.range")
    assert start < fault < fault + 320 < stop < start + 2400
    inked = [page.ink("Tokens", fault + at, "accent") for at in (-100, -5, 5, 160, 315, 400)]
    assert min(*inked[:2], inked[5]) > 75 and inked[2:5] == [0, 0, 0]  # the full rate is 86 high
    steps = [page.reading("Tokens", fault + at).partition("\n")[2] for at in (-1, 1, 319, 321)]
    assert steps == ["step 28", *["no step under way"] * 2, "step 29"]

    page.find("#search").send_keys("worker 2 lost")
    assert page.text("#incident-note").startswith("11 of 700")


def test_the_incident_whose_slower_steps_cost_most(page):
    log = Log().start().steps(9).kill(1).steps(40, 1.5).bring_back(1).steps(2)
    page.report(log.kill(4, recovery=9).steps(2, 1.5).dir)
    page.press("orders", "slowdown_s")
    first = page.texts("#rows .incident")[0]
    assert first.endswith("20.00 s in slower steps0.65 sworker 1 lost")


def test_a_healthy_grid_of_small_cells_keeps_its_colour_when_it_is_drawn_again(page):
    page.report(Log(16, 72).start().steps(3).dir)
    page.js("drawGrid()")
    assert [page.colour(worker) for worker in (0, 1151)] == ["healthy"] * 2


def test_resumes_leave_gaps_with_no_boost_and_mark_what_they_undo(page):
    log = Log().start().steps(10).kill(1).boost([0, 2]).steps(10).boost([0, 2], 500).steps(5)
    log.end(0.35, 75, "preempted").start(60, step=25).steps(5).boost([0]).steps(20)
    page.report(log.start(60, step=40).steps(20).boost([3]).steps(3).end().dir)
    watts = {at: page.reading("Boost", at)[:5] for at in (20, 27, 60, 96, 110, 150, 190, 205)}
    assert list(watts.values()) == [
        "300 W",
        "0 W a",
        "no re",
        "0 W a",
        "150 W",
        "no re",
        "0 W a",
        "150 W",
    ]
    for title in "Boost", "Loss", "Tokens":
        assert page.ink(title, 20, "accent") and not page.ink(title, 60, "accent")
        assert not page.ink(title, 150, "accent") and page.ink(title, 150, "down")
    assert page.reading("Loss", 114).endswith("step 44, undone") and page.ink("Loss", 114, "undone")
    assert page.reading("Loss", 188).endswith("step 44") and not page.ink("Loss", 188, "undone")
    page.js("chooseTime(150)")
    assert page.texts("#legend > span") == ["\u00b76 stopped"]


def test_a_live_page_from_before_the_log_until_its_server_is_gone(page):
    log = Log(name="<b onclick=x>&lt;")
    with served(log.path) as url, (log.dir / "lock").open("w") as lock:
        assert page.open(url).text("#status") == "waiting for the job"
        fcntl.flock(lock, fcntl.LOCK_SH)
        log.start().steps(30).lose(4, reason=MARKUP).layout(1, MARKUP).boost([3, 5]).steps(30)
        log.write("evaluation", step=60, metrics={MARKUP: 1.0})
        wait_until(lambda: page.text("#status") == "running", "the page to follow the log")
        assert [page.colour(worker) for worker in (0, 3, 4)] == ["healthy", "boosted", "lost"]

        # It stays with the incident, says so, and offers the way back.
        page.find("#rows .incident").click()
        zoomed = page.js("return choice.range"), page.text("#range")
        log.kill(0).steps(30)
        page.refresh()
        assert (page.js("return choice.range"), page.text("#range")) == zoomed
        assert page.text("#moment").startswith("in the past") and page.colour(0) == "healthy"
        assert page.browser.switch_to.active_element.text.endswith(MARKUP)
        page.find("#present").click()
        assert (page.text("#moment"), page.colour(0)) == ("now", "lost")

        lock.close()  # as by kill -9
        page.refresh()
        assert page.text("#status") == "not running" and "never logged" in page.text(".alert.error")
        assert page.texts("#legend > span") == ["\u27152 lost", "\u00b74 stopped"]

        log.end(1, 1, MARKUP)
        for show in page.refresh, lambda: page.open(url):
            show()
            assert page.text("#status.error") == "failed" and MARKUP in page.text(".alert.error")
            assert page.text("#name") == log.dir.name == page.browser.title.removesuffix(" - ntp")
            assert all(MARKUP in page.text(x) for x in ("#rows", "#failing", "#more-plots"))
            assert (
                page.js("return document.querySelectorAll('img, [href=x], header b').length") == 0
            )
        updated = page.text("#updated").removeprefix("updated ")
    # A connection that the browser made in advance may be answered yet.
    wait_until(lambda: page.refresh() or page.text("#status") == "out of date", "the notice", 10)
    assert (
        re.match(r"The dashboard's server is not answering\. .* at (.{19})", page.text("#offline"))[
            1
        ]
        >= updated
    )


def test_trouble_is_plain_at_a_glance(page):
    log = Log().start().steps(5)
    for step in range(5, 10):
        log.write("step", 1, step=step, tokens=5, loss=None, skipped=True, productive_s=1)
    page.report(log.lose(2).dir)
    assert page.text("#updated").startswith("written 20")
    assert page.texts("#rows b") == ["not recovered"] and page.ink("Loss", 12, "quarantined")
    since, skipped = page.texts(".alert.error")
    assert "worker 2 lost" in since and skipped.startswith("5 of 10 steps (50.0%) skipped")

    trace = "Traceback (most recent call last):\n  File\nKeyError: 'x'\n\nIts steps were saved."
    log.write("end", 1, exit_code=1, reason=f"worker 0 raised:\n{trace}")
    failed = page.report(log.dir).texts(".alert.error")[0]
    assert failed == "The job failed with code 1: worker 0 raised: KeyError: 'x'"


def test_which_hardware_keeps_failing(page):
    log = Log(2, 4, stages=3).start()
    for worker in range(24):
        log.write("worker", worker=worker, hostname=f"node-{worker // 4}")
        log.write("gpu", worker=worker, uuid=f"GPU-{worker}")
    log.layout(0, "start").steps(5).kill(9).steps(5).swap(2, 0, 1).kill(14).steps(50)
    for quarantined in False, True:
        log.write("worker", 1, worker=14, hostname="node-3").write(
            "lost", worker=14, reason="Xid 48"
        )
        log.write("probe", worker=14, passed=True, quarantined=quarantined)
    page.report(log.steps(1).end(0).dir)
    assert page.texts("#failing tr:first-child td") == [
        *("worker 14", "3", "53.25 s", "quarantined", "node-3", "GPU-14"),
        "Xid 48 (x2); killed by SIGKILL",
    ]
    page.press("failing", "worker 14")
    assert len(page.texts("#failing .each button")) == 3
    page.press("columns", "time out")
    assert page.texts("#failing td:first-child > button") == ["worker 9", "worker 14"]

    # The group of worker 9 has joined replica 1, in stage 2.
    (x9, y9), (x14, y14), (x3, y3), (x4, _) = map(page.corner, (9, 14, 3, 4))
    assert y9 == y14 > y3 and x14 < x4 < x9 and x4 - x3 > x3 - page.corner(2)[0]
    assert page.js("return run.shortGroups.map((x) => x.group)") == [2, 3, 5]
    page.press("shadings", "failures")
    assert page.colour(14) == "lost" != page.colour(9) != page.colour(15) == "idle"
    page.press("groupings", "host")
    assert page.colour(15) == "lost" and page.texts("#failing td:first-child") == [
        "node-2",
        "node-3",
    ]
    assert "simulator" in page.text("#saved .tag") and len(page.texts("#savings > div")) == 3


def test_a_lost_cell_names_the_gpu_that_failed_and_not_its_replacement(page):
    def place(host, uuid):
        return log.write("worker", worker=3, hostname=host).write("gpu", worker=3, uuid=uuid)

    log = Log().start()
    place("old", "GPU-old").layout(0, "start").steps(5).kill(3).steps(5).bring_back(3)
    page.report(place("new", "GPU-new").steps(5).dir)
    assert "new \u00b7 GPU-new" in page.js("return describePlace(3)")
    page.js("chooseIncident(0)")
    assert "old \u00b7 GPU-old" in page.js("return describePlace(3)")
    page.js("chooseTime(6)")
    assert "new" not in page.js("return describePlace(3)")


@pytest.mark.soak
def test_news_leaves_selected_text_and_a_smaller_launch_keeps_its_rows(page):
    log = Log(4, 2).start().steps(5).kill(7).steps(5)
    log.replicas = 2
    log.start(5, step=10).steps(5).kill(0).steps(5)
    with served(log.path) as url:
        page.open(url).js("getSelection().selectAllChildren($('failing').rows[0].cells[0])")
        log.steps(1)
        page.refresh()
        assert page.js("return String(getSelection())").startswith("worker ")
    code = "const p = panels.get(arguments[0]), {top, bottom} = p.frame; "
    code += "return [12, 31].map((at) => p.describe(at, 0, top + 0.4 * (bottom - top)))"
    assert page.js(code, page.plot("Degree")) == ["replica 1: degree 2"] * 2


def test_by_keyboard_in_the_dark(page):
    page.report(eventful(2, 8).dir, dark=True)
    assert page.js("return getComputedStyle(document.body).backgroundColor") == "rgb(16, 20, 26)"
    assert page.colour(0) == "boosted" and page.ink("Power drawn", 200, "accent")

    def type_keys(*keys):
        ActionChains(page.browser, duration=0).send_keys(*keys).perform()

    page.js("$('zooms').lastChild.focus()")
    type_keys(Keys.TAB, "+", Keys.ARROW_LEFT)
    span = page.js("return run.span")
    assert page.js("return choice.range") == approx([span / 8, 5 * span / 8])
    type_keys("0", *[Keys.TAB] * 4, Keys.ARROW_RIGHT, Keys.ARROW_DOWN)
    assert page.text("#worker").startswith("worker 8: healthy \u00b7 replica 1")
    type_keys(*[Keys.TAB] * 9, *[Keys.ARROW_DOWN] * 3, Keys.ENTER)
    assert page.text("#chosen b") == "worker 11 lost" and page.colour(11) == "lost"
    type_keys(Keys.ESCAPE)
    assert page.text("#chosen") == "" and page.js("return choice.range") is None


@pytest.mark.parametrize("shape", [(2, 8), pytest.param((16, 72), marks=pytest.mark.soak)])
def test_on_a_phone(page, shape):
    page.report(eventful(*shape).dir, width=390)
    assert page.js(OVERFLOWS) == [] and page.js("return innerWidth") == 390
    assert page.js("return $('rows').querySelector('.cause').getBoundingClientRect().right") <= 390
    page.js("$('history').scrollIntoView()")
    before = page.js("return scrollY")
    for kind, y in ("Start", 260), *(("Move", y) for y in (230, 180, 120)), ("End", None):
        touch = {"type": f"touch{kind}", "touchPoints": [{"x": 200, "y": y}] if y else []}
        assert (
            kind != "Start"
            or page.js("return document.elementFromPoint(200, 260).tagName") == "CANVAS"
        )
        page.browser.execute_cdp_cmd("Input.dispatchTouchEvent", touch)
    wait_until(lambda: page.js("return scrollY") > before + 50, "the swipe to scroll", 10)
    assert page.js("return [choice.range, choice.at]") == [None, None]


def test_dragging_zooms(page):
    page.report(Log().start().steps(96).end(0).dir)
    canvas = page.plot("Loss")
    drag = ActionChains(page.browser, duration=0).move_to_element(canvas).click_and_hold()
    drag.move_by_offset(200, 0).release().perform()
    start, stop = page.js("return choice.range")
    assert 45 < start < 50 and 68 < stop < 75
