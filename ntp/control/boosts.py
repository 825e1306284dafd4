"""Asks a damaged replica's survivors for the speed that would keep them level with the rest."""

from ntp.control.actions import Boost
from ntp.layout.layout import Layout
from ntp.layout.planner import Planner


class Boosts:
    def __init__(self) -> None:
        self._speeds: dict[int, float] = {}

    def follow(self, planner: Planner, layout: Layout) -> list[Boost]:
        """Withdrawals come first, so that the power they free is there for the requests."""
        wanted: dict[int, float] = {}
        requests = []
        for index, replica in enumerate(layout.replicas):
            speed = planner.cost(replica) or 1.0
            if speed > 1:
                wanted.update(dict.fromkeys(replica.workers, speed))
                if any(self._speeds.get(worker) != speed for worker in replica.workers):
                    reason = f"replica {index} runs at degree {len(replica.workers)}"
                    requests.append(Boost(replica.workers, speed, reason))
        return self._withdraw(wanted, "no longer needed") + requests

    def end(self) -> list[Boost]:
        return self._withdraw({}, "the job ended")

    def _withdraw(self, wanted: dict[int, float], reason: str) -> list[Boost]:
        idle = tuple(worker for worker in self._speeds if worker not in wanted)
        self._speeds = wanted
        return [Boost(idle, 1.0, reason)] if idle else []
