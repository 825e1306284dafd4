"""`Step`: what the user's loop gets. One step reads from `__enter__` down to `_end`."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Self

from torch import Tensor

from ntp.control.protocol.messages import StepResult, Totals
from ntp.errors import Interrupted, UsageError
from ntp.faults.errors import is_device_error
from ntp.job.agreement import check_batches, check_losses, check_measurers, with_batch
from ntp.job.figures import Figures, metrics_of
from ntp.job.generation import Generation
from ntp.job.injection import FaultPoints
from ntp.job.meter import Meter
from ntp.job.pace import Pacer
from ntp.job.passes import Passes, PassObserver
from ntp.job.profiling import phase, traced
from ntp.job.runtime import Runtime
from ntp.job.scaling import gradient_scale
from ntp.job.stopwatch import LOOP, STEP
from ntp.parallel.layers.tokens import Reducer
from ntp.state.live.edits import BEHIND_MASTERS, EDITS_AS_A_RULE
from ntp.state.storage.contents import duty

_CAUGHT = (
    "The script caught this around step.backward or a pipeline stage's forward pass, but half of "
    "that pass is already part of the step, so the job ends. If memory ran out, lower micro_batch "
    "and run it again."
)


@dataclass(frozen=True)
class Work:
    """What a try at a step is given: its layout, and this replica's micro-batches."""

    generation: Generation
    batches: list[Any]
    sizes: list[int]  # in samples
    samples: int  # in all replicas
    clip: float | None


