"""`Job`: one worker's handle on the training."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ntp.config import hub
from ntp.config.rules import require, require_positive
from ntp.config.settings import Config, check_batch
from ntp.control.protocol.member import OnPass
from ntp.control.protocol.messages import JobShape
from ntp.errors import StateLostError, UsageError
from ntp.hardware.heap import keep_freed_memory
from ntp.job.data import Collate, Loader, Samples, check_dataset
from ntp.job.evaluation import evaluate
from ntp.job.generation import Generation
from ntp.job.runtime import Runtime
from ntp.job.step import Step, Work, check_closed
from ntp.job.stopwatch import DATA, EVALUATION, LOOP, SAVING, STEP
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.plan import Plan
from ntp.parallel.weights.filling import Init, source_for
from ntp.state import codec
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.transfer.gather import gather_weights
from ntp.state.transfer.reshard import Corrupt

M = TypeVar("M", bound=nn.Module)


class Job:
    """`ntp.run` makes one in each worker, and passes it to `train`."""

    def __init__(self, runtime: Runtime, run_dir: Path) -> None:
        self.worker = runtime.worker
        self.device = runtime.mesh.device
        self.config: Config = runtime.config
        self.run_dir = run_dir
        self._runtime = runtime
        self._degrees = (self.config.layout.tp,) * self.config.layout.replicas
        self._model: ShardedModel | None = None
        self._samples: Samples | None = None
        self._step: Step | None = None
        self._reached = 0  # the count of steps, once the loop has ended
        self._looping = False
        self._rewound: bytes | None = None  # the settings that a restore inside a call put back

    @property
    def degrees(self) -> tuple[int, ...]:
        """Each replica's degree in the step just run; 0 if it is parked."""
        return self._degrees

    @property
    def is_leader(self) -> bool:
        """True in one live worker. It changes only inside ntp's calls."""
        return self._runtime.is_leader

    @property
    def goodput(self) -> float:
        """The run's productive time over its wall time, as lately logged; NaN until it is known."""
        return self._runtime.goodput()

    def parallelize(
        self,
        model: M,
        plan: Plan | None = None,
        *,
        weights: str | os.PathLike[str] | None = None,
        init: Init | None = None,
        gather_logits: bool = False,
    ) -> M:
        """Shard `model` in place and move it to the device, without communicating.

        A model on the meta device is filled from `weights`, a folder or hub name with safetensors,
        or by `init`, which is called with each module as `model.apply` would; True stands for
        the model's own initialisation.
        """
        if self._model is not None:
            raise UsageError(
                "job.parallelize takes one model a job. Put all the parts that train in one module."
            )
        layout = self.config.layout
        sharded = ShardedModel(
            model, plan, (layout.replicas, layout.tp), self.device, gather_logits
        )
        share = sharded.geometry.home_of(self.worker)
        weights = None if weights is None else hub.pinned(weights, self.run_dir)
        sharded.shard(share, source_for(sharded, share, weights, init, self.config.run.seed))
        self._model = sharded
        return model

    def steps(
        self,
        dataset: Any,
        optimizer: torch.optim.Optimizer,
        *,
        count: int,
        global_batch: int,
        micro_batch: int,
        scheduler: Any = None,
        clip: float | None = None,
        shuffle: bool = True,
        collate: Collate | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Iterator[Step]:
        """Yield steps up to index `count - 1`. An index comes again until it has committed.

        Parked and joining workers wait in here; if the job ends meanwhile, they never return.
        """
        if self._model is None:
            raise UsageError("Call job.parallelize(model) before job.steps.")
        if self._samples is not None:
            raise UsageError(
                "job.steps is called once a job, since a replacement must know which loop to "
                "join. Choose each phase of the training by step.index, inside one loop."
            )
        count = _whole("count", count)
        require(count >= 0, "count", count, "0 or more")
        global_batch = _whole("global_batch", global_batch)
        micro_batch = _whole("micro_batch", micro_batch)
        check_batch(global_batch, micro_batch, self.config.layout.replicas)
        if clip is not None:
            require(clip > 0, "clip", clip, "above 0, or None")
        shape = JobShape(self._model.geometry.spaces, check_dataset(dataset), count, global_batch)
        trainer = ShardedOptimizer(
            self._model, optimizer, scheduler, {} if state is None else state
        )
        carried = [
            thing for thing in (state or {}).values() if thing is dataset or thing is collate
        ]
        if carried and self.config.loader.prefetch:
            raise UsageError(
                "Batches are loaded ahead from a copy of the dataset and the collate function, "
                "which would miss changes to their state. Set loader.prefetch=0."
            )
        self._samples = Samples(dataset, collate, micro_batch, self.config.run.seed, shuffle)
        return self._loop(trainer, shape, self._samples, clip)

    def evaluate(self, fn: Callable[[Any], Any], dataset: Any, *, micro_batch: int) -> float:
        """The weighted mean of `fn(batch)` over the dataset, in eval mode and without gradients.

        Every worker calls it, between steps or after the loop. `fn` returns a mean, weighted as in
        `step.backward`, or a pair (mean, weight). A worker that is parked meanwhile gets NaN.
        """
        samples = self._between_steps("job.evaluate")
        check_dataset(dataset)
        require_positive("micro_batch", _whole("micro_batch", micro_batch))
        samples = replace(samples, dataset=dataset, micro_batch=micro_batch, shuffle=False)
        with self._minding_restores(), self._runtime.stopwatch.on(EVALUATION):
            return evaluate(self._runtime, fn, samples)

    def full_state_dict(self, *, trainable_only: bool = False) -> dict[str, Tensor] | None:
        """The unsharded weights on the CPU in the leader, and None in the others.

        Every worker calls it, between steps or after the loop.
        """
        self._between_steps("job.full_state_dict")
        runtime, weights = self._runtime, None

        def work(generation: Generation, on_pass: OnPass) -> None:
            nonlocal weights
            weights, leader = None, runtime.record.leader
            corrupt: Corrupt = {}
            runtime.injector.reach("gather")
            if leader in generation.replica.workers:
                weights = gather_weights(
                    runtime.holdings,
                    generation.replica,
                    generation.tensor_group,
                    leader,
                    self.config.reshard.chunk_bytes,
                    corrupt,
                    lambda tensor: tensor.requires_grad or not trainable_only,
                )
            runtime.audit_next_vote()
            runtime.vote(on_pass, corrupt=corrupt)

        with self._minding_restores(), runtime.stopwatch.on(SAVING):
            return weights if runtime.call(work) else None

    def _between_steps(self, what: str) -> Samples:
        if self._samples is None or self._runtime.record.generation < 0:
            raise UsageError(
                f"{what} needs all workers, and they meet only in job.steps. Call it between "
                "steps or after the loop; at the top of step 0 it sees the untrained model."
            )
        check_closed(self._step, what)
        return self._samples

    def _loop(
        self, trainer: ShardedOptimizer, shape: JobShape, samples: Samples, clip: float | None
    ) -> Iterator[Step]:
        runtime = self._runtime
        loader = Loader(samples, self.config.loader.prefetch, runtime.mesh)
        if self.device.type == "cpu":  # only now: loading should leave nothing behind
            keep_freed_memory()
        runtime.join(trainer, shape)
        runtime.stopwatch.switch(STEP)
        for work in runtime.tries(
            shape.count, lambda: self._prepare(loader, samples, shape.count, clip)
        ):
            self._degrees = runtime.record.layout.degrees
            self._step = Step(runtime, work)
            del work
            self._looping = True
            runtime.stopwatch.switch(LOOP)
            try:
                yield self._step
            finally:
                self._looping = False
            runtime.stopwatch.switch(STEP)
            check_closed(self._step, "job.steps", entered=True)
            if self._rewound is not None:  # the user's code after that call is about to run again
                trainer.adopt_settings(self._rewound)
                self._rewound = None
        self._step, self._reached = None, shape.count
        runtime.stopwatch.switch(LOOP)

    @contextlib.contextmanager
    def _minding_restores(self) -> Iterator[None]:
        """Around a call between steps, in which the job may go back to a saved state."""
        with torch.inference_mode(False):  # a reshard makes tensors that later steps update
            yield
        runtime, step = self._runtime, self._step
        reached = self._reached if step is None else step.index + step.committed
        if runtime.active and runtime.progress.step < reached:
            if not self._looping:
                raise StateLostError(
                    "A fault after the loop lost the last steps. Run the job again with the same "
                    "run.dir, to resume from its latest checkpoint."
                )
            self._rewound = self._rewound or runtime.trainer.describe()

    def _prepare(self, loader: Loader, samples: Samples, count: int, clip: float | None) -> Work:
        runtime = self._runtime
        generation = runtime.adopt(overlap=self.config.reshard.mode == "overlapped")
        layout, host, mine = (
            runtime.record.layout,
            generation.host_group,
            generation.replica.samples,
        )
        data = b""
        if host.rank == 0:
            start = runtime.progress.cursor + layout.first_sample(generation.index)
            with runtime.stopwatch.on(DATA):
                data = loader.take(start, mine, layout.samples, count - runtime.progress.step)
        data = host.share_bytes(data, host.members[0])
        with runtime.stopwatch.on(DATA):
            batches = codec.decode(data, self.device, True)
        return Work(generation, batches, samples.sizes(mine), clip)


def _whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{name}={value!r} is not valid: it must be a whole number.") from None
