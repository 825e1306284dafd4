"""Runs the files in scenarios/. A line at the margin is an event; indented ones are its actions.

config layout.replicas=2 layout.tp=2     the first line
ready 0 1 [weights=7] [count=9]          `all` for every worker
report 0 1 [votes=3] [step=3] [boundary] [error] [group=name:size:issued]
commit 0 step=2 | lost 3 | probed 3 pass | finished 0 1 votes=5 | wait 10 | bug [step=3]
beat 0 1 [progress=5] [waiting] [steady] | drain 3 | restore 3 | preempt | saved 0 1 step=4
prepared 0 1 [group=name:size] [proposal=1] | sealed [error] | delivered 0 votes=5 [returned]
`saved` may add generation=1 and of=3, its writers; `finished` may add `altered`.
A report may add snapshot=step:slot, or unreadable.
measured 0 bytes=50 [stage=1] | `ready` may add memory=900 | takeover: a new controller
host 0 [check=1] [misses=1]: the beat of a host with one worker
"""

from dataclasses import replace
from pathlib import Path

import pytest

from ntp.control.controller.controller import Controller
from ntp.control.controller.log_events import History, next_to_log
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Answer, Boost, Discard, Log, Seal
from ntp.layout.grid import Grid
from ntp.layout.memory import Activations, Memory
from ntp.layout.units import Geometry, Holding, Space
from tests.support.paced_workers import configured


