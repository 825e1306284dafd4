"""The made-up log of a long run, with every field that a job writes and no `energy` lines."""

import heapq
import json
import random
import uuid
from typing import IO, Any

STEP_S, HOST = 2.5, 8
_CAUSES = ("Xid 79", "Xid 48", "killed by SIGKILL", "silent for 30 s", "a device error")


class LongLog:
    """Workers fail, some again and again, and return hours later. Their groups are boosted, and
    chained into the last replicas. The job is preempted twice, and loses steps."""

    def __init__(self, file: IO[str], replicas: int, stages: int, tp: int, step: int = 0) -> None:
        self._file, self._rng, self._step = file, random.Random(0), step
        self._shape, self._size = (replicas, stages, tp), replicas * stages * tp
        self._now = 1.8e9 + 1.1 * STEP_S * step
        self._reset()

    def run(self, steps: int, incidents: int) -> None:
        rng, returns, every = self._rng, list[tuple[int, int]](), steps // incidents
        weak = rng.sample(range(self._size), 12)
        self._launch()
        for incident in range(incidents):
            self.steps(every)
            if incident in (incidents // 3, incidents * 3 // 4):
                self._write("end", 5, exit_code=75, reason="preempted by SIGTERM")
                self._now, self._step, returns = self._now + 8000 * every / 100, self._step - 40, []
                self._launch()
            elif returns and returns[0][0] <= incident:
                self._return(heapq.heappop(returns)[1])
            else:
                worker = rng.choice(weak) if rng.random() < 0.03 else rng.randrange(self._size)
                while worker in self._out:
                    worker = rng.randrange(self._size)
                heapq.heappush(returns, (incident + rng.randrange(1, 60), worker))
                self._lose(worker)
        self.steps(every)

    def steps(self, count: int) -> None:
        draw = self._rng.random
        for step in range(self._step, self._step + count):
            seconds = STEP_S * (1 + draw() / 50 + 0.01 * bool(self._out))
            data_s, loss = draw() / 200, 2 + 60 / (10 + step**0.5) + draw() / 9
            self._now += seconds + data_s + 0.001
            self._file.write(
                f'{{"event": "step", "time": {self._now}, "step": {step}, "generation": '
                f'{self._generation}, "degrees": {self._degrees}, "loss": {loss}, "grad_norm": '
                f'{0.3 + draw() / 5 + 3 * (draw() < 1e-4)}, "tokens": 16777216, "samples": 4096, '
                f'"skipped": false, "duration_s": {seconds}, "received_bytes": 0, "productive_s": '
                f'{seconds:.6f}, "data_s": {data_s:.6f}, "checkpoint_s": 0.0005, "loop_s": 0.0005, '
                f'"recovery_s": 0.0, "stage_degrees": {self._stage_degrees}, '
                f'"metrics": {{"accuracy": {1.2 / loss}}}}}\n'
            )
            if step % 500 == 499:
                self._write("checkpoint", 0, step=step + 1, dir="run", bytes=10**12)
            if step % 5000 == 4999:
                self._write("interlude", 60, evaluation_s=60)
                self._write("evaluation", 0, step=step + 1, ema=False, metrics={"loss": loss + 0.1})
        self._step += count

    def _write(self, kind: str, after: float, text: str = "", **fields: Any) -> None:
        self._now += after
        line = json.dumps({"event": kind, "time": self._now, **fields})
        self._file.write(f"{line[:-1]}{text}}}\n")

    def _reset(self) -> None:
        replicas, stages, _ = self._shape
        self._out: set[int] = set()
        self._chains = [list(range(r * stages, (r + 1) * stages)) for r in range(replicas)]
        self._rows: list[tuple[int, str, str]] = [(0, "", "")] * replicas
        self._generation = -1
        self._seat(*range(replicas))

    def _seat(self, *replicas: int) -> None:
        tp = self._shape[2]
        for replica in replicas:
            groups = [range(group * tp, (group + 1) * tp) for group in self._chains[replica]]
            degrees = [tp - len(self._out.intersection(group)) for group in groups]
            seats = [None if w in self._out else w for group in groups for w in group]
            self._rows[replica] = min(degrees), json.dumps(degrees), json.dumps(seats)
        self._degrees = json.dumps([row[0] for row in self._rows])
        self._stage_degrees = f"[{', '.join(row[1] for row in self._rows)}]"

    def _layout(self, after: float, reason: str) -> None:
        self._generation += 1
        rest = {"reason": reason, "moved_bytes": 10**10, "lost_steps": 0, "restored": None}
        rest |= {"step": self._step, "samples": [4096 // len(self._rows)] * len(self._rows)}
        text = f', "degrees": {self._degrees}, "stage_degrees": {self._stage_degrees}, '
        text += json.dumps(rest)[1:-1] + f', "seats": [{", ".join(x[2] for x in self._rows)}]'
        self._write("layout", after, text + ', "idle": []', generation=self._generation)

    def _start(self, worker: int) -> None:
        who, host = {"worker": worker, "incarnation": self._generation + 1}, worker // HOST
        self._write(
            "worker", 0, **who, pid=1, gpu="NVIDIA H100 80GB HBM3", hostname=f"node-{host:04}"
        )
        self._write("gpu", 0, **who, uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(worker))}")

    def _launch(self) -> None:
        layout = dict(zip(("replicas", "stages", "tp"), self._shape, strict=True))
        self._reset()
        self._write("start", 0, format=1, config={"layout": layout, "checkpoint": {"every": 500}})
        for worker in range(self._size):
            self._start(worker)
        self._write("model", 0, token_flops=0.4 * 989e12 * self._size * STEP_S / 2**24)
        self._layout(300, "start")

    def _boost(self, group: int) -> None:
        workers = range(group * self._shape[2], (group + 1) * self._shape[2])
        ratio = 1.1 if self._out.intersection(workers) else 1
        own = [worker for worker in workers if ratio == 1 or worker not in self._out]
        asked = {"requested_speed": ratio**0.6, "requested_ratio": ratio, "driver": "nvml"}
        self._write("boost", 0, workers=own, reason="", simulated=False, **asked)
        limits = {"usual_w": [600] * len(own), "limit_w": [600 * ratio] * len(own)}
        self._write("power", 0, workers=own, simulated=False, **limits)

    def _lose(self, worker: int) -> None:
        group, cause = worker // self._shape[2], self._rng.choice(_CAUSES)
        silent_s, stage = 30 * cause.startswith("silent"), group % self._shape[1]
        own = next(r for r, chain in enumerate(self._chains) if chain[stage] == group)
        whole = (
            r for r, row in enumerate(self._rows) if json.loads(row[1])[stage] == self._shape[2]
        )
        other = max(whole, default=own) if self._shape[1] > 1 else own
        self._chains[own][stage], self._chains[other][stage] = self._chains[other][stage], group
        self._out.add(worker)
        self._write("lost", 1 + silent_s, worker=worker, reason=cause, silent_s=silent_s)
        self._write("halt", 0)
        self._seat(own, other)
        self._layout(2 + 4 * self._rng.random(), f"worker {worker} lost ({cause})")
        self._boost(group)

    def _return(self, worker: int) -> None:
        group = worker // self._shape[2]
        self._out.remove(worker)
        self._start(worker)
        self._seat(next(r for r, chain in enumerate(self._chains) if group in chain))
        self._layout(1, f"worker {worker} returned")
        self._boost(group)
