"""The page of `ntp report --html` and `ntp dashboard`. Its scripts draw what a `Viewer` gives."""

import base64
import hashlib
import html
import json
import re
import time
from importlib import resources
from typing import Any

from ntp.goodput.outages import Estimator
from ntp.goodput.view import Viewer

_MOST_SAVED_BYTES = 14_500_000  # of the view in a saved page
# Each may use those before it. All may read `run` and `choice`, and call `redraw`.
_SCRIPTS = (
    *("dom", "words", "data", "moments", "choice", "axes", "painters", "plots", "zoom"),
    *("seats", "grid", "incidents", "hardware", "summary", "main"),
)
_STYLES = ("theme", "page")


def saved(viewer: Viewer, estimator: Estimator | None = None) -> bytes:
    return render(viewer.view(estimator, most_bytes=_MOST_SAVED_BYTES) | {"written": time.time()})


def render(view: dict[str, Any], live: bool = False) -> bytes:
    """One file, which may load nothing from anywhere but, if `live`, its own server."""
    assets = resources.files("ntp.goodput") / "assets"
    script = '"use strict";\n' + "".join((assets / f"{x}.js").read_text("utf-8") for x in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    policy += f"script-src 'sha256-{digest}'" + "; connect-src 'self'" * live
    parts = {
        "policy": policy,
        "title": html.escape(view["name"]),
        "style": "".join((assets / f"{name}.css").read_text("utf-8") for name in _STYLES),
        "view": json.dumps(view | {"live": live}, separators=(",", ":")).replace("<", "\\u003c"),
        "script": script,
    }
    template = (assets / "page.html").read_text("utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda name: parts[name[1]], template).encode(errors="replace")
