"""The words for the controller's decisions."""

from collections.abc import Collection, Iterable

from ntp.config.settings import Config
from ntp.control.messages import Lost, Ready, Report

LEFT_ALONE = (
    "Some workers wait for others that have returned from train. Every worker must take all the "
    "steps, and call job.full_state_dict and job.evaluate whenever one does: not under "
    "`if job.is_leader`."
)
_MOST_NAMED = 8


def name_workers(workers: Iterable[int]) -> str:
    ordered = sorted(workers)
    names = ", ".join(map(str, ordered[:_MOST_NAMED]))
    more = f" and {len(ordered) - _MOST_NAMED} more" if len(ordered) > _MOST_NAMED else ""
    return f"worker{'s' if len(ordered) > 1 else ''} {names}{more}"


def change_reason(
    losses: Collection[Lost],
    reports: Collection[Report] = (),
    returned: Collection[int] = (),
    drained: Collection[int] = (),
) -> str:
    parts = [
        f"{name_workers(x.worker for x in losses if x.reason == reason)} lost ({reason})"
        for reason in dict.fromkeys(loss.reason for loss in losses)
    ]
    if not losses:  # after a loss, the survivors' errors are only its echo
        parts += [f"worker {r.worker}: {r.error}" for r in reports if r.error and not r.unreadable][
            :1
        ]
        parts = parts or ["the saved state was not whole" for r in reports if r.unreadable][:1]
    if returned:
        parts.append(f"{name_workers(returned)} returned")
    if drained:
        parts.append(f"{name_workers(drained)} drained")
    return ", ".join(parts)


def attempts_exhausted(step: int, config: Config, deadlock: str | None) -> str:
    text = (
        f"Step {step} failed {config.recovery.max_attempts} times (recovery.max_attempts) on "
        "devices that passed their probes, so the cause is in the program or its data."
    )
    return f"{text} Last, {deadlock}. Do all workers make the same calls?" if deadlock else text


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
