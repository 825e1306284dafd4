"""Kills and returns at chosen steps, so that one job can take turns at several layouts."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ntp
from benchmarks.harness.common import events
from ntp.waiting import poll_until

Event = dict[str, Any]
_JOINING_S = 0.25  # for a replacement to reach the controller, and so be in the next step


@dataclass(frozen=True)
class Outage:
    """The worker is killed in step `step`, and is let back in as step `recall` begins."""

    worker: int
    step: int
    recall: int
    phase: str = "forward"


class Outages:
    def __init__(self, folder: Path, outages: Sequence[Outage]) -> None:
        self._folder, self.outages = folder, outages

    def settings(self) -> list[str]:
        kills = ", ".join(
            f"{{kind: kill, worker: {one.worker}, step: {one.step}, phase: {one.phase}}}"
            for one in self.outages
        )
        return [
            f"faults.inject=[{kills}]",
            *("recovery.rejoin_after_s=0", "recovery.stable_after_s=0", "power.driver=none"),
        ]

    def await_recall(self, job: ntp.Job) -> None:
        """Just before `job.steps`. It holds back a killed worker's replacement."""
        fired = [event for event in events(self._folder, "fault") if event["worker"] == job.worker]
        if fired:
            recall = self.outages[fired[-1]["index"]].recall
            _await(self._folder / f"recall-{recall}")
            (self._folder / f"ready-{recall}-{job.worker}").touch()

    def recall(self, step: int) -> None:
        """In every worker, before `with step:`. That step's time then means nothing."""
        for outage in (one for one in self.outages if one.recall == step):
            (self._folder / f"recall-{step}").touch()
            _await(self._folder / f"ready-{step}-{outage.worker}")
            time.sleep(_JOINING_S)

    def check(self) -> None:
        """That each kill fired where it was meant to, and that no other worker was lost."""
        meant = [(one.worker, one.step, one.phase) for one in self.outages]
        fired = [(e["worker"], e["step"], e["phase"]) for e in events(self._folder, "fault")]
        if fired != meant:
            raise RuntimeError(f"the kills were to be {meant}, but these fired: {fired}")
        lost = [event["worker"] for event in events(self._folder, "lost")]
        if lost != [one.worker for one in self.outages]:
            raise RuntimeError(f"the kills were {meant}, but these workers were lost: {lost}")

    def calm_steps(self) -> list[tuple[Event, float]]:
        """Each step with its time from the commit before, less those that a change touched."""
        touched = {step for one in self.outages for step in (one.step, one.recall)}
        return [
            (step, step["time"] - before["time"])
            for before, step in itertools.pairwise(events(self._folder, "step"))
            if before["generation"] == step["generation"] and step["step"] not in touched
        ]


def _await(path: Path) -> None:
    if not poll_until(path.exists, 600, 0.1):
        raise TimeoutError(f"{path.name} never came")
