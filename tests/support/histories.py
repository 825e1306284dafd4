"""Seeded random histories of a run. Each writes its log, and keeps what happened in plain lists.

Nothing here reads a log or shares code with the reports, so it is their oracle.
"""

import contextlib
import fcntl
import json
import random
from collections import Counter, defaultdict
from pathlib import Path

SHAPES = [(2, 1, 3, 0), (3, 2, 2, 0), (2, 1, 4, 2), (4, 3, 3, 1), (90, 3, 2, 0), (400, 1, 2, 1)]
ENDINGS = ("running", "killed", "at a loss", "finished", "failed", "preempted")
TRAINING, OUT = ("healthy", "boosted", "slow"), ("drained", "lost", "quarantined")


class RandomRun:
    def __init__(self, seed, name="run"):
        self.rng, self.dir = random.Random(seed), Path(name)
        self.ending = ENDINGS[seed % len(ENDINGS)]
        self.replicas, self.stages, self.tp, spares = self.rng.choices(SHAPES, [4] * 4 + [1] * 2)[0]
        self.size = self.replicas * self.stages * self.tp + spares
        self.dir.mkdir()
        (self.dir / "lock").touch()
        self.path, self.lines = self.dir / "events.jsonl", []
        self.separators = self.rng.choice([(", ", ": "), (",", ":")])
        self.now = self.began = 1_800_000_000.0
        self.steps, self.launches = [], 0  # every commit, in order
        self.failures, self.out_s = defaultdict(list), Counter()  # by worker
        self.losses = []  # a worker that trained, when, and the incident's number
        self.boosts = []  # a time, and the watts then; None while the job is down
        self.incidents, self.downtime_s, self.open = 0, 0.0, False

    @contextlib.contextmanager
    def played(self, turns=25):
        """Within it the job holds its folder, if it is to be running."""
        self.launch()
        for _ in range(turns):
            self.turn()
        self.finish()
        with (self.dir / "lock").open() as lock:
            if self.ending == "running":
                fcntl.flock(lock, fcntl.LOCK_SH)
            yield self

    def turn(self):
        acts = self.kill, self.revive, self.swap, self.boost, self.lag, self.drain, self.relaunch
        self.rng.choices(acts, [6, 5, 1, 3, 1, 1, 1.5])[0]()
        self.train(self.rng.choice([1, 2, 12]))
        self.path.write_text("".join(self.lines))

    def finish(self):
        if self.ending == "at a loss":
            self.lose(self.rng.choice(self.seated()))
        elif self.ending in ("finished", "failed", "preempted"):
            code = {"finished": 0, "failed": 1, "preempted": 75}[self.ending]
            self.write("end", 0.5, exit_code=code, reason=self.ending)
            self.write("power", workers=[0], usual_w=[500], limit_w=[500])  # read back late
        self.stop()
        if self.ending != "running":
            self.boosted = set()
        self.path.write_text("".join(self.lines))

    def state(self, worker):
        state = self.states[worker]
        if state == "healthy":
            state = (
                "slow" if worker in self.slow else "boosted" if worker in self.boosted else state
            )
        return state

    def final_state(self, worker):
        gone = self.ending in ("killed", "at a loss") and self.states[worker] not in OUT
        return "stopped" if gone else self.state(worker)

    def standing(self):
        return [step for step in self.steps if not step["undone"]]

    def seated(self):
        return [worker for group in self.groups for worker in group if worker is not None]

    def write(self, kind, after=0.0, **fields):
        self.now += after
        event = {"event": kind, "time": self.now, **fields}
        self.lines.append(json.dumps(event, separators=self.separators) + "\n")

    def degrees(self):
        each = [self.tp - group.count(None) for group in self.groups]
        rows = [each[at : at + self.stages] for at in range(0, len(each), self.stages)]
        return {"degrees": list(map(min, rows)), "stage_degrees": rows}

    def begin_incident(self):
        self.incidents += not self.open
        self.open = True

    def layout(self, reason, back=0):
        kept = self.standing()
        for step in kept[len(kept) - (back := min(back, len(kept))) :]:
            step["undone"] = True
        if reason != "start":
            self.begin_incident()
        self.generation += 1
        chains = (
            self.groups[at : at + self.stages] for at in range(0, len(self.groups), self.stages)
        )
        self.write(
            "layout",
            self.rng.uniform(0.1, 2),
            **{"generation": self.generation, **self.degrees(), "reason": reason},
            **{"step": len(kept) - back, "lost_steps": back * (reason != "start")},
            seats=[[worker for group in chain for worker in group] for chain in chains],
            idle=[w for w, state in enumerate(self.states) if state in ("idle", "drained")],
        )

    def train(self, count):
        rng, index, shape = self.rng, len(self.standing()), self.degrees()
        for step in range(index, index + count):
            fields = {"step": step, "loss": rng.uniform(1, 9), "tokens": rng.randrange(1, 10**6)}
            fields |= {"skipped": rng.random() < 0.05, "productive_s": rng.uniform(0.5, 2)}
            fields |= {"metrics": {"accuracy": rng.random()}} if rng.random() < 0.97 else {}
            self.write("step", fields["productive_s"] + 0.01, data_s=0.01, **shape, **fields)
            self.steps.append(fields | {"time": self.now, "undone": False})
        self.open = False

    def start_process(self, worker):
        self.states[worker] = "joining"
        self.write("worker", worker=worker, hostname=self.device(worker)[0])
        self.write("gpu", worker=worker, uuid=self.device(worker)[1])

    def device(self, worker):
        """Each launch has other hardware."""
        return f"host-{self.launches}-{worker // 2}", f"GPU-{self.launches}-{worker}"

    def launch(self, after=0.0):
        self.launches += 1
        spares = self.size - self.replicas * self.stages * self.tp
        layout = {"replicas": self.replicas, "stages": self.stages, "tp": self.tp, "spares": spares}
        self.write("start", after, format=1, config={"layout": layout})
        self.states, self.since, self.generation = [None] * self.size, {}, -1
        self.boosted, self.slow = set(), set()
        for worker in range(self.size):
            self.start_process(worker)
        self.states = ["healthy"] * (self.size - spares) + ["idle"] * spares
        workers = list(range(self.size - spares))
        self.groups = [workers[at : at + self.tp] for at in range(0, len(workers), self.tp)]
        self.layout("start", back=self.rng.randrange(8))
        self.boosts.append((self.now + 0.01, 0))
        self.train(3)

    def stop(self):
        for worker in list(self.since):
            self.back(worker)

    def relaunch(self):
        if self.rng.random() < 0.5:
            self.write("end", 1, exit_code=75, reason="preempted")
        self.stop()
        self.begin_incident()
        self.downtime_s += (pause_s := self.rng.uniform(5, 500))
        self.boosts.append((self.now + pause_s / 2, None))
        self.launch(pause_s)

    def back(self, worker):
        self.out_s[worker] += self.now - self.since.pop(worker, self.now)

    def lose(self, worker):
        reason = self.rng.choice(["Xid 79", "killed by SIGKILL"])
        self.write("lost", self.rng.uniform(0.1, 1), worker=worker, reason=reason)
        self.since.setdefault(worker, self.now)
        self.failures[worker].append((reason, *self.device(worker)))
        self.states[worker] = "lost"
        self.slow.discard(worker)
        if worker in self.seated():
            self.begin_incident()
            self.losses.append((worker, self.now, self.incidents - 1))

    def unseat(self, worker):
        """A spare steps in, if there is one."""
        spare = self.states.index("idle") if "idle" in self.states else None
        self.groups = [[spare if w == worker else w for w in group] for group in self.groups]
        if spare is not None:
            self.states[spare] = "healthy"

    def dispensable(self):
        whole = (group for group in self.groups if group.count(None) < self.tp - 1)
        workers = [worker for group in whole for worker in group if worker is not None]
        return self.rng.choice(workers) if workers else None

    def kill(self):
        if (worker := self.dispensable()) is None:
            return
        self.lose(worker)
        self.unseat(worker)
        if self.rng.random() < 0.3:  # its replacement starts before the others go on
            self.start_process(worker)
        if self.stages > 1 and self.rng.random() < 0.5:
            self.chain_anew()
        self.layout(f"worker {worker} lost", self.rng.choice([0, 0, 1, 20]))

    def revive(self):
        if not (away := [w for w, x in enumerate(self.states) if x in ("lost", "joining")]):
            return
        if self.states[worker := self.rng.choice(away)] == "lost":
            self.start_process(worker)
        vacant = [group for group in self.groups if None in group]
        if (luck := self.rng.random()) < 0.4:
            self.lose(worker)
            self.write("probe", worker=worker, passed=True, quarantined=luck < 0.15)
            self.states[worker] = "quarantined" if luck < 0.15 else "lost"
        elif vacant:
            self.states[worker], group = "healthy", self.rng.choice(vacant)
            group[group.index(None)] = worker
            self.layout(f"worker {worker} returned")
            self.back(worker)
        else:
            self.states[worker] = "idle"
            self.write("ready", worker=worker)
            self.back(worker)

    def chain_anew(self):
        stage = self.rng.randrange(self.stages)
        a, b = (r * self.stages + stage for r in self.rng.sample(range(self.replicas), 2))
        self.groups[a], self.groups[b] = self.groups[b], self.groups[a]

    def swap(self):
        self.chain_anew()
        self.layout("replanned")

    def boost(self):
        workers = [worker for worker in self.rng.choice(self.groups) if worker is not None]
        limit_w = self.rng.choice([500, 650, 650])
        self.boosted = self.boosted - {*workers} | ({*workers} if limit_w > 500 else set())
        limits = {"usual_w": [500] * len(workers), "limit_w": [limit_w] * len(workers)}
        self.write("power", workers=workers, **limits)
        self.boosts.append((self.now + 0.01, 150 * len(self.boosted)))

    def lag(self):
        self.slow ^= {worker := self.rng.choice(self.seated())}
        self.write("straggler", worker=worker, speed=0.7 if worker in self.slow else 1)

    def drain(self):
        if (worker := self.dispensable()) is not None:
            self.write("drain", worker=worker, reason="asked for")
            self.states[worker] = "drained"
            self.unseat(worker)
            self.layout(f"worker {worker} drained")
