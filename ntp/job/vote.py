"""The vote: the last collective of a step, over all workers, on the host.

    each replica sums to its first worker -> those all-reduce -> each broadcasts to its replica

Nobody can finish before everybody has entered, and a worker enters only with complete gradients
and transfers. So one finisher is proof that all can roll forward.
"""

from collections.abc import Callable
from dataclasses import astuple

import torch

from ntp.comm.group import Group
from ntp.control.protocol.messages import PRIME, Totals
from ntp.job.stopwatch import Stopwatch


def vote(
    ballot: Totals,
    own_s: float,
    stopwatch: Stopwatch,
    replica: Group,
    firsts: Group | None,
    on_cast: Callable[[], None],
) -> tuple[Totals, list[float]]:
    """`on_cast` runs when this worker's ballot has left, and before it passes the result on.

    A replica's first worker also gets each member's `own_s`, which goes no further.
    """
    *numbers, used = astuple(ballot)
    own = [own_s * (rank == replica.rank) for rank in range(replica.size)]
    held = stopwatch.ballot()
    values = [*held, *numbers, *map(int, used), *own]
    whole = torch.tensor(values, dtype=torch.float64, device="cpu")
    replica.sum_to_first(whole)
    sums, times = whole.tensor_split([-replica.size])
    if firsts is not None:
        firsts.all_reduce(sums).wait()
    on_cast()
    replica.broadcast(sums, replica.members[0]).wait()
    values = sums.tolist()
    stopwatch.hear(values[: len(held)])
    del values[: len(held)]
    squared_norm, loss, weight, tokens, received, pause, unsaved, garbled, skew, *uses = values
    flags = pause > 0, unsaved > 0, garbled > 0
    used = "".join("1" if count else "0" for count in uses)
    totals = Totals(squared_norm, loss, weight, tokens, received, *flags, int(skew) % PRIME, used)
    return totals, times.tolist()
