"""What is saved and audited under a step. All workers decide alike, from the same progress.

Every save is audited, and counts only once its vote has passed. So an archive is an audited state.
"""

from dataclasses import dataclass, replace

from ntp.config.settings import Config
from ntp.control.protocol.messages import CHECKPOINT, SNAPSHOT, Archive, Progress, Record, Totals

_BACK_OFF = 10  # intervals between snapshots, after one has failed


@dataclass(frozen=True)
class DueWork:
    snapshot: Archive | None = None
    checkpoint: Archive | None = None
    audit: bool = False

    def done(self, progress: Progress, totals: Totals) -> Progress:
        """The progress after the vote that confirms this work."""
        if self.snapshot and not totals.unsaved:  # else the older one is still the only whole one
            progress = replace(progress, snapshot=self.snapshot, unsaved_step=None)
        elif self.snapshot:
            progress = replace(progress, unsaved_step=progress.step)
        if self.checkpoint:
            progress = replace(progress, saved_step=self.checkpoint.step)
        return (
            replace(progress, audited_step=progress.step, copied=False) if self.audit else progress
        )


def due_work(config: Config, record: Record, progress: Progress, final: bool) -> DueWork:
    """What is due at the start of a step, or with `final` at the end of the loop."""
    step, snapshot, checkpoint = progress.step, None, None

    def has_passed(every: int, since: int | None) -> bool:
        """Nothing hides a snapshot behind a transfer, so an interval may be one step longer."""
        late = every > 1 and record.is_moving(progress)
        return since is None or step - since >= (1 if final else every + late)

    every, last, failed = config.snapshot_every, progress.snapshot, progress.unsaved_step
    rests = record.saves_only or not (final or failed is None or step - failed >= _BACK_OFF * every)
    if every and not rests and has_passed(every, None if last is None else last.step):
        slot = 0 if last is None else 1 - last.slot
        snapshot = Archive(SNAPSHOT, step, progress.cursor, record.generation, slot)
    every, saved = config.checkpoint.every, progress.saved_step
    if (every and step // every > saved // every) or (
        final and step > saved and (every or record.stop)
    ):
        checkpoint = Archive(CHECKPOINT, step, progress.cursor, record.generation)
    every = config.audit.every
    due = has_passed(every, progress.audited_step)
    return DueWork(snapshot, checkpoint, bool(every and (due or snapshot or checkpoint)))
