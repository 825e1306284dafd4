"""What measured times change: the boosts, and the speeds and costs for the next layout."""

from dataclasses import replace

from ntp.config.settings import Config
from ntp.control.controller.explain import name_workers
from ntp.control.controller.roster import Roster
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Action, Log
from ntp.control.tuning.boosts import Boosts
from ntp.control.tuning.stragglers import Stragglers
from ntp.errors import StateLostError
from ntp.layout.layout import Layout, Replica, StageGroup
from ntp.layout.links import Links
from ntp.layout.planner import Planner

_WORTH_A_PAUSE = 0.015  # of the throughput
# A very slow worker has few units, but still repeats the unsharded work, which no estimate counts.
_VERY_SLOW, _VERY_SLOW_WORTH = 0.1, 0.95


class Tuner:
    def __init__(self, config: Config, record: m.Record, roster: Roster) -> None:
        self._roster = roster
        self._felt = config.pace.sample_s is not None or config.power.is_real  # a boost, in steps
        given = config.layout.speeds
        top = max(given, default=1)
        self._given = {worker: speed / top for worker, speed in enumerate(given) if speed < top}
        speeds = dict(record.notes.speeds if record.generation >= 0 else self._given)
        self._stragglers = Stragglers(config.stragglers, speeds)
        self._boosts = Boosts(config)
        self.begun = False
        self.reason = ""  # for which a new layout is wanted
        self._loads: dict[int, list[int]] = {}  # by a group's first worker

    def tuned(self, planner: Planner) -> Planner:
        speeds, paces = dict(self._stragglers.speeds), dict(self._boosts.paces)
        links = Links(self._roster.hosts, self._roster.nvlinks)
        return replace(planner, speeds=speeds, paces=paces, links=links)

    def begin(self, planner: Planner, layout: Layout) -> list[Action]:
        self.begun, self.reason, self._loads = True, "", {}
        self._stragglers.begin()
        return list(self._boosts.follow(planner, layout, self._roster.domains()))

    def end(self) -> list[Action]:
        return list(self._boosts.end())

    def observe(
        self, planner: Planner, layout: Layout, timed: m.Timed
    ) -> tuple[list[Action], dict[int, str]]:
        """Returns the actions, and the workers to drain, with the reasons."""
        group = layout.group_of(timed.worker)
        if timed.worker not in self._loads:
            self._loads[timed.worker] = planner.loads(group)
        actions: list[Action] = []
        drains: dict[int, str] = {}
        for worker in self._stragglers.observe(group, self._loads[timed.worker], timed):
            speed = self._stragglers.speeds.get(worker, 1.0)
            actions.append(Log("straggler", {"worker": worker, "speed": speed}))
            self._boosts.doubt(group)
            self.reason = f"worker {worker} runs at {speed:.0%} of its peers' speed"
            if speed < 1 and not drains and self._is_a_burden(planner, layout, worker, speed):
                drains[worker] = self.reason
                del self._stragglers.speeds[worker]  # if it is restored, it has been seen to
                self._stragglers.speeds.update(
                    {w: s for w, s in self._given.items() if w == worker}
                )
        if self._felt and not self.reason:
            corrections, cost = self._boosts.observe(planner, group, timed.whole_s)
            actions += corrections
            if cost is not None:
                self._deal_again(planner, layout, group, *cost)
        return actions, drains

    def read_back(self, power: m.Power) -> list[Action]:
        """A host's limits. Logs those that have changed."""
        known, changed = self._boosts.limits_w, []
        for worker, usual_w, limit_w in power.limits:
            if limit_w != known.get(worker, (usual_w, usual_w))[1]:
                changed.append((worker, usual_w, limit_w))
            known[worker] = usual_w, limit_w
        if not changed:
            return []
        fields = dict(
            zip(("workers", "usual_w", "limit_w"), zip(*changed, strict=True), strict=True)
        )
        return [Log("power", {**fields, "simulated": power.simulated})]

    def _is_a_burden(self, planner: Planner, layout: Layout, worker: int, speed: float) -> bool:
        """Whether the job does as well without it. Its stage alone must too, or any worker would
        seem dispensable in a stage that waits for a slower one."""
        planner, held = self.tuned(planner), layout.holdings(planner.geometry)
        available, stage = self._roster.available(), layout.seats[worker].stage

        def throughputs(workers: set[int]) -> tuple[float, float]:
            try:
                whole = planner.layout(self._roster.seats(workers, layout), held)
            except StateLostError:
                return 0.0, 0.0
            if not all(planner.fits(group, held) for group in whole.groups):
                return 0.0, 0.0
            groups = [Replica(r.groups[stage : stage + 1]) for r in whole.replicas]
            alone = replace(planner, micro_batch=0).dealt(groups)
            return planner.throughput(whole), planner.throughput(alone)

        worth = _VERY_SLOW_WORTH if speed <= _VERY_SLOW else 1
        pairs = zip(throughputs(available - {worker}), throughputs(available), strict=True)
        return all(without > 0 and without >= kept * worth for without, kept in pairs)

    def _deal_again(
        self, planner: Planner, layout: Layout, group: StageGroup, cost: float, doubt: float
    ) -> None:
        """Keep a group's measured cost, and ask for a new deal of samples if that pays."""
        paces, workers = self._boosts.paces, group.workers
        paces[workers] = cost
        if paces[workers] == planner.paces.get(workers):
            return
        measured = replace(planner, paces=dict(paces))
        dealt = measured.dealt(layout.replicas)
        gain = measured.throughput(dealt) / measured.throughput(layout) - 1
        # In a large job under `shrink`, a replica's samples are a small part of the throughput.
        if gain > _WORTH_A_PAUSE + doubt or (
            cost == 1 and gain > 0 and dealt.samples > layout.samples
        ):
            self.reason = f"samples dealt again, for the measured pace of {name_workers(workers)}"
