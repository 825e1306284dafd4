"""Calls between steps, such as `job.evaluate`, that an exception ended before their vote.

A script may catch it. The workers are still in step only if all of them left the same calls, which
the next vote checks, and if none left a message on its way.
"""

from dataclasses import replace

from ntp.control.protocol.interfaces import Ballot
from ntp.control.protocol.messages import Totals
from ntp.errors import UsageError

_WAY_OUT = "Handle it inside the function given to job.evaluate, outside the model's call."
_NOT_IN_ALL = (
    "The script caught an exception from job.evaluate or job.full_state_dict in only some workers, "
    f"so they are out of step with the others. {_WAY_OUT}"
)
_HALF_SENT = (
    "The script caught this around job.evaluate. With pipeline stages or sequence parallelism, "
    f"messages of that pass may still be on their way, so the job ends. {_WAY_OUT}"
)


class AbandonedCalls:
    """One worker's, since its last vote or change of generation."""

    def __init__(self) -> None:
        self.count = 0
        self._latest: Exception | None = None
        self._fatal: Exception | None = None

    def add(self, error: Exception, fatal: bool) -> None:
        self.count, self._latest = self.count + 1, error
        self._fatal = self._fatal or (error if fatal else None)

    def go_on(self) -> str | None:
        """The script is back in ntp. Raises what it must not catch, and words any other, once."""
        error, self._latest = self._latest, None
        if self._fatal is not None:
            if error is self._fatal and str(error) != _NOT_IN_ALL:
                error.add_note(_HALF_SENT)
            raise self._fatal
        if error is None:
            return None
        return (
            f"The script caught {type(error).__name__} from job.evaluate or job.full_state_dict. "
            f"Unless every worker got it, the job will end. {_WAY_OUT}"
        )

    def marked(self, ballot: Ballot) -> Ballot:
        if not self.count:
            return ballot
        return replace(ballot, totals=replace(ballot.totals, abandoned=self.count))

    def check(self, totals: Totals, voters: int) -> None:
        if totals.abandoned != self.count * voters:
            self._fatal = UsageError(_NOT_IN_ALL)
            raise self._fatal

    def reset(self) -> None:
        self.count = 0
