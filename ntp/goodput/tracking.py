"""A run's log as one wandb run, whatever its launches, restores and controllers.

wandb's own step is the number of the log's line, which never goes back, and charts use `step`.
A new process goes on after the last line that is known to be safe: the server says which, and
offline, each finished folder does. An unfinished folder is replaced.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from ntp.goodput.account import Account
from ntp.goodput.events import Event
from ntp.goodput.reader import finite
from ntp.goodput.stages import stage_degrees

_DONE = "ntp-lines"
_FIGURES = (
    *("goodput", "effective_goodput", "mfu", "gpu_hours_lost", "energy_j"),
    *("wall_s", "productive_s", "tokens", "lost_steps"),
)
_OF_INCIDENTS = ("detect_s", "recover_s", "lost_s", "lost_steps", "moved_bytes")
_TAKEN = {  # ntp's own keys, up to any slash
    *(*_FIGURES, "step", "loss", "grad_norm", "tokens_per_s", "lowest_degree", "power_w"),
    *("incident/", "badput_s/", "workers/", "lowest_degree/"),
}
_FIGURES_EVERY_S = 10.0
_LINES_AT_ONCE = 1000


class Tracker:
    """Follows a log, and sends its steps and figures to wandb."""

    def __init__(self, log: Path, project: str, say: Callable[[str], None]) -> None:
        self._folder, self._project, self._say = log.parent, project, say
        self._account = Account(log, self._note)
        self._run: wandb.Run | None = None
        self._starts: list[Event] = []
        self._rows: list[tuple[int, dict[str, Any]]] = []
        self._done = self._incidents = 0  # the lines that wandb has, and the incidents told of
        self._figures_due = self._last_commit = 0.0

    def follow(self) -> None:
        """Up to the log's present end."""
        ended = False
        while not ended:
            ended = self._account.read(_LINES_AT_ONCE)
            for start in self._starts:
                self._run = self._run or self._open(start["job"])
                self._run.config.update(start.get("config", {}), allow_val_change=True)
            for line, row in self._rows:
                if self._run is not None and line > self._done:
                    self._run.log(row, step=line, commit=True)
            self._starts, self._rows = [], []

    def finish(self) -> None:
        self.follow()
        if (run := self._run) is not None:
            ending, folder, offline = self._account.ledger.ending, Path(run.dir).parent, run.offline
            run.finish(1 if ending is None else ending["exit_code"])
            if offline:
                (folder / _DONE).write_text(str(self._account.reader.line))

    def _open(self, name: str) -> wandb.Run:
        settings = wandb.Settings(  # they would describe this process, and not the training
            silent=True,
            console="off",
            disable_git=True,
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        usual = wandb.setup().settings
        options: dict[str, Any] = {"name": usual.run_name or self._account.name, "id": name}
        options |= {"project": self._project, "dir": self._folder, "settings": settings}
        run = None
        if usual.mode not in ("offline", "dryrun"):
            try:
                run = wandb.init(**options, resume="allow")
                self._done = run.step - 1
            # With no key, a wrong one (`AuthenticationError` is a `CommError`), or no server.
            except (wandb.errors.UsageError, wandb.errors.CommError) as error:
                cause = " ".join(str(error).split())[:300]
                self._say(f"warning: wandb logs offline, in {self._folder}/wandb: {cause}")
                wandb.teardown()  # or its service keeps the run's id, as one that is in use
        if run is None:
            self._done = self._tidy(name)
            run = wandb.init(**options, mode="offline")
        elif run.url:
            self._say(f"wandb shows the run at {run.url}")
        run.define_metric("*", step_metric="step")
        return run

    def _tidy(self, name: str) -> int:
        done = 0
        for folder in self._folder.glob("wandb/offline-run-*"):
            if folder.name.endswith(f"-{name}"):
                try:
                    done = max(done, int((folder / _DONE).read_text()))
                except (FileNotFoundError, ValueError):
                    shutil.rmtree(folder, ignore_errors=True)
        return done

    def _note(self, event: Event) -> None:
        kind, account = event["event"], self._account
        if kind == "start" and isinstance(event.get("job"), str):
            self._starts.append(event)
            self._last_commit = event["time"]
        elif kind in ("step", "end"):
            row = {"step": account.last_step.get("step", 0)}
            row |= self._of_step(event) if kind == "step" else {}
            if kind == "end" or "incident/lost_s" in row or event["time"] >= self._figures_due:
                self._figures_due = event["time"] + _FIGURES_EVERY_S
                row |= self._figures()
            self._add_row(row | _metrics(event, ""))
        elif kind == "evaluation":
            prefix = "eval_ema/" if event.get("ema") else "eval/"
            self._add_row({"step": event["step"]} | _metrics(event, prefix))

    def _add_row(self, row: dict[str, Any]) -> None:
        known = {name: value for name, value in row.items() if value is not None}
        self._rows.append((self._account.reader.line, known))

    def _of_step(self, event: Event) -> dict[str, Any]:
        ledger, seconds = self._account.ledger, event["time"] - self._last_commit
        self._last_commit = event["time"]
        row = {name: finite(event.get(name)) for name in ("loss", "grad_norm")}
        row["tokens_per_s"] = event["tokens"] / seconds if seconds > 0 else None
        row["lowest_degree"] = min(event["degrees"])
        by_stage = zip(*stage_degrees(event, ledger.stages) or (), strict=True)
        row |= {f"lowest_degree/stage_{stage}": min(x) for stage, x in enumerate(by_stage)}
        if len(ledger.incidents) > self._incidents and ledger.open is None:
            self._incidents, incident = len(ledger.incidents), ledger.incidents[-1]
            row |= {f"incident/{name}": getattr(incident, name) for name in _OF_INCIDENTS}
            return row | {"incident/cause": incident.cause}
        return row

    def _figures(self) -> dict[str, Any]:
        figures, workers = self._account.figures(), self._account.workers
        return {
            **{name: figures[name] for name in _FIGURES},
            **{f"badput_s/{cause}": seconds for cause, seconds in figures["badput_s"].items()},
            **{f"workers/{state}": count for state, count in workers.counts().items()},
            "power_w": workers.power_w if workers.draw_w else None,
        }


def _metrics(event: Event, prefix: str) -> dict[str, float | None]:
    """The script's figures. One with a key of ntp's or of wandb's goes under `metrics/`."""
    found = {}
    for name, value in event.get("metrics", {}).items():
        key = prefix + name
        taken = key.startswith("_") or "".join(key.partition("/")[:2]) in _TAKEN
        found["metrics/" * taken + key] = finite(value)
    return found
