"""What must hold at every moment of a simulated job, and at its end."""

from ntp.control.controller.explain import LOST_AFTER_LOOP, NO_COPY
from ntp.control.protocol.messages import QUARANTINED
from ntp.layout import ranges
from ntp.layout.units import without


class Invariants:
    def __init__(self, world):
        self.world = world
        self.processes = []  # all that ever ran
        self.next_step = 0  # as the log has it
        self._flips, self._written = 0, False
        self._blind = False  # a flip may have gone where no audit can see it
        self._unwitnessed = False  # a controller died, and so may the commits that it was sent
        self._lost = set()
        self._members = set()  # of the record, less those evicted
        self._all_parked = False  # in the latest generation that was not only to save
        self._condemned = set()  # the generation and step of each audit that failed

    def check(self):
        """After each event."""
        record = self.world.record
        votes = []
        for process in self.world.workers.values():
            if process.alive and process.who in self._members:
                member = process.member
                gap = record.generation - member.record.generation
                assert gap <= 1 or not member.record.members, "a member missed a generation"
                if member.active and not gap:
                    votes.append(member.progress.votes)
        assert not votes or max(votes) - min(votes) <= 1, "a vote passed without a member"

    def voted(self, record, entered):
        """All have entered a vote."""
        ballots, geometry = list(entered.values()), self.world.geometry
        self._check_copies(record.layout)
        assert {process.who for process in entered} <= set(record.members), "a stranger voted"
        places = {(b.progress.step, b.progress.cursor, b.place, b.audit) for b in ballots}
        assert len(places) == 1, f"workers met from different places: {places}"
        for process, ballot in entered.items():
            lacking = record.layout.holding(geometry, process.worker) - ballot.held
            assert lacking == geometry.empty, "a worker lacks some of its holding"
            assert ballot.state.step == ballot.progress.step, "a worker has another step's weights"
        assert ballots[0].progress.cursor == 6 * ballots[0].progress.step, "samples were skipped"
        states = [ballot.state for ballot in ballots]
        if len({state.flipped for state in states}) == 1 and _wrong(states):
            assert self._blind or len(states) == 1, "corruption outlived the audit that found it"
            self._blind = True

    def _check_copies(self, layout):
        """Old copies are freed once a vote has passed, so the new ones must all be there."""
        geometry, copies = self.world.geometry, self.world.config.layout.state_copies
        for index, stage in enumerate(geometry.stages):
            groups = layout.copies((index,))
            for block in stage.blocks:
                kept = [[x.optimizer[block] for x in group.holdings(geometry)] for group in groups]
                whole = [sum(map(ranges.count, x)) == geometry.spaces[block].units for x in kept]
                assert sum(whole) == min(copies or len(groups), len(groups)), "a copy is missing"
                self.world.seen["state in only some replicas"] += not all(whole)

    def _check_needed(self, before, record):
        """The job goes back only if those who trained on do not have all of the state."""
        sound = [
            process.held
            for process in self.world.workers.values()
            if process.who in record.members and process.who in before.members
            if process.active and process.record.generation == before.generation
            if process.progress.votes == record.progress.votes
            if process.worker not in dict(record.barred) and process.alive
        ]
        excused = self._flips or before.restore
        assert excused or not self.world.geometry.is_whole(sound), "a live copy was given up"

    def updating(self, process, step):
        assert process.state.step == step, "a step was applied twice, or not at all"

    def merged(self, states):
        assert len({state.step for state in states}) == 1, "units of different steps were mixed"
        worst = max(states, key=lambda state: (state.flipped, state.tainted))
        self._blind = self._blind or _wrong(states)  # it was copied before an audit
        return worst

    def flipped(self):
        self._flips += 1
        return self._flips

    def published(self, record):
        before = self.world.record
        self._members = {*record.members} - {*record.evicted}
        assert record.term >= before.term, "a deposed controller wrote the record"
        assert record.generation - before.generation in (0, 1)
        assert record.progress.votes >= before.progress.votes, "a verdict was taken back"
        self._unwitnessed = self._unwitnessed or record.term > before.term
        if record.generation == before.generation or before.generation < 0:
            return
        if (archive := record.restore) is not None:
            condemned = (archive.generation, archive.step) in self._condemned
            assert not condemned, "the job went back to a state that failed its audit"
            self._check_needed(before, record)
        self.world.seen["a regrouping"] += record.regroup
        self._all_parked = self._all_parked if record.saves_only else not record.layout.groups
        self.world.seen["all were parked"] += not record.layout.groups
        self.world.seen["a chained group"] += any(
            x.origin is not None for x in record.layout.groups
        )
        for process in self.world.workers.values():
            if process.who in record.members and process.record.generation == before.generation:
                assert process.progress.votes <= record.progress.votes, "a commit was undone"
        gone = [p for p in self.processes if p.who in before.members and p.active]
        gone = [
            p for p in gone if p.who not in record.members or p.worker not in record.layout.seats
        ]
        if record.restore is None and any(p.state.flipped for p in gone):
            self._blind = True  # the evidence left before an audit

    def logged(self, event, fields):
        if event == "step":
            step = fields["step"]
            if step != self.next_step:
                alive = sum(process.alive for process in self.processes) == len(self.processes)
                assert self._unwitnessed and not alive, f"step {step} follows {self.next_step - 1}"
            self.next_step = step + 1
        elif event == "layout":
            undone = self.next_step - fields["step"]
            assert fields["lost_steps"] == max(0, undone) or self._unwitnessed
            record = self.world.record
            survivors = {
                who for who in record.members if who[0] in record.layout.seats
            } - self._lost
            excused = fields["restored"] or self._unwitnessed or not survivors
            assert undone <= 0 or excused, "a logged step was undone"
            assert undone >= 0 or self._unwitnessed, "a step was never logged"
            self.next_step = fields["step"]
        elif event == "lost":
            self._lost.add((fields["worker"], fields["incarnation"]))
        elif event in ("corruption", "partition"):
            self.world.seen[f"a {event}"] += 1
            self._condemned.add((self.world.record.generation, fields.get("step")))
            flipped = {p.worker for p in self.processes if p.state.flipped}
            assert self._blind or self._flips > 1 or set(fields.get("culprits", ())) <= flipped

    def sealed(self, archive):
        parts = self.world.parts[archive].values()
        lacking = self.world.geometry.home
        for share, state in parts:
            lacking = [without(home, share) for home in lacking]
            assert state.step == archive.step, "a checkpoint has another step's weights"
        assert not any(map(any, lacking)), "a checkpoint is not whole"
        assert self._blind or not _wrong([s for _, s in parts]), "a checkpoint is corrupt"

    def delivered(self, process):
        """A worker wrote the final weights."""
        self._written = True
        assert process.state.step == self.world.steps
        assert self._blind or not process.state.tainted, "the final weights are corrupt"

    def ended(self, record):
        """It finishes, unless there is nothing to go back to, or no host left that may train."""
        world = self.world
        saved = max((archive.step for archive in world.checkpoints), default=0)
        if record.reason.startswith("a bug"):
            world.seen["a save after a bug"] += saved == self.next_step > 0
            assert saved == self.next_step or world.faults, "a bug lost committed steps"
            return
        if record.exit_code == 0:
            assert saved >= world.steps, "exit 0 without the last checkpoint"
            assert self._written, "exit 0 without the final weights"
            world.seen["a save after a break"] += world.breaks
            self.world.seen["finished"] += 1
            assert self.next_step == self.world.steps or self._unwitnessed
            return
        self.world.seen["stopped"] += 1
        unsaved = "no whole snapshot" in record.reason or "no audited" in record.reason
        if record.reason.startswith(("The last checkpoint", "lost the last steps")):
            no_copy = NO_COPY in record.reason or not world.config.snapshot_every
            shape = world.config.layout
            no_copy = no_copy and world.faults >= (shape.state_copies or shape.replicas)
            hung = "saving took more" in record.reason and any(p.stuck for p in self.processes)
            excused = world.breaks or self._flips or no_copy or hung
            assert world.faults and excused, "only a loop can redo a step"
            return
        if LOST_AFTER_LOOP in record.reason:
            world.seen["a stage lost after the loop"] += 1
            assert self._all_parked and any(p.left_loop for p in self.processes), record.reason
            return
        quarantined = sum(why == QUARANTINED for _, why in record.barred)
        barred = 0 < quarantined <= self._flips and len(record.barred) >= world.config.layout.tp
        nobody = (
            barred or "its host was" in record.reason
        ) and "No worker is left" in record.reason
        assert nobody or (unsaved and not self.world.checkpoints), record.reason


def _wrong(states):
    return any(state.flipped or state.tainted for state in states)
