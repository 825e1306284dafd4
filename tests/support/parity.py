"""Trains a case through faults, and holds every worker's state at every step against one process.

The reference is plain PyTorch: one whole model, one batch a step, torch's own clipping.
"""

import functools
import pickle
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from torch.utils.data import default_collate

import ntp
from ntp.control.protocol.messages import HALT, RUN, GroupsBuilt, Ready
from ntp.layout import ranges
from ntp.parallel.plans.families import from_transformers
from ntp.recipe.llama import Llama, Shape
from ntp.state.live.several import listed
from ntp.state.live.states import AVERAGE
from tests.support.launching import launch, read_events, wait_until

# Of a tensor's largest value. Sums in another order differ by some 1e-16, which Adam magnifies.
TOLERANCE = 1e-11
LONG_TOLERANCE = 1e-9  # after hundreds of steps
STOCK_TOLERANCE = 1e-5  # transformers computes norms and losses in float32, whatever the weights
own = threading.local()  # `job`, `worker` and `model`, in a worker that trains a case


def randomized(model, dtype=torch.float64):
    """Zero biases and unit norms would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn(parameter.shape, dtype=torch.float32))
    return model.to(dtype)


def llama(heads=4, kv_heads=2, vocab=67, layers=1, head_dim=4, channels=22, **options):
    dtype = options.pop("dtype", torch.float64)
    sizes = Shape(vocab, heads * head_dim, layers, heads, kv_heads, channels, True, True)
    return lambda: randomized(Llama(sizes, **options), dtype)


def tokens(count=40, length=8, vocab=67):
    """Samples with unequal numbers of labelled tokens."""
    random = torch.Generator().manual_seed(1)
    samples = []
    for index, ids in enumerate(torch.randint(vocab, (count, length), generator=random)):
        labels = ids.clone()
        labels[: index % (length - 2)] = -100
        samples.append({"input_ids": ids, "labels": labels})
    return samples


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4, foreach=True), None


def model_loss(model, batch, step):
    return model(**batch).loss


@dataclass
class Case:
    build: Callable = field(default_factory=llama)
    data: list = field(default_factory=tokens)
    optimize: Callable = adamw
    loss: Callable = model_loss
    steps: int = 6
    global_batch: int = 6
    micro_batch: int = 3  # so a replica has one while healthy, and may have two while not
    clip: float | None = 0.5
    shuffle: bool = False
    collate: Callable | None = None
    parallelize: dict = field(default_factory=dict)
    regrown_by: tuple = ()  # steps that must run with every worker back
    before_step: Callable = lambda model, index: None
    before_dump: Callable = lambda job, step: None
    after_step: Callable = lambda job, step: None
    weight: Callable = lambda batch: None
    reference_build: Callable | None = None
    processes: bool = False  # for workers, in place of threads
    by_run: bool = False  # `step.run`, in place of the loop
    tolerance: float | None = None
    options: dict = field(default_factory=dict)  # more of `job.steps`
    usual = ()  # settings

    def train(self, job):
        model = job.parallelize(self.build(), **self.parallelize)
        own.job, own.worker, own.model = job, job.worker, model
        optimizer, scheduler = self.optimize(model)
        if self.regrown_by:
            await_gate(job)
        for step in job.steps(
            self.data,
            optimizer,
            scheduler=scheduler,
            count=self.steps,
            global_batch=self.global_batch,
            micro_batch=self.micro_batch,
            clip=self.clip,
            shuffle=self.shuffle,
            collate=self.collate,
            **self.options,
        ):
            self.before_step(model, step.index)
            generation = job._runtime.member.record.generation
            with step:
                if self.by_run:
                    step.run(functools.partial(self.weighted_loss, model, step.index))
                for batch in () if self.by_run else step.batches:
                    loss = self.backward(model, batch, step)  # noqa: F841 (it outlives a resize)
                if step.index + 1 in self.regrown_by:
                    await_returns(job)
            if step.committed:
                self.before_dump(job, step)
                self.dump(job, step, optimizer, generation)
            self.after_step(job, step)
        weights = job.full_state_dict()
        assert (weights is not None) == job.is_leader
        if job.is_leader:
            torch.save(weights, job.run_dir / "weights.pt")

    def backward(self, model, batch, step):
        step.backward(loss := self.loss(model, batch, step.index), self.weight(batch))
        return loss

    def weighted_loss(self, model, index, batch):
        return self.loss(model, batch, index), self.weight(batch)

    def dump(self, *arguments):
        _dump(*arguments)

    def run(self, *overrides, setup=None, name="run"):
        stay_out = not self.regrown_by and not any("rejoin" in key for key in overrides)
        rejoin = ["recovery.rejoin_after_s=null"] if stay_out else ["recovery.rejoin_after_s=0"]
        options = {"setup": setup, "name": name, "processes": self.processes}
        return launch(self.train, *self.usual, *rejoin, *overrides, **options)

    def check(self, *overrides, faults, setup=None):
        run = self.run(*overrides, setup=setup).succeeded(faults)
        self.compare(run)
        return run

    def compare(self, run):
        # A step is logged once, unless a restore undid it.
        events, expected = [], 0
        for event in run.events("step", "layout"):
            if event["event"] == "step":
                assert event["step"] == expected
                events[expected:], expected = [event], expected + 1
            else:
                assert event["step"] == expected or event["restored"]
                expected = event["step"]
        assert len(events) == self.steps
        dumps = defaultdict(list)
        for path in run.dir.glob("state-*"):
            dump = pickle.loads(path.read_bytes())
            if dump["generation"] == events[dump["step"]]["generation"]:
                dumps[dump["step"]].append(dump)
        torch.manual_seed(0)
        model = (self.reference_build or self.build)()
        optimizer, scheduler = self.optimize(model)
        stock = any(from_transformers(module) for module in model.modules())
        cursor, tolerance = 0, self.tolerance or (STOCK_TOLERANCE if stock else TOLERANCE)
        for index, event in enumerate(events):
            seed = 0 if self.shuffle else None
            order = ntp.sample_order(len(self.data), cursor, event["samples"], seed=seed)
            cursor += event["samples"]
            self.before_step(model, index)
            loss = self.reference_loss(model, [self.data[i] for i in order], index, run)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip or torch.inf)
            assert event["skipped"] == (not norm.isfinite())
            if norm.isfinite():
                for name, want in (("loss", loss), ("grad_norm", norm)):
                    got = torch.tensor(event[name], dtype=torch.float64)
                    assert_close(got, want.detach(), tolerance, f"{name} at step {index}")
                for one in filter(None, (*listed(optimizer), *listed(scheduler))):
                    one.step()
                self.after_reference_step(model)
            model.zero_grad()
            _check_all_are_there(dumps[index], event, run)
            _compare_step(dumps[index], event, model, optimizer, tolerance)
        weights = torch.load(run.dir / "weights.pt")
        assert weights.keys() == model.state_dict().keys()
        for name, want in model.state_dict().items():
            assert_close(weights[name], want, tolerance, f"the final {name}")

    def after_reference_step(self, model):
        pass

    def reference_loss(self, model, samples, index, run):
        return self.loss(model, default_collate(samples), index)


def await_returns(job):
    """Let the replacements in, and hold this step until the controller asks for their pause."""
    runtime = job._runtime
    if sum(map(sum, job.stage_degrees)) < job.config.layout.workers:
        (job.run_dir / f"gate-{runtime.member.record.generation}").touch()
        wait_until(lambda: runtime.client.record.state != RUN, "the lost workers")


def await_gate(job):
    """Before `job.steps`: makes a replacement join at `await_returns`, and with all the others."""
    client = job._runtime.client

    def is_open():
        record = client.record
        replaced = record.state != HALT and job.worker not in dict(record.members)
        return replaced and (job.run_dir / f"gate-{record.generation}").exists() and record

    def all_are_ready():
        """By the latest record: a loss behind an open gate adds a replacement to wait for."""
        record = client.record
        absent = set(range(job.config.layout.workers)) - dict(record.members).keys()
        if job.worker not in absent:
            return True
        say_ready()
        return all(marker(record, worker).exists() for worker in absent)

    def marker(record, worker):
        return job.run_dir / f"ready-{record.generation}-{worker}"

    def say_ready():
        marker(client.record, job.worker).touch()

    def send_in_turn(message):
        if isinstance(message, GroupsBuilt):  # which would bring the pause
            wait_until(all_are_ready, "the other replacements")
        send(message)
        if isinstance(message, Ready):
            client.channel.flush()
            say_ready()

    if client.who[1]:
        wait_until(is_open, "its turn to return")
        send, client.send = client.send, send_in_turn


def _dump(job, step, optimizer, generation):
    holdings = job._runtime.state.holdings
    tensors = {}
    for state in (state for state in holdings.states() if state.key != AVERAGE):
        placement, values = state.entry.placement, holdings.tensor(state)
        cut, room = state.cut(holdings.stored), state.room(holdings.stored)
        values = values if cut == room else placement.extract(values, room, cut)  # stale weights
        tensors[state.entry.name, state.key] = placement, cut, _portable(values)
    names = {entry.tensor: entry.name for entry in holdings.model.parameters}
    dump = {
        "step": step.index,
        "worker": job.worker,
        "generation": generation,
        "results": (step.loss, step.grad_norm, step.skipped, job.degrees),
        "rates": _rates(optimizer),
        "counts": {
            names[p]: float(s["step"]) for p, s in _states(optimizer).items() if "step" in s
        },
        "tensors": tensors,
    }
    partial = job.run_dir / f"partial-{job.worker}"
    partial.write_bytes(pickle.dumps(dump))
    target = job.run_dir / f"state-{step.index}-{job.worker}"
    if target.exists():
        restored = any(event["restored"] for event in read_events(job.run_dir, "layout"))
        assert restored, "a step was applied twice"
    partial.rename(target)


def _rates(optimizer):
    return [float(group["lr"]) for one in listed(optimizer) for group in one.param_groups]


def _states(optimizer):
    return {parameter: x for one in listed(optimizer) for parameter, x in one.state.items()}


def _portable(tensor):
    return tensor.detach().cpu().double().numpy()


def _largest(tensor):
    return float(tensor.detach().double().abs().max()) if tensor.numel() else 0.0


def assert_close(got, want, tolerance, what, scale=None):
    """Relative to `scale`, or else to the largest value."""
    assert got.shape == want.shape, what
    gap, scale = _largest(got.double() - want.double()), _largest(want) if scale is None else scale
    assert gap <= tolerance * scale, f"{what} is off by {gap:.2g}, in values up to {scale:.2g}"


def _check_all_are_there(dumps, step, run):
    """Each who trained in the step has dumped it, unless it was lost before the next began."""
    launch = max(event["time"] for event in run.events("start") if event["time"] < step["time"])
    events = run.events("start", "layout", "step", "lost")
    events = events[next(at for at, event in enumerate(events) if event["time"] == launch) :]
    events = list(takewhile(lambda e: e["event"] != "start" or e["time"] == launch, events))
    layout, *steps = (e for e in events if e.get("generation") == step["generation"])
    seated = {worker for seats in layout["seats"] for worker in seats} - {None}
    missing = seated - {dump["worker"] for dump in dumps}
    lost = {e["worker"] for e in events if e["event"] == "lost" and steps[-1] == step}
    assert missing <= lost, f"workers {missing} did not commit step {step['step']}"


def _compare_step(dumps, event, model, optimizer, tolerance):
    expected = {(name, ""): value for name, value in model.state_dict(keep_vars=True).items()}
    counts = {}
    for name, parameter in model.named_parameters():
        for key, value in _states(optimizer).get(parameter, {}).items():
            if isinstance(value, torch.Tensor) and value.dim():
                expected[name, key] = value
            elif key == "step":
                counts[name] = float(value)
    # Where the true gradient is 0, as for a key's bias, all that a moment has is rounding error.
    scales = {key: _largest(value) for key, value in expected.items()}
    floors = {
        kind: 1e-4 * max(s for (_, k), s in scales.items() if k == kind) for _, kind in scales
    }
    scales = {key: max(scale, floors[key[1]] * bool(key[1])) for key, scale in scales.items()}
    seen = {}
    for dump in dumps:
        where = f"step {event['step']}, worker {dump['worker']}"
        assert repr(dump["results"]) == repr(dumps[0]["results"]), where
        assert dump["results"][3] == tuple(event["degrees"]), where
        assert dump["rates"] == _rates(optimizer), where
        assert dump["counts"] == counts, where
        assert {key for key in expected if key[1]} <= dump["tensors"].keys(), where
        for key, (placement, cut, values) in dump["tensors"].items():
            if not any(cut):  # another stage's, or no unit of it is this worker's
                assert not values.size and values.ndim == max(1, len(placement.shape)), where
                continue
            whole, got = expected[key].detach().double(), torch.from_numpy(values)
            index = _positions(placement, cut)
            want = whole if index is None else whole.index_select(placement.dim, index)
            assert_close(got, want, tolerance, f"{key} at {where}", scales[key])
            # All holders of an element have the same bits.
            known = seen.setdefault(key, torch.full_like(whole, torch.nan))
            before = known.clone() if index is None else known.index_select(placement.dim, index)
            assert torch.equal(before.where(~before.isnan(), got), got), f"copies of {key}, {where}"
            known.copy_(got) if index is None else known.index_copy_(placement.dim, index, got)


def _positions(placement, cut):
    """Where a shard's rows or columns lie in the whole, worked out apart from the runtime."""
    if not placement.segments:
        return None
    positions, offset = [], 0
    for segment, units in zip(placement.segments, cut, strict=True):
        size, block, width = segment.space.size, segment.space.block, segment.width
        for unit in ranges.members(units):
            stop = min(size, (unit + 1) * block)
            positions += range(offset + unit * block * width, offset + stop * width)
        offset += size * width
    return torch.tensor(positions, dtype=torch.long)