class Scenario:
    def __init__(self, overrides):
        self.config = configured(overrides)
        self.controller = Controller(self.config, 0)
        layout = self.config.layout
        heads = (Space("heads", 12, 100, stages=(stage,)) for stage in range(layout.stages))
        self.spaces, self.sizes = (Space("replicated", 1, 1), *heads), (1, *[10] * layout.stages)
        self.geometry = Geometry(self.spaces, Grid(layout.replicas, layout.tp, layout.stages))
        self.now, self.sealing = 0, []
        self.lives = dict.fromkeys(range(self.config.layout.workers), 0)
        self.held = {worker: self.geometry.built_by(worker) for worker in self.lives}

    def play(self, line):
        verb, *words = line.split()
        options = dict((word + "=").split("=")[:2] for word in words if not word.isdigit())
        workers = list(self.lives) if "all" in options else [int(w) for w in words if w.isdigit()]
        if verb == "takeover":
            record = self.controller.record
            record = m.decode(m.encode(replace(record, term=record.term + 1)))
            history = History(self.controller.status()["step"])
            self.controller = Controller(self.config, self.now, (), record, history)
            return
        if verb == "wait":
            self.now += workers[0]
        simple = {
            "wait": m.Tick(),
            "bug": m.Failed("Traceback", saves=True, step=int(options.get("step", 0))),
            "preempt": m.Preempted("preempted"),
        }
        if verb == "sealed":
            error = "No space left" if "error" in options else None
            simple[verb] = m.Sealed(self.sealing.pop(0), error=error)
        for worker in [None] if verb in simple else workers:
            message = simple.get(verb) or self.message(verb, worker, options)
            # As through the store, except that a tick never travels.
            message = message if verb == "wait" else m.decode(m.encode(message))
            yield from map(self.show, self.controller.handle(message, self.now))

    def message(self, verb, worker, options):
        record, who = self.controller.record, (worker, self.lives[worker] - ("stale" in options))
        votes = int(options.get("votes", record.progress.votes))
        step = int(options.get("step", votes))
        if verb == "ready":
            shape = m.JobShape(self.spaces, 100, int(options.get("count", 9)), 12)
            digests = (
                (
                    f"column {self.geometry.grid.default_seat(worker).column}",
                    options.get("weights", 0),
                ),
            )
            memory = Memory(int(options["memory"]), self.sizes, 0) if "memory" in options else None
            return m.Ready(*who, shape, digests, self.sizes, memory)
        if verb == "host":
            missed = (int(options["misses"]),) if "misses" in options else ()
            return m.HostBeat(worker, 1, int(options.get("check", 0)), missed)
        if verb == "measured":  # for each head
            sizes = (0, *[int(options["bytes"])] * self.config.layout.stages)
            return m.Measured(*who, int(options.get("stage", 0)), Activations(0, sizes))
        if verb == "report":
            if votes > record.progress.votes and worker in record.layout.workers:
                self.held[worker] = record.layout.holding(self.geometry, worker)
            seat = record.layout.seats.get(worker) or self.geometry.grid.default_seat(worker)
            own = self.geometry.stages[seat.stage].spaces  # it knows no other stage's sizes
            name, *counts = options.get("group", "").split(":")
            taken = [int(part) for part in options.get("snapshot", "").split(":") if part]
            return m.Report(
                *who,
                record.generation,
                m.Progress(votes, step),
                self.held[worker],
                "boundary" in options,
                tuple(size * (space in own) for space, size in enumerate(self.sizes)),
                ((name, *map(int, counts)),) if name else (),
                "it failed" if options.keys() & {"error", "unreadable"} else None,
                self.result(step - 1) if step else None,
                m.Archive(m.SNAPSHOT, taken[0], 0, record.generation, taken[1]) if taken else None,
                "unreadable" in options,
            )
        if verb == "prepared":
            name, _, size = options.get("group", "").partition(":")
            number = int(options.get("proposal", record.notes.proposals))
            return m.GroupsBuilt(*who, number, ((name, int(size)),) if name else ())
        if verb == "lost":
            self.lives[worker] += 1
            return m.Lost(*who, "killed")
        return {
            "beat": m.Beat(
                *who,
                int(options.get("progress", 0)),
                "a group" * ("waiting" in options) or None,
                "steady" in options,
            ),
            "drain": m.Drain(worker, 1),
            "restore": m.Readmit(worker, 1),
            "saved": m.Saved(
                *who,
                m.Archive(m.CHECKPOINT, step, 0, int(options.get("generation", 0))),
                int(options.get("of", self.config.layout.workers)),
            ),
            "delivered": m.Delivered(*who, votes, "returned" in options),
            "commit": m.Committed(*who, self.result(step)),
            "probed": m.Probed(worker, who[1] - 1, "pass" in options),
            "finished": m.Finished(*who, votes, altered="altered" in options),
        }[verb]

    def result(self, step):
        record = self.controller.record
        return m.StepResult(step, 0, record.generation, (), 0, 0, 0, 0, False, 0, 0)

    def show(self, action):
        if isinstance(action, Boost):
            return f"boost {list(action.workers)} to {action.speed:.2f}"
        if isinstance(action, Answer):
            return f"answer: {action.refusal or 'accepted'}"
        if isinstance(action, Seal):
            self.sealing.append(action.archive)
            return f"seal step {action.archive.step}"
        if isinstance(action, Discard):
            return f"discard step {action.archive.step}"
        if isinstance(action, Log):
            shown = {
                "layout": "layout {degrees} at step {step}: {reason}; moved {moved_bytes}; "
                "{rolled_forward} rolled forward",
                "step": "log step {step}",
                "lost": "log worker {worker} {reason}",
                "drain": "log drain of {worker}",
                "restore": "log restore of {worker}",
                "probe": "log probe of {worker}",
                "partition": "log {workers} cut off",
                "reconnected": "log {workers} in reach",
                "warning": "warn: {message}",
                "end": "end {exit_code}: {reason:.70}",
            }
            fields = action.fields
            if action.event == "layout" and self.config.layout.stages > 1:
                fields = fields | {"degrees": fields["stage_degrees"]}
            return shown[action.event].format(**fields).rstrip().replace("\n", " ")
        record = m.decode(m.encode(action.record))
        assert record == action.record
        self.held.update((worker, Holding.of(share)) for worker, share in record.resets)
        if record.exit_code is not None:
            return "publish the end"
        extras = {"keep": record.keep, "evict": record.evicted, "reset": dict(record.resets)}
        more = "".join(f"; {key} {list(value)}" for key, value in extras.items() if value)
        more = more if record.state == m.RUN or record.evicted else ""
        if record.restore and record.state == m.RUN:
            more = f"; back to the {record.restore.kind} of step {record.restore.step}"
        if record.proposal and record.state == m.RUN:
            more += f"; proposal {record.proposal.number}: {record.proposal.layout.degrees}"
        if record.state == m.RUN and self.config.layout.stages > 1 and not record.proposal:
            more += f"; chains {[list(replica.workers) for replica in record.layout.replicas]}"
        more += "; to save and end" * record.saves_only
        more += "" if record.final_votes is None else f"; last vote {record.final_votes}"
        return f"publish {record.generation} {record.state}, leader {record.leader}{more}"


def replay(text):
    lines = [line for line in text.splitlines() if not line.startswith(" ")]
    scenario = None
    for line in lines:
        yield line
        if line.startswith("config"):
            scenario = Scenario(line.split()[1:])
        elif line and not line.startswith("#"):
            yield from (f"  {action}" for action in scenario.play(line))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("scenarios").glob("*.txt")), ids=lambda path: path.stem
)
def test_scenario(path):
    text = path.read_text()
    assert list(replay(text)) == text.splitlines()


def test_a_layout_that_was_logged_and_never_published_undoes_no_step():
    log = [{"event": "step", "step": 5}, {"event": "layout", "generation": 2, "step": 3}]
    assert [next_to_log(log, generation) for generation in (1, 2)] == [6, 3]
