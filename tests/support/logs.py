"""Writes the log of a made-up run, in which every duration is known."""

import json
from pathlib import Path

from ntp.goodput.account import report


class Log:
    def __init__(self, replicas=2, tp=3, name="run", spares=0, gpu=None, stages=1):
        self.dir = Path(name)
        self.dir.mkdir(exist_ok=True)
        self.path = self.dir / "events.jsonl"
        self.replicas, self.tp, self.spares, self.gpu = replicas, tp, spares, gpu
        self.now = self.began = 1_800_000_000.0
        self.stages, self.out = stages, set()

    def write(self, kind, after=0.0, /, **fields):
        self.now += after
        with self.path.open("a") as file:
            file.write(json.dumps({"event": kind, "time": self.now, **fields}) + "\n")
        return self

    def start(self, after=0.0, startup=4.0, step=0):
        layout = {"replicas": self.replicas, "tp": self.tp, "spares": self.spares}
        layout |= {"stages": self.stages} if self.stages > 1 else {}  # as in the last release
        groups = range(self.replicas * self.stages)
        self.groups = [range(group * self.tp, (group + 1) * self.tp) for group in groups]
        config = {"layout": layout, "recovery": {"hang_timeout_s": 120}}
        self.write("start", after, format=1, job=f"j{self.now:.0f}", dir="run", config=config)
        for worker in range(len(groups) * self.tp + self.spares):
            self.write("worker", worker=worker, incarnation=0, pid=1, gpu=self.gpu)
        self.generation, self.out, self.index = -1, set(), step
        return self.layout(startup, "start", restored="checkpoint" if step else None)

    def layout(self, after, reason, back=0, **fields):
        self.generation, self.index = self.generation + 1, self.index - back
        groups = [[None if w in self.out else w for w in group] for group in self.groups]
        chains = [groups[at : at + self.stages] for at in range(0, len(groups), self.stages)]
        seats = [[worker for group in chain for worker in group] for chain in chains]
        by_stage = [[self.tp - group.count(None) for group in chain] for chain in chains]
        self.degrees = list(map(min, by_stage))
        self.by_stage = {"stage_degrees": by_stage} if self.stages > 1 else {}
        spares = [len(groups) * self.tp + spare for spare in range(self.spares)]
        usual = {"generation": self.generation, "degrees": self.degrees, "reason": reason}
        usual |= {"step": self.index, "lost_steps": back, "moved_bytes": 0, "restored": None}
        usual |= self.by_stage
        return self.write("layout", after, **usual | {"seats": seats, "idle": spares} | fields)

    def steps(self, count, seconds=1.0, tokens=5, gap=0.0, **spent):
        for _ in range(count):
            fields = {"step": self.index, "loss": 2 + 6 / (1 + self.index / 40), "grad_norm": 1.0}
            fields |= {"tokens": tokens, "samples": 1, "degrees": self.degrees, "skipped": False}
            after = gap + seconds + sum(spent.values())
            self.write("step", after, **fields, **self.by_stage, productive_s=seconds, **spent)
            self.index += 1
        return self

    def lose(self, worker, after=0.4, silent_s=0.0, reason="killed by SIGKILL"):
        self.out.add(worker)
        self.write("lost", after + silent_s, worker=worker, reason=reason, silent_s=silent_s)
        return self.write("halt")

    def kill(self, worker, recovery=0.25, back=0, **fields):
        self.lose(worker, **fields)
        restored = "snapshot" if back else None
        return self.layout(
            recovery, f"worker {worker} lost", back, moved_bytes=1000, restored=restored
        )

    def bring_back(self, worker, pause=0.1):
        self.out.remove(worker)
        self.write("worker", worker=worker, incarnation=1, pid=1, gpu=self.gpu)
        return self.layout(pause, f"worker {worker} returned", moved_bytes=1000)

    def swap(self, stage, one, other):
        """Two replicas exchange their groups of that stage, from the next layout on."""
        a, b = (replica * self.stages + stage for replica in (one, other))
        self.groups[a], self.groups[b] = self.groups[b], self.groups[a]
        return self

    def boost(self, workers, limit_w=650, simulated=False):
        workers, driver = list(workers), "simulated" if simulated else "nvml"
        speed, count = (limit_w / 500) ** 0.63, len(workers)
        asked = {"requested_speed": speed, "requested_ratio": limit_w / 500, "driver": driver}
        self.write("boost", workers=workers, reason="", simulated=simulated, **asked)
        limits = {"usual_w": [500] * count, "limit_w": [limit_w] * count}
        return self.write("power", workers=workers, simulated=simulated, **limits)

    def end(self, after=0.5, code=0, reason="finished"):
        return self.write("end", after, exit_code=code, reason=reason)

    def report(self):
        """The causes must add up to the time from the first line to the last."""
        found = report(self.dir)
        total = found["productive_s"] + sum(found["badput_s"].values())
        assert abs(total - found["wall_s"]) < 1e-4
        assert found["end"] is None or abs(total - (self.now - self.began)) < 1e-4
        return found


def causes(found):
    return {
        cause: round(seconds, 4) for cause, seconds in found["badput_s"].items() if seconds > 1e-4
    }


def eventful(replicas, tp, name="run", spares=0):
    """It ends with a worker in each of these states: lost, joining, boosted, slow."""
    log = Log(replicas, tp, name, spares, gpu="NVIDIA H100 80GB HBM3").start(startup=40)
    workers = list(range(replicas * tp))
    log.write("model", token_flops=0.45 * 989e12 / 2000, position_flops=0)

    def train(count, seconds=1.0):
        for _ in range(count // 30):
            log.steps(30, seconds, tokens=2000 * len(workers), data_s=0.002, loop_s=0.001)
            watts = [0 if w in log.out else 480 for w in workers]
            log.write("energy", workers=workers, joules=[30 * w for w in watts], power_w=watts)

    train(300)
    log.kill(tp + 3, silent_s=30, reason="silent").boost(set(range(tp, 2 * tp)) - log.out)
    train(240, 1.04)
    log.bring_back(tp + 3).boost(range(tp, 2 * tp), 500)
    train(150)
    log.write("interlude", 25, evaluation_s=25).start(90, 40, step=600)
    train(240)
    log.kill(tp - 1).kill(tp - 2).boost(range(tp - 2))
    train(120, 1.1)
    log.write("worker", worker=tp - 1, gpu=log.gpu).write(
        "straggler", worker=workers[-2], speed=0.8
    )
    train(60, 1.2)
    return log
