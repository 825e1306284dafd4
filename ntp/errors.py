"""Bad input, a lost peer and a broken invariant are distinct, so recovery never hides a bug."""

RAISED = "it raised an exception"  # as a reason for a loss, it says nothing of the hardware


class UsageError(Exception):
    """Bad input. The message names the cause and a way out, and is shown with no traceback."""


class InvariantError(Exception):
    """A bug in ntp: the job ends rather than go on with state that may be wrong."""


class StateLostError(Exception):
    """No live worker can carry the training on."""


class NoLayoutError(StateLostError):
    """No replica can run on these workers. With more of them, one might."""


class DataEnded(Exception):
    """An iterable dataset has no sample left for the next step."""


class Interrupted(BaseException):
    """The generation was halted, usually for a lost peer.

    It travels through the user's code up to `with step:`, so `except Exception` must miss it.
    """


class JobEnded(BaseException):
    """The job is over, or its store is gone: the worker leaves without running more user code."""
