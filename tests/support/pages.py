"""Drives the page in a browser."""

import base64
import contextlib
import threading
from pathlib import Path

from ntp.cli.main import main
from ntp.goodput.account import Live
from ntp.goodput.server import Server, dashboard_routes
from ntp.goodput.view import Viewer
from ntp.sim.what_if import estimate
from tests.support.launching import wait_until

# Of a canvas's pixels, in a column from that point down: the theme's colours that each is near.
_COLOURS = """const [canvas, x, y, height, names] = arguments;
const copy = new OffscreenCanvas(1, height).getContext('2d', {willReadFrequently: true});
copy.drawImage(canvas, -Math.floor(x), -y);
const {data} = copy.getImageData(0, 0, 1, height);
const isNear = (name, row) => {
  copy.fillStyle = colour(name);
  const parts = [1, 3, 5].map((at) => parseInt(copy.fillStyle.slice(at, at + 2), 16));
  return parts.every((part, at) => Math.abs(part - data[4 * row + at]) < 6);
};
return Array.from({length: height}, (_, row) => (names ?? run.states).find((x) => isNear(x, row)))
"""


@contextlib.contextmanager
def served(log):
    with Server("127.0.0.1", 0, dashboard_routes(Live(Viewer, log), estimate)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server.url
        finally:
            server.shutdown()
            thread.join()


class Page:
    def __init__(self, browser):
        self.browser, self.js = browser, browser.execute_script

    def open(self, url, width=1366, dark=False):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 500}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        self.browser.get(url)
        wait_until(lambda: self.js("return 'drawn' in document.body.dataset"), "the page", 30)
        return self

    def report(self, run, **options):
        main(["report", str(run), "--html", "page.html"])
        return self.open(Path("page.html").resolve().as_uri(), **options)

    def refresh(self):
        """At once, and not at its next turn."""
        self.browser.execute_async_script("refresh().then(arguments[0])")

    def screenshot(self, name):
        """Of the whole page."""
        self.js("for (const canvas of panels.keys()) drawPanel(canvas)")
        width, height = self.js("return [innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        options = {"captureBeyondViewport": True, "clip": clip}
        image = self.browser.execute_cdp_cmd("Page.captureScreenshot", options)["data"]
        Path(name).write_bytes(base64.b64decode(image))

    def texts(self, selector):
        code = (
            "return [...document.querySelectorAll(arguments[0])].filter((x) => x.checkVisibility())"
        )
        return self.js(f"{code}.map((x) => x.textContent)", selector)

    def text(self, selector):
        return " ".join(self.texts(selector))

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def press(self, area, key):
        self.find(f"#{area} [data-key='{key}']").click()

    def corner(self, worker):
        return self.js("return grid.seats.corner(grid.moment.places.indexOf(arguments[0]))", worker)

    def colour(self, worker):
        """Of its cell, as drawn."""
        x, y = self.corner(worker)
        return self.js(_COLOURS, self.find("#grid"), x + 1, y + 4, 1, None)[0]

    def plot(self, title):
        canvas = self.find(f"canvas[aria-label^='{title}']")
        self.js("drawPanel(arguments[0])", canvas)  # as when it is scrolled to
        return canvas

    def reading(self, title, at):
        """What pointing at that time says."""
        code = "const p = panels.get(arguments[0]), at = arguments[1]; "
        return self.js(code + "return p.describe(at, p.frame.x(at), 9)", self.plot(title), at)

    def ink(self, title, at, name):
        """How many pixels of about that colour the plot has at that time."""
        canvas = self.plot(title)
        x = self.js("return panels.get(arguments[0]).frame.x(arguments[1])", canvas, at)
        return self.js(_COLOURS, canvas, x, 0, 104, [name]).count(name)