class Step:
    """One try at a training step.

    Leaving `with step:` reduces the gradients, clips them, and steps the optimizer and the
    scheduler. A lost peer ends the block early with `committed` false; the same `index` then comes
    again. A non-finite gradient commits with `skipped` true, and steps neither.
    """

    def __init__(self, runtime: Runtime, work: Work | None) -> None:
        self.index = runtime.member.progress.step
        self.committed = False
        self.skipped = False
        self.loss = math.nan
        self.grad_norm = math.nan
        self.metrics: dict[str, float] = {}
        self._runtime = runtime
        self._measures_norms = False
        self._work = work  # None if the try failed in other workers before this one began it
        self._batches = [] if work is None else work.batches
        self._state = "new"
        self._passes: Passes | None = None
        self._bindings = contextlib.ExitStack()
        self._trace = contextlib.ExitStack()
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        if self._state != "new":
            raise UsageError("Each step from job.steps is entered once: put all its work together.")
        self._runtime.member.check_caught()
        self._state = "open"
        runtime, member, model = self._runtime, self._runtime.member, self._runtime.state.model
        runtime.stopwatch.switch(STEP)
        where = runtime.folder.path, member.worker, self.index, model.device
        self._trace.enter_context(traced(runtime.config.profile, *where))
        self._began = time.monotonic()
        runtime.state.begin_step()
        if self._work is not None and not member.is_current(self._work.generation):
            self._work = None  # a call since the yield met a fault, and the batches are stale
        if self._work is None:
            self._bindings.enter_context(model.context.halted())
            return self
        member.open_step()  # which starts any snapshot or checkpoint
        runtime.state.optimizer.clear_gradients()
        generation, sizes = self._work.generation, self._work.sizes
        meter = Meter(generation.tensor_group, runtime.timer)
        group, observers = self._simulated(meter, sizes)
        watch = None if meter.rank else runtime.activations
        if measurement := watch and watch.measuring(self._batches):
            observers.append(measurement)
            self._bindings.enter_context(measurement.hooked())
        seed = runtime.config.run.seed, self.index, generation.seat.replica
        passes = Passes(model, generation, sizes, seed, meter, runtime.stopwatch, observers)
        bound = model.context.bound(
            group, *observers, passes, neighbours=passes.pipeline, shares=generation.shares
        )
        self._bindings.enter_context(bound)
        self._passes = passes
        return self

    @property
    def batches(self) -> list[Any]:
        """This replica's micro-batches, collated and on the device. There may be none."""
        if self._work is None and self._state == "open":
            raise Interrupted
        return self._batches

    def backward(self, loss: Tensor, weight: Tensor | float | None = None) -> None:
        """Call once for each micro-batch. `loss` is a mean over `weight` items.

        The default weight is the number of labelled tokens that the model's loss just used, or else
        the number of samples.
        """
        self._open_passes("step.backward").backward(loss, weight)

    def run(self, fn: Callable[[Any], Any]) -> None:
        """Train on all micro-batches. `fn(batch)` returns a loss, or a pair (loss, weight).

        With pipeline stages it idles less than a loop over `batches`, and the code after `fn`'s
        last call of the model runs in the last stage alone, so it may read the outputs.
        """
        if not callable(fn):
            raise UsageError(f"step.run takes a function of a batch, not a {type(fn).__name__}.")
        self._open_passes("step.run").run(fn, self._batches)

    def log(self, name: str, value: Tensor | float, weight: Tensor | float = 1) -> None:
        """Add to `metrics[name]`, the weighted mean of all that is logged under it in this step.

        It reads nothing from the device. Any workers may call it, any number of times.
        """
        self._open_passes("step.log").log(name, value, weight)

    def log_grad_norms(self) -> None:
        """Add `grad_norm/LAYER` to `metrics`, for each layer that trains. All workers call it."""
        self._open_passes("step.log_grad_norms")
        self._measures_norms = True

    def _open_passes(self, what: str) -> Passes:
        if self._state != "open":
            raise UsageError(f"{what} works only inside `with step:`.")
        if self._passes is None:
            raise Interrupted
        return self._passes

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        work, passes = self._work, self._passes
        if error is None and passes is not None and passes.error is None:
            try:
                passes.drain()
            except BaseException as failure:  # as if the block had raised it
                if self.__exit__(type(failure), failure, None):
                    return True
                raise
        caught = None if error is not None or passes is None else passes.error
        error = error or caught
        self._state, self._work, self._passes = "closed", None, None  # so a kept step is small
        self._bindings.close()
        if passes is not None:
            self._trace.callback(passes.pipeline.close)
        with self._trace:
            if error is not None and not self._comes_from_a_halt(error):
                self._error = error
                if caught is not None:
                    caught.add_note(_CAUGHT)
                    raise caught
                return False
            try:
                if work is not None and passes is not None:
                    self._end(work, passes, interrupted=error is not None)
            except BaseException as failure:
                self._error = failure
                raise
            self._runtime.state.undo_unless_kept()
            self._runtime.stopwatch.switch(LOOP)
        return True

    def _end(self, work: Work, passes: Passes, interrupted: bool) -> None:
        """Prepare, vote, apply, publish. `reach` marks the phases that injected faults name."""
        runtime = self._runtime
        member, state, reach = runtime.member, runtime.state, runtime.injector.reach
        sync, totals, verdict_s, audited = work.generation.sync, None, 0.0, False
        try:
            if interrupted:
                raise Interrupted
            # Prepare: it communicates, and changes no state.
            passes.launch_rest()
            reach("sync")
            sums, figures = passes.sums(), self._figures(work, passes.figures)
            ballot = state.prepare(member.due, member.progress, sums, sync.touched(), None, figures)
            warmed_up = self.index > member.record.progress.step  # past a layout's first step
            times = passes.meter.read() if warmed_up else ballot.times
            reach("commit")
            audited, own = member.due.audit, with_batch(ballot.totals, work.samples)
            own = replace(own, measurers=self._measures_norms)
            # Vote: once it has passed in one worker, every worker must go on to apply.
            totals = member.vote(replace(ballot, totals=own, is_step=True, times=times))
        except Interrupted:
            with phase("recovery"):
                halted = time.monotonic()
                totals = member.await_verdict()
                verdict_s = time.monotonic() - halted
        if totals is not None:
            check_losses(totals, member.progress.votes == 1, audited, runtime.warn)
            check_batches(totals, len(member.record.layout.seats))
            check_measurers(totals, len(member.record.layout.seats))
            if totals.edits and runtime.config.reshard.mode == "overlapped":
                runtime.warn(EDITS_AS_A_RULE)
            state.optimizer.always_compares = totals.bypasses_masters
            if totals.bypasses_masters:
                runtime.warn(BEHIND_MASTERS)
            scale = self._take_totals(totals, work.clip)
            reach("optimizer")
            if not self.skipped:
                with phase("update"):
                    # Apply: it needs no peer, since the groups may have been aborted by now.
                    state.optimizer.apply(sync.gradients(scale, totals.used))
                    # Publish: the model gets the new weights. It may be repeated.
                    state.optimizer.publish()
            self.committed = True
            state.keep_step()
            member.committed(self._result(totals, work.samples, verdict_s))
        member.follow_verdict()
        member.note_leader()

    def _figures(self, work: Work, figures: Figures) -> dict[str, Tensor]:
        if self._measures_norms:
            model, member, generation = (
                self._runtime.state.model,
                self._runtime.member,
                work.generation,
            )
            own = duty(model.geometry, member.record.layout, member.worker).weights
            figures.add_norms(model, generation.sync.kept(), own, generation.tensor_group.size)
        return figures.sums

    def _take_totals(self, totals: Totals, clip: float | None) -> float:
        """Returns the factor for the summed gradients: the mean's, and the clipping's."""
        self.loss = totals.loss / totals.weight if totals.weight else 0.0
        self.grad_norm = math.sqrt(totals.squared_norm) / totals.weight if totals.weight else 0.0
        self.metrics = metrics_of(totals, self._runtime.state.model.spans.stages)
        self.skipped = not (totals.weight and math.isfinite(self.grad_norm))
        return gradient_scale(totals.squared_norm, totals.weight, clip)

    def _result(self, totals: Totals, samples: int, verdict_s: float) -> StepResult:
        """The wait for a verdict counts as the incident's time, and not as the step's."""
        record = self._runtime.member.record
        return StepResult(
            step=self.index,
            time=time.time() - verdict_s,
            generation=record.generation,
            degrees=record.layout.degrees,
            stage_degrees=record.layout.stage_degrees,
            loss=self.loss,
            grad_norm=self.grad_norm,
            tokens=round(totals.tokens) if math.isfinite(totals.tokens) else 0,
            samples=samples,
            skipped=self.skipped,
            duration_s=time.monotonic() - verdict_s - self._began,
            received_bytes=round(totals.received_bytes),
            metrics=tuple(self.metrics.items()),
            **self._runtime.stopwatch.lap(STEP),
        )

    def _simulated(self, group: Reducer, sizes: list[int]) -> tuple[Reducer, list[PassObserver]]:
        """What a paced device and injected faults add to the passes: in a real job, nothing."""
        runtime, model = self._runtime, self._runtime.state.model
        observers: list[PassObserver] = []
        if runtime.pace is not None:
            group = Pacer(group, runtime.pace, model, sizes)
            observers.append(group)
        if runtime.injector.armed:
            observers.append(FaultPoints(runtime.injector, model))
        return group, observers

    def _comes_from_a_halt(self, error: BaseException) -> bool:
        """After a halt, results may be garbage. A real bug will recur when the step is repeated."""
        if isinstance(error, Interrupted):
            return True
        halted = self._runtime.mesh.halted
        return halted and isinstance(error, Exception) and not is_device_error(error)


def check_outside_step(step: Step | None, what: str, entered: bool = False) -> None:
    """Before `what`, which all workers do together. With `entered`, the step must have run."""
    if step is None:
        return
    if step._error is not None:
        raise step._error  # the user caught it, but this worker is no longer in step with the rest
    if step._state == "open":
        raise UsageError(f"{what} cannot be called inside `with step:`. Call it after the block.")
    if entered and step._state == "new":
        raise UsageError(f"Step {step.index} was never entered: put its work inside `with step:`.")


def check_left_after(step: Step | None) -> None:
    """The script has left the loop. Without the fault, it would have had this step."""
    if step is not None and step._state == "closed" and not step.committed:
        raise UsageError(
            f"The script left the loop after a try at step {step.index} that a fault interrupted, "
            "so that step was not trained. Break only `if step.committed`, and run the job again "
            "with the same run.dir to resume."
        )


def is_idle(step: Step) -> bool:
    """Whether nothing of it can still be running on the device, so that a read will not hang."""
    return step._state != "open" and step._error is None and not step._runtime.mesh.halted
