"""The demo on NCCL: a kill, a shrink and a return, with the weights checked.

Workers that share a card take turns on it, so a collective's time grows quickly with their number.
Short trials, from the smallest shape up, find the largest that fits the time.
"""

import os
import shutil
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gpu.runner import Outcome, Runner
from tests.support.launching import Run, inject, shape
from tests.support.nccl_log import logging_to, ran_on_nccl, warnings

DEGREES = 2, 4, 8  # of each of two replicas
LEAST_STEPS, MOST_STEPS = 16, 120
_TRIAL_STEPS, _TRIAL_LIMIT_S, _SAMPLES = 4, 120, 8  # the last, of a replica in a step
_MARGIN = 1.3
_GROWTH = 2.5  # of a trial's time, from one degree to the next
_VERIFY_S = 0.2  # for a step


@dataclass(frozen=True)
class Plan:
    """What a trial says of a demo at its degree."""

    tp: int
    start_s: float  # until the first commit
    step_s: float

    def steps(self, left_s: float) -> int:
        """The most that fit. A shrink and a return may each take as long as the start."""
        spare_s = left_s / _MARGIN - 3 * self.start_s
        if spare_s < 4 * self.start_s / 3:  # so that `sample_s` fits too
            return 0
        return min(MOST_STEPS, int(spare_s / (self.step_s + _VERIFY_S)))

    def sample_s(self, steps: int) -> float | None:
        """A pace at which the steps after the kill outlast a worker's start, if they would not."""
        needed_s = 4 * self.start_s / 3 / (steps - steps // 4)
        return needed_s / _SAMPLES if needed_s > self.step_s else None


def run(runner: Runner, device: str) -> None:
    plan = Plan(DEGREES[0], 30, 1)  # if even the first trial fails, for the sake of the log
    for tp in DEGREES:
        affordable_s = runner.left_s if tp == DEGREES[0] else _affordable_s(plan, runner.left_s)
        if tp > DEGREES[0] and affordable_s < _GROWTH * (plan.start_s + _TRIAL_STEPS * plan.step_s):
            break
        tried = _trial(runner, device, tp, min(affordable_s, _TRIAL_LIMIT_S))
        if tried is None or (tp > DEGREES[0] and tried.steps(runner.left_s) < LEAST_STEPS):
            break
        plan = tried
    _demo(runner, device, plan)


def _affordable_s(plan: Plan, left_s: float) -> float:
    """For another trial, with that plan's shortest demo still to come."""
    return max((s for s in range(int(left_s)) if plan.steps(left_s - s) >= LEAST_STEPS), default=0)


def _trial(runner: Runner, device: str, tp: int, limit_s: float) -> Plan | None:
    runner.say(f"Trying 2 replicas of degree {tp}")
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"train.steps={_TRIAL_STEPS}", "train.save=false"]
        outcome, job = _train(runner, Path(folder), device, tp, settings, limit_s, aloud=False)
        times = [event["duration_s"] for event in job.events("step")]
    if outcome.problem is None:
        step_s = statistics.median(times[1:])
        plan = Plan(tp, outcome.seconds - (_TRIAL_STEPS - 1) * step_s, step_s)
        runner.say(f"It starts in {plan.start_s:.0f} s, and a step takes {step_s:.2f} s")
        return plan
    runner.say(f"It failed: {outcome.problem}")
    if outcome.code is not None or tp == DEGREES[0]:  # else it is only too slow
        runner.record(f"a trial at degree {tp}", outcome.problem)
    return None


def _demo(runner: Runner, device: str, plan: Plan) -> None:
    tp, steps = plan.tp, max(LEAST_STEPS, plan.steps(runner.left_s))
    settings = [f"train.steps={steps}", f"train.log_every={steps // 12}", "train.verify=true"]
    settings += [inject((tp + tp // 2 - 1, steps // 4, "backward")), "recovery.rejoin_after_s=0"]
    if (sample_s := plan.sample_s(steps)) is not None:
        runner.say("The steps are paced, so that the lost worker is back before the last")
        settings.append(f"pace.sample_s={sample_s:.4f}")
    with tempfile.TemporaryDirectory() as folder:
        outcome, job = _train(runner, Path(folder), device, tp, settings, runner.left_s)
        problem = outcome.problem
        if problem is None and job.degrees != [(tp, tp), (tp, tp - 1), (tp, tp)]:
            problem = f"its degrees went {job.degrees}, and not down and up once"
        if problem is None and not ran_on_nccl(Path(folder)):
            problem = "NCCL logged no communicator"
        if (log := job.dir / "events.jsonl").exists():
            shutil.copy(log, runner.folder)
    name = f"the demo, at 2 replicas of degree {tp} for {steps} steps"
    runner.record(name, problem, seconds=outcome.seconds, paced=sample_s is not None)


def _train(
    runner: Runner,
    folder: Path,
    device: str,
    tp: int,
    settings: list[str],
    limit_s: float,
    aloud: bool = True,
) -> tuple[Outcome, Run]:
    program = "ntp" if device == "cuda" else "tests.scripts.stand_in"
    command = ["-m", program, "train", *shape(2, tp), f"run.device={device}", "run.dir=run"]
    command += ["run.share_gpus=true", "stragglers.steps=0", "model.dtype=float64", *settings]
    environment = {**os.environ, **logging_to(folder)}
    outcome = runner.python(command, limit_s, aloud, cwd=folder, env=environment)
    runner.say(warnings(folder), aloud=False)
    return outcome, Run(outcome.code, outcome.output, folder / "run")
