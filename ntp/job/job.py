"""`Job`: one worker's handle on the training."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from ntp.config import hub
from ntp.config.rules import require, require_positive
from ntp.config.settings import Config
from ntp.control.protocol.interfaces import Ballot
from ntp.control.protocol.messages import JobShape, Remark
from ntp.errors import StateLostError, UsageError
from ntp.hardware.heap import keep_freed_memory
from ntp.job.batch_sizes import BatchSizes, whole
from ntp.job.data import Collate, Samples, dataset_size
from ntp.job.evaluation import evaluate
from ntp.job.feed import Feed, IndexedFeed
from ntp.job.generation import Generation
from ntp.job.loader import Helpers
from ntp.job.resuming import ScriptSetup
from ntp.job.runtime import Runtime
from ntp.job.step import Step, Work, check_left_after, check_outside_step, is_idle
from ntp.job.stopwatch import DATA, EVALUATION, LOOP, SAVING, STEP
from ntp.job.streams import positions
from ntp.job.streams.feed import StreamFeed
from ntp.layout.grid import Grid
from ntp.layout.schedule import bubble_warning
from ntp.parallel.checked import checked_plan
from ntp.parallel.frozen import JointModel, check_apart, freeze
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.plan import Plan
from ntp.parallel.plans.registry import Entry
from ntp.parallel.saved_form import adapter_tensors, export_plan
from ntp.parallel.weights import meta_loads
from ntp.parallel.weights.filling import Init, source_for
from ntp.state import codec
from ntp.state.live.elementwise import has_modes
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.transfer.chunks import Corrupt
from ntp.state.transfer.gather import gather_weights
from ntp.terminal import say

M = TypeVar("M", bound=nn.Module)


class Job:
    """`ntp.run` makes one in each worker, and passes it to `train`."""

    def __init__(self, runtime: Runtime) -> None:
        self.worker = runtime.member.worker
        self.device = runtime.mesh.device
        self.config: Config = runtime.config
        self._runtime, self._member = runtime, runtime.member
        shape = self.config.layout
        self._grid = Grid(shape.replicas, shape.tp, shape.stages)
        self._stage_degrees = ((shape.tp,) * shape.stages,) * shape.replicas
        self._model: ShardedModel | None = None
        self._frozen: list[ShardedModel] = []
        self._samples: Samples | None = None
        self._step: Step | None = None
        self._reached = 0  # the count of steps, once the loop has ended
        self._looping = False
        self._rewound: bytes | None = None  # the settings that a restore inside a call put back
        self._left_with: int | None = None  # the weights' digest, once the loop is left
        self._altered = False  # since then, by the script
        meta_loads.watch()

    @property
    def run_dir(self) -> Path:
        """The run's folder, under its present name. Raises `OSError` if it has been deleted."""
        return self._runtime.folder.current()

    @property
    def degrees(self) -> tuple[int, ...]:
        """Each replica's lowest degree in the step just run; 0 if it is parked."""
        return tuple(map(min, self._stage_degrees))

    @property
    def stage_degrees(self) -> tuple[tuple[int, ...], ...]:
        """For each replica, its stages' degrees in the step just run; zeros if it is parked."""
        return self._stage_degrees

    @property
    def stage(self) -> int:
        """This worker's pipeline stage, from 0. Where it takes another seat, that may change."""
        built = self._grid.default_seat(self.worker).stage
        return built if self._model is None else self._model.stage

    @property
    def is_leader(self) -> bool:
        """True in one live worker. It changes only inside ntp's calls."""
        return self._member.is_leader

    @property
    def goodput(self) -> float:
        """The run's productive time over its wall time, as lately logged; NaN until it is known."""
        return self._runtime.client.channel.facts.goodput()

    def parallelize(
        self,
        model: M,
        plan: Plan | None = None,
        *,
        weights: str | os.PathLike[str] | None = None,
        init: Init | None = None,
        gather_logits: bool = False,
        frozen: bool = False,
    ) -> M:
        """Shard `model` in place and move it to the device, without communicating.

        A model on the meta device is filled from `weights`, a folder or hub name with safetensors,
        or by `init`, which is called with each module as `model.apply` would; True stands for
        the model's own initialisation. A `frozen` one is a further model, which never trains.
        """
        if self._model is not None and not frozen:
            raise UsageError(
                "job.parallelize takes one model a job that trains. Put all such parts in one "
                "module, and pass frozen=True for a reference or a teacher."
            )
        if self._samples is not None:
            raise UsageError("Call job.parallelize for each model before job.steps.")
        others = [*filter(None, [self._model]), *self._frozen]
        check_apart(model, others)
        if frozen:
            freeze(model)
        layout = self.config.layout
        options = gather_logits, self._runtime.warn, layout.stage_layers, layout.sequence_parallel
        plan = checked_plan(model, gather_logits, self.run_dir) if plan is None else plan
        beside = others[0].context if others else None
        sharded = ShardedModel(model, plan, self._grid, self.device, *options, beside, frozen)
        share = sharded.geometry.built_by(self.worker).weights
        weights = None if weights is None else hub.pinned(weights, self.run_dir)
        sharded.shard(share, source_for(sharded, share, weights, init, self.config.run.seed))
        if frozen:
            self._frozen.append(sharded)
        else:
            self._model = sharded
        return model

    def steps(
        self,
        dataset: Any,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        count: int,
        global_batch: int | Callable[[int], int],
        micro_batch: int,
        scheduler: Any = None,
        clip: float | None = None,
        shuffle: bool = True,
        collate: Collate | None = None,
        state: Mapping[str, Any] | None = None,
        ema: float | None = None,
    ) -> Iterator[Step]:
        """Yield steps up to index `count - 1`. An index comes again until it has committed.

        The loop also ends when an iterable dataset does, after a step with whatever was left.
        Parked and joining workers wait in here; if the job ends meanwhile, they never return.
        """
        if self._model is None:
            raise UsageError(
                "Call job.parallelize(model) before job.steps"
                + (", for the model that trains too." if self._frozen else ".")
            )
        if self._samples is not None:
            raise UsageError(
                "job.steps is called once a job, since a replacement must know which loop to "
                "join. Choose each phase of the training by step.index, inside one loop."
            )
        count = whole("count", count)
        require(count >= 0, "count", count, "0 or more")
        micro_batch = whole("micro_batch", micro_batch)
        batches = BatchSizes(global_batch, count, micro_batch, self.config)
        if clip is not None:
            require(clip > 0, "clip", clip, "above 0, or None")
        if ema is not None:
            require(isinstance(ema, int | float) and 0 <= ema < 1, "ema", ema, "from 0 to below 1")
        if self._frozen:
            self._model = JointModel(self._model.trained, self._frozen)
        self._model.check_tensors()
        export_plan(
            self._model.trained
        )  # what cannot be saved is refused now, and not at a checkpoint
        spaces, work = self._model.geometry.spaces, self._model.work
        piped = micro_batch if self._grid.stages > 1 else 1  # with no bubble, replicas may differ
        shape = JobShape(spaces, dataset_size(dataset), count, batches.largest, work, piped)
        if warning := bubble_warning(self._grid, batches.largest, micro_batch):
            self._runtime.warn(warning)
        objects = {} if state is None else state
        cursors = self._cursors(shuffle) if shape.dataset_size is None else None
        own = {} if cursors is None else {positions.NAME: cursors}
        sharded = ShardedOptimizer(self._model, optimizer, scheduler, objects, own, ema)
        if cursors is not None and any(thing is dataset for thing in objects.values()):
            raise UsageError("ntp saves an iterable dataset's position. Leave it out of state=.")
        sizes = self.config.layout
        if has_modes(optimizer) and (sizes.state_copies or sizes.replicas) < sizes.replicas:
            raise UsageError(
                f"{type(optimizer).__name__}'s eval() and train() compute the weights from its "
                "state, which with layout.state_copies not every replica has. Leave that null."
            )
        carried = any(thing is dataset or thing is collate for thing in objects.values())
        if carried and self.config.loader.prefetch:
            raise UsageError(
                "Batches are loaded ahead from a copy of the dataset and the collate function, "
                "which would miss changes to their state. Set loader.prefetch=0."
            )
        self._samples = Samples(dataset, collate, micro_batch, self.config.run.seed, shuffle)
        setup = ScriptSetup(self._samples, shape, batches.described, clip, not carried, cursors)
        feed = functools.partial(self._feed, self._samples, batches, setup)
        return self._loop(sharded, shape, self._samples, setup, feed, clip)

    def evaluate(
        self, fn: Callable[[Any], Any], dataset: Any, *, micro_batch: int, ema: bool = False
    ) -> Any:
        """The weighted mean of `fn(batch)` over the dataset, in eval mode and without gradients.

        Every worker calls it, between steps or after the loop. `fn` returns a mean, weighted as in
        `step.backward`, or a pair (mean, weight); or a dict of those, which gives a dict. A worker
        that is parked meanwhile gets NaN, also under any name.
        """
        samples = self._between_steps("job.evaluate", ema)
        if dataset_size(dataset) is None:
            raise UsageError(
                "job.evaluate needs a map-style dataset. Of a stream, pass "
                "list(itertools.islice(stream, count))."
            )
        require_positive("micro_batch", whole("micro_batch", micro_batch))
        samples = replace(samples, dataset=dataset, micro_batch=micro_batch, shuffle=False)
        with self._watching_for_restores(), self._runtime.stopwatch.on(EVALUATION):
            return evaluate(self._runtime, fn, samples, ema)

    def full_state_dict(
        self, *, trainable_only: bool = False, ema: bool = False
    ) -> dict[str, Tensor] | None:
        """The unsharded weights on the CPU in the leader, and None in the others.

        Every worker calls it, between steps or after the loop. After the loop, the others wait
        here until the leader is back in ntp, and one of them takes its place if it dies first.
        """
        self._between_steps("job.full_state_dict", ema)
        runtime, member, weights, holder = self._runtime, self._member, None, (0, 0)
        model = runtime.state.model
        model.check_tensors()
        adapters = (
            {name for _, _, name in adapter_tensors(model.trained)} if trainable_only else set()
        )

        def wanted(entry: Entry) -> bool:
            return not trainable_only or entry.tensor.requires_grad or entry.name in adapters

        def work(generation: Generation) -> Ballot:
            nonlocal weights, holder
            weights, leader = None, member.record.leader
            holder = leader, dict(member.record.members)[leader]
            runtime.state.holdings.buffers.follow()
            corrupt: Corrupt = {}
            runtime.injector.reach("gather")
            with runtime.state.averaged(ema):
                replica = member.record.layout.replicas[generation.seat.replica]
                if leader in replica.workers:
                    # No device group spans the stages, and the weights are bound for the host.
                    staged = len(replica.groups) > 1
                    weights = gather_weights(
                        runtime.state.holdings,
                        replica,
                        generation.replica_group if staged else generation.tensor_group,
                        leader,
                        self.config.reshard.chunk_bytes,
                        corrupt,
                        wanted,
                    )
            member.audit_next_vote()
            return runtime.state.prepare(member.due, member.progress, corrupt=corrupt)

        with self._watching_for_restores(), runtime.stopwatch.on(SAVING):
            while member.call(work):
                if self._looping or member.await_delivery(holder):
                    return weights
            return None

    def _finish(self) -> NoReturn:
        """`train` has returned."""
        if self._member.stepping:
            raise UsageError("train ended inside `with step:`. Leave the loop between two steps.")
        if self._samples is not None and self._member.record.generation >= 0:
            self._runtime.state.between_steps = False
            self._note_changes()
            self._went_back()
        self._member.finish(self._altered)

    def _note_changes(self) -> None:
        """Weights that the script changes after the loop, as by merging, are no step's."""
        if self._left_with is not None:
            self._altered |= self._left_with != self._runtime.state.holdings.digest()

    def _between_steps(self, what: str, ema: bool) -> Samples:
        if self._samples is None or self._member.record.generation < 0:
            raise UsageError(
                f"{what} needs all workers, and they meet only in job.steps. Call it between "
                "steps or after the loop; at the top of step 0 it sees the untrained model."
            )
        if ema and self._runtime.state.optimizer.decay is None:
            raise UsageError(f"{what} has no average to use. Pass its decay to job.steps, as ema=.")
        check_outside_step(self._step, what)
        return self._samples

    def _cursors(self, shuffle: bool) -> positions.Cursors:
        loader = self.config.loader
        window = loader.shuffle_window if shuffle else 1
        order = positions.Order(loader.streams, self.config.run.seed, window)
        return positions.Cursors(order, lambda: self._member.progress.cursor)

    def _feed(self, samples: Samples, batches: BatchSizes, setup: ScriptSetup) -> Feed:
        runtime, send = self._runtime, self._runtime.client.send
        helpers = Helpers(self.config.loader.prefetch, runtime.mesh, lambda x: send(Remark(x)))
        if setup.cursors is None:
            return IndexedFeed(samples, batches, setup, helpers, runtime.stopwatch)
        return StreamFeed(samples, batches, setup.cursors, helpers, runtime.stopwatch)

    def _loop(
        self,
        optimizer: ShardedOptimizer,
        shape: JobShape,
        samples: Samples,
        setup: ScriptSetup,
        start_feed: Callable[[], Feed],
        clip: float | None,
    ) -> Iterator[Step]:
        runtime, stopwatch = self._runtime, self._runtime.stopwatch
        feed = start_feed()
        if self.device.type == "cpu":  # only now: loading should leave nothing behind
            keep_freed_memory()
        runtime.join(optimizer, shape, setup)
        stopwatch.switch(STEP)
        load = functools.partial(self._load, feed, samples, clip)
        for work in self._member.tries(shape.count, load, lambda: stopwatch.on(SAVING)):
            self._stage_degrees = self._member.record.layout.stage_degrees
            self._step = Step(runtime, work)
            del work
            self._looping = True
            stopwatch.switch(LOOP)
            try:
                yield self._step
            except GeneratorExit:  # by `break`, or by an exception
                if is_idle(self._step):
                    self._left_with = runtime.state.holdings.digest()
                raise
            finally:
                self._looping = False
            runtime.state.between_steps = False
            stopwatch.switch(STEP)
            check_outside_step(self._step, "job.steps", entered=True)
            optimizer.model.check_frozen()
            if self._rewound is not None:  # the user's code after that call is about to run again
                optimizer.adopt_settings(self._rewound)
                self._rewound = None
        progress = self._member.progress
        self._step, self._reached = None, min(shape.count, progress.step)
        if progress.step < shape.count and self.is_leader:
            say(f"the dataset has ended, after {progress.cursor:,} samples")
        self._left_with = runtime.state.holdings.digest()
        stopwatch.switch(LOOP)

    def _load(self, feed: Feed, samples: Samples, clip: float | None) -> Work:
        """Take up the layout if it is new, and get this replica's batches from its first worker."""
        member, every = self._member, self.config.audit.every
        overlap = self.config.reshard.mode == "overlapped" and not member.progress.totals.edits
        generation = member.adopt(overlap)
        steps = member.progress.step - member.record.progress.step  # in this layout
        if not (steps % every if every else steps) or member.progress.step == 1:  # with masters
            generation.edits.begin()
        data, own, total = feed.take(generation, member.record, member.progress)
        with self._runtime.stopwatch.on(DATA):
            batches = codec.decode(data, self.device, True)
        return Work(generation, batches, samples.sizes(own), total, clip)

    @contextlib.contextmanager
    def _watching_for_restores(self) -> Iterator[None]:
        """Around a call between steps, in which the job may go back to a saved state."""
        self._note_changes()
        dealt = any(group.keeps is not None for group in self._member.record.layout.groups)
        if self._altered and dealt and self._runtime.state.holdings.stale:
            raise UsageError(
                "The script left the loop early and then changed the weights, but with "
                "layout.state_copies not every replica had the last step's yet. Call job.evaluate "
                "or job.full_state_dict before the change."
            )
        with torch.inference_mode(False):  # a reshard makes tensors that later steps update
            yield
        if self._left_with is not None:
            self._left_with = self._runtime.state.holdings.digest()
        if self._went_back():
            self._rewound = self._rewound or self._runtime.state.optimizer.describe()

    def _went_back(self) -> bool:
        """Whether a restore has undone steps that the script saw. Raises if it left the loop."""
        if not self._looping:
            check_left_after(self._step)
        reached = self._reached if self._step is None else self._step.index + self._step.committed
        went_back = self._member.active and self._member.progress.step < reached
        if went_back and not self._looping:
            raise StateLostError(
                "A fault at the loop's end lost the last steps. Run the job again with the same "
                "run.dir, to resume from its latest checkpoint."
            )
        return went_back
