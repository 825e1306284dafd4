"""When snapshots and audits fall due."""

import pytest

from ntp.config.settings import Config
from ntp.control.protocol.due_work import due_work
from ntp.control.protocol.messages import SNAPSHOT, Archive, Progress, Record
from ntp.layout.layout import Move


@pytest.mark.parametrize(
    ("every", "step", "moving", "due"),
    [(10, 10, False, True), (10, 10, True, False), (10, 11, True, True), (1, 1, True, True)],
)
def test_a_step_that_moves_state_puts_them_off_once(every, step, moving, due):
    config = Config()
    config.snapshot.every = config.audit.every = every
    progress = Progress(step=step, snapshot=Archive(SNAPSHOT, 0, 0, 0, 0), audited_step=0)
    record = Record(progress=progress, moves=(Move(0, 1, 1, ((0, 1),)),) * moving)
    found = due_work(config, record, progress, final=False)
    assert (found.snapshot is not None, found.audit) == (due, due)
