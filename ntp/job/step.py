"""`Step`: what the user's loop gets, and the point where training commits."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from torch import Tensor
from torch.nn.utils import clip_grad

from ntp.control.protocol.messages import StepResult, Totals
from ntp.errors import Interrupted, UsageError
from ntp.faults.errors import is_device_error
from ntp.job.generation import Generation
from ntp.job.passes import Passes
from ntp.job.profiling import phase, traced
from ntp.job.runtime import Runtime
from ntp.job.stopwatch import LOOP, STEP


@dataclass(frozen=True)
class Work:
    generation: Generation
    batches: list[Any]
    sizes: list[int]
    clip: float | None


class Step:
    """One try at a training step.

    Leaving `with step:` reduces the gradients, clips them, and steps the optimizer and the
    scheduler. A lost peer ends the block early with `committed` false; the same `index` then comes
    again. A non-finite gradient commits with `skipped` true, and steps neither.
    """

    def __init__(self, runtime: Runtime, work: Work | None) -> None:
        self.index = runtime.progress.step
        self.committed = False
        self.skipped = False
        self.loss = math.nan
        self.grad_norm = math.nan
        self._runtime = runtime
        self._work = work  # None if the try failed in other workers before this one began it
        self._batches = [] if work is None else work.batches
        self._state = "new"
        self._passes: Passes | None = None
        self._bindings = contextlib.ExitStack()
        self._trace = contextlib.ExitStack()
        self._error: BaseException | None = None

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
        if self._state != "open":
            raise UsageError("step.backward works only inside `with step:`.")
        if self._passes is None:
            raise Interrupted
        self._passes.backward(loss, weight)

    def __enter__(self) -> Self:
        if self._state != "new":
            raise UsageError("Each step from job.steps is entered once: put all its work together.")
        self._state = "open"
        runtime = self._runtime
        runtime.stopwatch.switch(STEP)
        context = runtime.trainer.model.context
        where = runtime.run_dir, runtime.worker, self.index, context.device
        self._trace.enter_context(traced(runtime.config.profile, *where))
        self._began = time.monotonic() - runtime.recovering_s
        self._objects = runtime.trainer.save_objects()
        if self._work is not None and not runtime.runs(self._work.generation):
            self._work = None  # a call since the yield met a fault, and the batches are stale
        if self._work is None:
            self._bindings.enter_context(context.halted())
        else:
            runtime.stepping = True
            runtime.open_step()
            self._bindings.enter_context(_clipping_refused())
            generation = self._work.generation
            self._passes = Passes(runtime, generation, self._work.sizes)
            self._bindings.enter_context(context.bound(self._passes.meter, self._passes))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        with self._trace:
            return self._close(error)

    def _close(self, error: BaseException | None) -> bool:
        runtime, passes = self._runtime, self._passes
        self._state, self._passes = "closed", None
        self._bindings.close()
        if error is not None and not self._is_echo(error):
            self._error = error
            return False
        try:
            if passes is not None:
                if error is not None:
                    raise Interrupted
                self._recovering_s = runtime.recovering_s
                passes.finish(self._commit)
        except Interrupted:
            with phase("recovery"):
                runtime.recover()
            runtime.is_leader = runtime.record.leader == runtime.worker
        except BaseException as failure:
            self._error = failure
            raise
        runtime.stepping = False
        if not self.committed:
            runtime.trainer.clear_gradients()
            runtime.trainer.load_objects(self._objects)
        self._work = None  # a step that the user keeps must not keep a generation's buffers
        runtime.stopwatch.switch(LOOP)
        return True

    def _is_echo(self, error: BaseException) -> bool:
        """After a halt, results may be garbage. A real bug will recur when the step is repeated."""
        if isinstance(error, Interrupted):
            return True
        halted = self._runtime.mesh.halted
        return halted and isinstance(error, Exception) and not is_device_error(error)

    def _commit(self, totals: Totals) -> None:
        runtime, work = self._runtime, self._work
        assert work is not None
        self.loss = totals.loss / totals.weight if totals.weight else 0.0
        self.grad_norm = math.sqrt(totals.squared_norm) / totals.weight if totals.weight else 0.0
        self.skipped = not (totals.weight and math.isfinite(self.grad_norm))
        runtime.reach("optimizer")
        if not self.skipped:
            clipping = 1.0 if work.clip is None else min(1.0, work.clip / (self.grad_norm + 1e-6))
            sync = work.generation.sync
            with phase("update"):
                runtime.trainer.update(sync.gradients(clipping / totals.weight, totals.used))
        self.committed = True
        record = runtime.record
        runtime.committed(
            StepResult(
                step=self.index,
                time=time.time() - (runtime.recovering_s - self._recovering_s),
                generation=record.generation,
                degrees=record.layout.degrees,
                loss=self.loss,
                grad_norm=self.grad_norm,
                tokens=round(totals.tokens) if math.isfinite(totals.tokens) else 0,
                samples=record.layout.samples,
                skipped=self.skipped,
                duration_s=time.monotonic() - runtime.recovering_s - self._began,
                received_bytes=round(totals.received_bytes),
                **runtime.stopwatch.lap(STEP),
            )
        )


@contextlib.contextmanager
def _clipping_refused() -> Iterator[None]:
    """A `clip_grad_norm_` left over from a plain loop would find no gradient, and say nothing."""
    original = getattr(clip_grad, "_get_total_norm", None)

    def total_norm(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if original is None or (isinstance(tensors, list) and not tensors):
            raise UsageError("Remove clip_grad_norm_, and pass clip= to job.steps.")
        return original(tensors, *args, **kwargs)

    vars(clip_grad)["_get_total_norm"] = total_norm
    try:
        yield
    finally:
        vars(clip_grad)["_get_total_norm"] = original


def check_closed(step: Step | None, what: str, entered: bool = False) -> None:
    """Before `what`, which all workers do together. With `entered`, the step must have run."""
    if step is None:
        return
    if step._error is not None:
        raise step._error  # the user caught it, but this worker is no longer in step with the rest
    if step._state == "open":
        raise UsageError(f"{what} cannot be called inside `with step:`. Call it after the block.")
    if entered and step._state == "new":
        raise UsageError(f"Step {step.index} was never entered: put its work inside `with step:`.")
