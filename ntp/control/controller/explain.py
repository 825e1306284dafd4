"""The words for the controller's decisions."""

from collections.abc import Collection, Iterable

from ntp.config.settings import Config, RecoveryConfig
from ntp.control.protocol.messages import Ending, Lost, Ready, Report
from ntp.layout.grid import Grid
from ntp.layout.layout import Layout
from ntp.layout.links import NVLINK, PCIE, Links

NOTHING_AUDITED = (
    "There is no audited snapshot or checkpoint to go back to, and the job will not go on with "
    "weights that may be wrong. See snapshot.every and checkpoint.every."
)
UCX_FAILED = (
    "A transfer by UCX failed among sound workers, so it is repeated with collectives. For UCX's "
    "reasons, run with UCX_LOG_LEVEL=warn."
)
STILL_CORRUPT = (
    "That happened recovery.max_attempts times at one step, and no one worker can be blamed. Test "
    "those devices, and check that the loop changes parameters only through the optimizer. With "
    "layout.state_copies it must not keep or combine the stale weights between two steps."
)
LOST_AFTER_LOOP = (
    "No replica is left for the code after the loop, and workers that have left the loop cannot "
    "form another. Run the job again with the same run.dir."
)
NO_COPY = "no whole and sound copy was left"
_MOST_NAMED = 8


def name_workers(workers: Iterable[int]) -> str:
    ordered = sorted(workers)
    names = ", ".join(map(str, ordered[:_MOST_NAMED]))
    more = f" and {len(ordered) - _MOST_NAMED} more" if len(ordered) > _MOST_NAMED else ""
    return f"worker{'s' if len(ordered) > 1 else ''} {names}{more}"


def name_losses(losses: Collection[tuple[int, str]]) -> list[str]:
    """A phrase for each reason."""
    return [
        f"{name_workers(worker for worker, why in losses if why == reason)} lost ({reason})"
        for reason in dict.fromkeys(reason for _, reason in losses)
    ]


def change_reason(
    losses: Collection[Lost],
    reports: Collection[Report] = (),
    returned: Collection[int] = (),
    spares: Collection[int] = (),
    drained: Collection[int] = (),
) -> str:
    parts = name_losses([(loss.worker, loss.reason) for loss in losses])
    if not losses:  # after a loss, the survivors' errors are only its echo
        parts += [f"worker {r.worker}: {r.error}" for r in reports if r.error and not r.unreadable][
            :1
        ]
        parts = parts or ["the saved state was not whole" for r in reports if r.unreadable][:1]
    if returned:
        parts.append(f"{name_workers(returned)} returned")
    if spares:
        parts.append(f"{name_workers(spares)} stepped in")
    if drained:
        parts.append(f"{name_workers(drained)} drained")
    return ", ".join(parts)


def partitioned(workers: Collection[int]) -> str:
    return f"{name_workers(workers)} cut off by a partition"


def attempts_exhausted(step: int, config: Config, deadlock: str | None) -> str:
    text = (
        f"Step {step} failed {config.recovery.max_attempts} times (recovery.max_attempts) on "
        "devices that passed their probes, so the cause is in the program or its data."
    )
    return f"{text} Last, {deadlock}. Do all workers make the same calls?" if deadlock else text


def never_started(unheard: Collection[int], recovery: RecoveryConfig) -> str:
    return (
        f"{name_workers(unheard)} did not reach job.steps in "
        f"recovery.start_timeout_s={recovery.start_timeout_s:g}. Check that every host was "
        "launched, or raise the setting."
    )


def left_early(finished: Collection[int]) -> str:
    return (
        f"{name_workers(finished)} returned from train without reaching job.steps, which the "
        "others did. Every worker must run the same loop."
    )


def preempted(why: str, saved: bool, saved_step: int) -> str:
    how = "" if saved else ", and its last steps were not saved in preemption.grace_s"
    return f"{why}{how}; the same run.dir resumes at step {saved_step}"


def saving_first(ending: Ending, step: int) -> str:
    return f"saving step {step}, and then the job ends: {ending.reason.splitlines()[-1]}"


def unsaved(ending: Ending, saved_step: int, why: str) -> str:
    """The reason of an end whose last checkpoint is missing."""
    rest = f"not saved: {why.rstrip('.')}. The same run.dir resumes at step {saved_step}."
    if ending.exit_code:
        return f"{ending.reason}\nIts last steps were {rest}"
    return f"The last checkpoint, of step {ending.step}, was {rest}"


def holder_lost(worker: int) -> str:
    return (
        f"Worker {worker} was lost with the final weights, perhaps before it wrote them. Run the "
        "job again with the same run.dir, and write them right after job.full_state_dict."
    )


def disagreement(first: Ready, other: Ready) -> str:
    ours, theirs = vars(first.shape), vars(other.shape)
    name = next(name for name in ours if ours[name] != theirs[name])
    what = "built different models"
    if name != "spaces":
        what = f"disagree on the {name.replace('_', ' ')}: {ours[name]} and {theirs[name]}"
    return (
        f"Workers {first.worker} and {other.worker} {what}. Every worker must build the same "
        "model and call job.steps alike, with the whole dataset."
    )


def crossings(grid: Grid, layout: Layout, links: Links) -> str:
    """A warning of groups that span a slower link than they need to; empty if none does.

    The hand-over between two stages may cross any link.
    """
    best = NVLINK if any(links.nvlinks.values()) else PCIE
    slowest = ((i, group, links.slowest(group.workers)) for i, _, group in layout.placed_groups())
    slow = [entry for entry in slowest if entry[2].bytes_per_s < best.bytes_per_s]
    if not slow:
        return ""
    index, group, link = slow[0]
    name = grid.name_group(index, group.stage)
    there_ms, inside_ms = (1000 * x.all_reduce_s(64e6, len(group.workers)) for x in (link, best))
    more = f" and {len(slow) - 1} more" * (len(slow) > 1)
    return (
        f"{name}{more} must cross {link.name}. Each block's all-reduce, if it is 64 MB, "
        f"takes an estimated {there_ms:.2g} ms there, and {inside_ms:.2g} ms over {best.name}. "
        "Choose a layout.tp that divides the GPUs of a domain; `ntp doctor` shows those"
    )


SETTINGS_DIFFER = (
    "The workers' optimizers or schedulers have different settings. If those follow from a "
    "parameter's size, read that before job.parallelize: afterwards it is a shard's."
)
