"""Why a generation ended, and what follows: who is barred, and whether the state can be trusted.

cause                             result
workers were lost                 a failed try, unless a probe or a vanished host explains it
a vote found corruption           the culprit is quarantined, and all go back to an audited state
collectives failed, nobody lost   the hosts test their links, and the smaller side is cut off
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict

from ntp.config.settings import Config
from ntp.control.controller import explain
from ntp.control.controller.corruption import COPIES, Corruption, CorruptionFinder
from ntp.control.controller.partition import Partition
from ntp.control.controller.reports import Reports
from ntp.control.controller.restore_points import RestorePoints
from ntp.control.controller.retry_budget import Process, RetryBudget
from ntp.control.controller.roster import Roster
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Action, Log
from ntp.errors import StateLostError


class Diagnosis:
    """Collects a generation's losses and errors, and decides whom they are due to."""

    def __init__(
        self, config: Config, roster: Roster, restore_points: RestorePoints, link_check: int
    ) -> None:
        self._config, self._roster, self._restore_points = config, roster, restore_points
        self._attempts = RetryBudget(config.recovery.max_attempts)
        self._corruption = CorruptionFinder()
        self._partition = Partition()
        self.link_check = link_check
        self.traceback = ""  # of the latest device error, until a step commits
        self.begin()

    def begin(self) -> None:
        self.losses: list[m.Lost] = []  # that halted this generation
        self.deadlock: str | None = None  # likewise
        self.tainted = False
        self._finding = ""
        self._links_checked = self._concluded = self._failed = False

    def lost(self, loss: m.Lost, needed: bool) -> None:
        self.traceback = loss.traceback or self.traceback
        if needed:
            self.losses.append(loss)

    def probed(self, process: Process, passed: bool) -> None:
        self._attempts.probed(process, passed)

    def give_up_probes(self) -> None:
        for process in self._attempts.unprobed():
            self._attempts.probed(process, False)  # its supervisor is gone

    def hear_host(self, beat: m.HostBeat) -> list[int]:
        """Returns the workers that were cut off, if they may now come back."""
        self._partition.hear(beat)
        cut = [w for w in beat.workers if self._roster.barred.get(w) == m.CUT_OFF]
        if not (cut and self._partition.reaches(beat.host, self._sizes(), self.link_check)):
            return []
        self._roster.unbar(cut)
        return cut

    def conclude(
        self,
        record: m.Record,
        reports: Reports,
        verdict: m.Progress,
        logged_steps: int,
        actions: list[Action],
    ) -> bool:
        """Judge the members' reports. Returns False while probes or link tests are due."""
        step = max(verdict.step, logged_steps)  # with no survivor, only the log knows
        if not self._concluded:
            errors = any(report.error and not report.unreadable for report in reports.distinct())
            failed = bool(self.losses or self.deadlock or errors)
            if any(report.alarm for report in reports.distinct()):
                diagnosis = self._examine(record, reports.by_worker, verdict)
                actions.append(Log("corruption", {"step": verdict.step, **asdict(diagnosis)}))
                failed = not diagnosis.culprits
            elif failed and not self.losses and len(sizes := self._sizes()) > 1:
                self.link_check += not self._links_checked
                self._links_checked = True
                if not self._partition.answered(sizes, self.link_check):
                    return False
                failed = not self._cut_off(self._partition.smaller_side(sizes), actions)
            if failed:
                self._attempts.failed(step, ((x.worker, x.incarnation) for x in self.losses))
            self._concluded, self._failed = True, failed
        if record.notes.ending is not None:  # no step is to be tried again
            return True
        if self._failed and self._attempts.exhausted:
            why = explain.attempts_exhausted(step, self._config, self.deadlock)
            raise StateLostError(explain.STILL_CORRUPT if self._finding else why)
        return not (self._failed and self._attempts.unprobed())

    @property
    def unexplained(self) -> bool:
        """The try failed, though all are alive, all hosts are in reach, and no data was bad."""
        return self._failed and not (self.losses or self._finding)

    def reason(self, record: m.Record, reports: Collection[m.Report], tuning: str) -> str:
        """The `reason` of the `layout` event. `tuning` is the tuner's, if it has one."""
        if record.generation == 0:
            return explain.change_reason(self.losses) or "start"
        roster, after = self._roster, record.layout.seats.keys()
        before = roster.last_active()
        left = (w for w, why in roster.barred.items() if why == m.DRAINED and w not in after)
        drained = before.intersection(left if after else ())
        reports = () if self._finding else reports
        joined = after - before
        spares = {w for w in joined if roster.homes.get(w) != record.layout.places[w]}
        spares |= joined & roster.standing_by()
        returned = joined - spares
        reason = explain.change_reason(self.losses, reports, returned, spares, drained)
        if self._finding:
            return ", ".join(filter(None, [self._finding, reason]))
        reason = ", ".join(filter(None, [tuning, reason]))
        return self.deadlock or reason or ("stopping" if record.stop else "replanned")

    def open_losses(self, record: m.Record) -> tuple[tuple[int, str], ...]:
        """Who was lost and why, in this generation and in any that it has yet to recover from."""
        return tuple(
            (dict(record.notes.losses) | {x.worker: x.reason for x in self.losses}).items()
        )

    def end_reason(self, record: m.Record, error: StateLostError) -> str:
        losses = explain.name_losses(self.open_losses(record))
        cut_off = self._roster.cut_off()
        finding = self._finding or (explain.partitioned(cut_off) if cut_off else "")
        causes = ", ".join(filter(None, [finding, *losses]))
        return "\n".join(
            filter(None, [f"{causes}. {error}" if causes else str(error), self.traceback])
        )

    def _examine(
        self, record: m.Record, reports: Mapping[int, m.Report], verdict: m.Progress
    ) -> Corruption:
        evidence = {w: report.evidence for w, report in reports.items() if report.evidence}
        diagnosis = self._corruption.diagnose(record.layout, evidence, verdict.copied)
        self._roster.bar(diagnosis.culprits, m.QUARANTINED)
        self._finding = diagnosis.message
        if diagnosis.culprits:
            self._finding += f", {explain.name_workers(diagnosis.culprits)} evicted"
        if diagnosis.taints:
            self._restore_points.distrust(
                r.snapshot for r in reports.values() if r.snapshot != verdict.snapshot
            )
            unexplained = diagnosis.kind == COPIES and not diagnosis.culprits
            if unexplained and verdict.audited_step is None:  # it came wrong from the snapshot
                self._restore_points.distrust([verdict.snapshot])
            self.tainted = verdict.step > 0 or unexplained  # before any update, it cannot spread
        return diagnosis

    def _sizes(self) -> dict[int, int]:
        """The hosts that are not cut off, and how many workers each has that may train."""
        hosts = self._roster.hosts
        return Counter(hosts[worker] for worker in self._roster.available() if worker in hosts)

    def _cut_off(self, hosts: set[int], actions: list[Action]) -> bool:
        roster = self._roster
        workers = [
            w for w, host in roster.hosts.items() if host in hosts and w not in roster.barred
        ]
        if workers:
            roster.bar(workers, m.CUT_OFF)
            self._finding = explain.partitioned(workers)
            actions.append(Log("partition", {"workers": sorted(workers)}))
        return bool(workers)
