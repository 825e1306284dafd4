"""A made-up event log of a large job, with each line as a job writes it."""

import json
import random
from pathlib import Path
from typing import Any

STEPS_BETWEEN_FAULTS = 200  # each is two incidents: the loss, and the return
_STEPS_OUT, _HOST_WORKERS = 40, 8
_LISTS = "lists"  # stands for those of a line, which are formatted only when they change


class LongLog:
    def __init__(self, path: Path, replicas: int, stages: int, tp: int) -> None:
        self._path, self._stages, self._tp = path, stages, tp
        self._rng, self._now, self._step, self._generation = random.Random(0), 1.8e9, 0, -1
        self._size, self._lines = replicas * stages * tp, list[str]()
        self._rows = [list(range(r * stages * tp, (r + 1) * stages * tp)) for r in range(replicas)]
        self._seats = list(map(json.dumps, self._rows))
        layout = {"replicas": replicas, "stages": stages, "tp": tp}
        self._write("start", 0, format=1, config={"layout": layout})
        for worker in range(self._size):
            self._start(worker)
        self._layout("start", 0, out=False)

    def with_faults(self, steps: int) -> None:
        for _ in range(steps // STEPS_BETWEEN_FAULTS):
            worker = self._rng.randrange(self._size)
            self.steps(STEPS_BETWEEN_FAULTS - _STEPS_OUT)
            self._write("lost", 0.5, worker=worker, reason="killed by SIGKILL", silent_s=0.0)
            self._write("halt", 0, generation=self._generation)
            self._layout(f"worker {worker} lost (killed by SIGKILL)", worker, out=True)
            self.steps(_STEPS_OUT)
            self._start(worker)
            self._write("ready", 0, worker=worker)
            self._layout(f"worker {worker} returned", worker, out=False)
        self.steps(1)

    def steps(self, count: int) -> None:
        draw = self._rng.random
        for step in range(self._step, self._step + count):
            spent = {"productive_s": round(2.5 + draw() / 50, 6), "recovery_s": 0.0}
            spent |= {f"{x}_s": round(draw() / 500, 6) for x in ("data", "checkpoint", "loop")}
            self._write(
                "step",
                sum(spent.values()),
                **{"step": step, "generation": self._generation, _LISTS: 0},
                **{"loss": 2 + 60 / (10 + step**0.5) + draw() / 9, "grad_norm": draw()},
                **{"tokens": 2**24, "samples": 1024, "skipped": False, "received_bytes": 0},
                **{"duration_s": 2.5 + draw() / 50, **spent},
            )
            self._lines[-1] = self._lines[-1].replace(f'"{_LISTS}": 0', self._degrees)
        self._step += count
        with self._path.open("a") as file:
            file.writelines(self._lines)
        self._lines.clear()

    def _write(self, kind: str, after: float, **fields: Any) -> None:
        self._now += after
        self._lines.append(json.dumps({"event": kind, "time": self._now, **fields}) + "\n")

    def _start(self, worker: int) -> None:
        self._write("worker", 0, worker=worker, hostname=f"node-{worker // _HOST_WORKERS:04}")
        self._write("gpu", 0, worker=worker, uuid=f"GPU-{random.Random(worker).getrandbits(128):x}")

    def _layout(self, reason: str, worker: int, out: bool) -> None:
        """With that worker out and its group boosted, or with all there."""
        replica, stage = divmod(worker // self._tp, self._stages)
        by_stage = [[self._tp] * self._stages for _ in self._rows]
        by_stage[replica][stage] -= out
        degrees = {"degrees": list(map(min, by_stage)), "stage_degrees": by_stage}
        self._degrees, self._generation = json.dumps(degrees)[1:-1], self._generation + 1
        seats = self._seats.copy()
        seats[replica] = json.dumps(
            [None if out and x == worker else x for x in self._rows[replica]]
        )
        fields = {"generation": self._generation, **degrees, "reason": reason, "step": self._step}
        fields |= {"moved_bytes": 10**10, "lost_steps": 0, "restored": None, _LISTS: 0, "idle": []}
        self._write("layout", 0.5, **fields)
        self._lines[-1] = self._lines[-1].replace(
            f'"{_LISTS}": 0', f'"seats": [{", ".join(seats)}]'
        )
        if self._generation:
            first = worker - worker % self._tp
            group = [x for x in range(first, first + self._tp) if x != worker]
            limits = {"usual_w": [700] * len(group), "limit_w": [700 + 100 * out] * len(group)}
            self._write("power", 0, workers=group, **limits, simulated=False)
