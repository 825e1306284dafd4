"""The page of `ntp report --html` and `ntp dashboard`. Its script draws what `view` gives."""

import base64
import hashlib
import html
import json
import math
import re
from importlib import resources
from pathlib import Path
from typing import Any

from ntp.goodput import text, words
from ntp.goodput.account import Account
from ntp.goodput.timeline import Levels, Timeline

_MOST_INCIDENTS = 1000
_LONGEST_TEXT = 500


class Viewer(Account):
    """An account that also keeps the history that the page plots."""

    def __init__(self, log: Path) -> None:
        super().__init__(log, lambda event: self.timeline.add(event))
        self.timeline: Timeline = Timeline(self.workers)

    def view(self) -> dict[str, Any]:
        """Times are in seconds from the first launch."""
        report, timeline, began = self.figures(), self.timeline, self.ledger.began or 0.0
        incidents = [incident.describe() for incident in self.ledger.incidents[-_MOST_INCIDENTS:]]
        spent = {"productive": report["productive_s"], **report["badput_s"]}
        span = max(0.0, timeline.latest - began)
        places = 3 - math.floor(math.log10(span or 1))  # so at most 10,000 marks

        def levels(series: Levels) -> dict[str, Any]:
            values = [[round(value, 2) for value in row] for row in series.values]
            return {"at": [round(time - began, 3) for time in series.times], "values": values}

        return {
            "name": self.name,
            "headline": text.headline(report)[:_LONGEST_TEXT],
            "ended": report["end"] is not None,
            "problems": self.reader.problems()[:5],
            "figures": list(text.figures(report)),
            "spent": [[name, seconds, words.duration(seconds)] for name, seconds in spent.items()],
            "span": span,
            "healthy_rate": report["healthy_tokens_per_s"],
            "steps": self._steps(began),
            "stages": timeline.stages,
            "degrees": levels(timeline.degrees),
            "draw": levels(timeline.draw_w),
            "boost": levels(timeline.boost_w),
            "simulated": self.workers.simulated,
            "moments": [x | {"time": x["time"] - began} for x in timeline.moments()],
            "marks": sorted({round(x.time - began, places) for x in self.ledger.incidents}),
            "columns": text.COLUMNS,
            "incident_count": len(self.ledger.incidents),
            "incidents": [
                {
                    "at": x["time"] - began,
                    "until": x["time"] - began + x["detect_s"] + x["recover_s"],
                    "cells": text.row(x, began),
                    "cause": text.cause(x)[:_LONGEST_TEXT],
                }
                for x in incidents
            ],
        }

    def _steps(self, began: float) -> dict[str, list[Any]]:
        at, steps, rates, means, before = [], [], [], [], began
        for time, step, tokens, losses, count in self.timeline.points:
            if time > before:
                at.append(round(time - began, 3))
                steps.append(step)
                rates.append(float(f"{tokens / (time - before):.5g}"))
                means.append(float(f"{losses / count:.5g}") if count else None)
                before = time
        return {"at": at, "step": steps, "rate": rates, "loss": means}


def render(view: dict[str, Any], live: bool = False) -> bytes:
    """One file, which may load nothing from anywhere but, if `live`, its own server."""
    from plotly.offline import get_plotlyjs

    assets = resources.files("ntp.goodput") / "assets"
    scripts = [get_plotlyjs(), (assets / "page.js").read_text("utf-8")]
    digests = (base64.b64encode(hashlib.sha256(x.encode()).digest()).decode() for x in scripts)
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; script-src "
    policy += " ".join(f"'sha256-{digest}'" for digest in digests) + "; connect-src 'self'" * live
    parts = {
        "policy": policy,
        "title": html.escape(view["name"]),
        "style": (assets / "page.css").read_text("utf-8"),
        "view": json.dumps(view | {"live": live}, separators=(",", ":")).replace("<", "\\u003c"),
        "scripts": "".join(f"<script>{script}</script>\n" for script in scripts),
    }
    template = (assets / "page.html").read_text("utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda name: parts[name[1]], template).encode(errors="replace")
