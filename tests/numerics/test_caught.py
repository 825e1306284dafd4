"""Scripts that catch an exception from `job.evaluate`, and go on."""

import contextlib

import pytest

from tests.support.launching import read_warnings, shape
from tests.support.parity import Case, llama, own, tokens

HELD_OUT = tokens(4)


def evaluate(job, raises):
    def loss(batch):
        value = own.model(**batch).loss
        if raises:
            raise ZeroDivisionError("of the script")
        return value

    with contextlib.suppress(Exception):
        figure = job.evaluate(loss, HELD_OUT, micro_batch=2)
        (job.run_dir / "figure").write_text(str(figure))


def test_in_all_workers_the_job_goes_on():
    class Ending(Case):
        def train(self, job):
            super().train(job)
            evaluate(job, True)

    run = Ending(steps=2, after_step=lambda job, _: evaluate(job, True)).check(
        *shape(2, 2), faults=0
    )
    (warning,) = read_warnings(run.dir)
    assert "caught ZeroDivisionError" in warning


def test_two_evaluations_are_never_taken_for_one():
    def each_replica_misses_one(job, step):
        evaluate(job, job.worker == 0)
        evaluate(job, job.worker == 1)

    run = Case(steps=2, after_step=each_replica_misses_one).run(*shape(2, 1))
    run.refused("in only some workers")
    assert not (run.dir / "figure").exists()


@pytest.mark.parametrize(
    ("settings", "when"),
    [
        (shape(1, 1, 2), "before_step"),
        pytest.param(shape(1, 1, 2), "after_step", marks=pytest.mark.soak),
        pytest.param(
            (*shape(1, 2), "layout.sequence_parallel=true"), "after_step", marks=pytest.mark.soak
        ),
    ],
)
def test_with_messages_on_their_way_the_job_ends(settings, when):
    hook = {when: lambda *_: evaluate(own.job, own.worker == 1)}
    run = Case(llama(layers=2), steps=2, **hook).run(*settings)
    assert run.code == 1 and "of the script" in run.output and "caught this around" in run.output


@pytest.mark.soak
def test_in_one_replica_the_deadlock_is_explained():
    case = Case(steps=2, after_step=lambda job, _: evaluate(job, job.worker == 0))
    run = case.run(*shape(2, 1), "recovery.hang_timeout_s=2")
    assert run.code and "caught ZeroDivisionError" in run.output
    assert not (run.dir / "figure").exists()


@pytest.mark.soak
def test_a_batch_can_be_skipped_inside_the_function():
    def skip_the_first(job, step):
        def loss(batch):
            bad = (batch["input_ids"][0] == HELD_OUT[0]["input_ids"]).all()
            return (0.0, 0) if bad else own.model(**batch).loss

        figure = job.evaluate(loss, HELD_OUT, micro_batch=2)
        assert figure == job.evaluate(loss, HELD_OUT[2:], micro_batch=2) > 0

    Case(llama(layers=2), steps=1, after_step=skip_the_first).check(*shape(1, 2, 2), faults=0)
