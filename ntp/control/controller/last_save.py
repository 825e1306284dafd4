"""How a job ends. One that has steps beyond its latest checkpoint saves them first, if it can.

a bug, SIGHUP, or no way to go on      --> HALT  --+
`train` returned, and steps are unsaved --> PAUSE --+--> a generation that only saves --> ended
"""

from dataclasses import replace

from ntp.config.settings import Config
from ntp.control.controller import explain
from ntp.control.controller.restore_points import RestorePoints
from ntp.control.protocol import messages as m

End = tuple[str, int]  # the reason and the exit code


class LastSave:
    """Decides whether there is to be one, and when it is over."""

    def __init__(self, config: Config, restore_points: RestorePoints, now: float) -> None:
        self._config, self._restore_points = config, restore_points
        self._since = now

    def is_due(self, record: m.Record, step: int) -> bool:
        wanted = self._config.checkpoint.every > 0 and record.generation >= 0
        return wanted and step > self._restore_points.saved_step

    def begin(self, record: m.Record, ending: m.Ending, now: float) -> m.Record:
        self._since = now
        state = m.HALT if ending.exit_code or record.state == m.HALT else m.PAUSE
        return replace(record, state=state, final_votes=None).noting(ending=ending)

    def outcome(self, record: m.Record, now: float) -> End | None:
        """None while it is under way."""
        ending, points = record.notes.ending, self._restore_points
        assert ending is not None
        if record.saves_only and points.saved_step >= record.progress.step:
            return self.end(ending, explain.NO_COPY)
        if (
            record.saves_only
            and points.failure
            and points.failure[0].generation == record.generation
        ):
            return self.end(ending, points.failure[1])
        waited_s, patience_s = now - self._since, self._config.recovery.patience_s
        if not record.saves_only and waited_s >= self._config.preemption.grace_s:
            return self.end(ending, "some workers did not stop in preemption.grace_s")
        if record.saves_only and waited_s >= patience_s:
            return self.end(ending, f"saving took more than {patience_s:g} s")
        return None

    def end(self, ending: m.Ending, why_not: str) -> End:
        """`why_not` is for the case that its steps are not all saved."""
        saved_step = self._restore_points.saved_step
        if saved_step >= ending.step:
            return ending.reason, ending.exit_code
        return explain.unsaved(ending, saved_step, why_not), ending.exit_code or 1
