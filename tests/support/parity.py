"""Trains a case through faults, and holds every worker's state at every step against one process.

The reference is plain PyTorch: one whole model, one batch a step, torch's own clipping.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils.data import default_collate

import ntp
from ntp.control.protocol.messages import RUN, Ready
from ntp.layout import ranges
from ntp.recipe.llama import Llama, Shape
from tests.support.launching import launch, read_events, wait_until

TOLERANCE = 1e-5


def randomized(model, dtype=torch.float64):
    """Zero biases and unit norms would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn(parameter.shape, dtype=torch.float32))
    return model.to(dtype)


def llama(heads=4, kv_heads=2, vocab=67, layers=2, head_dim=4, channels=22, **options):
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
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6), None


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
    micro_batch: int = 2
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

    def train(self, job):
        model = job.parallelize(self.build(), **self.parallelize)
        optimizer, scheduler = self.optimize(model)
        await_gate(job, self.regrown_by)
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
        ):
            self.before_step(model, step.index)
            generation = job._runtime.member.record.generation
            with step:
                for batch in step.batches:
                    loss = self.loss(model, batch, step.index)  # stays alive across a resize
                    step.backward(loss, self.weight(batch))
                if step.index + 1 in self.regrown_by:
                    await_returns(job)
            if step.committed:
                self.before_dump(job, step)
                _dump(job, step, optimizer, generation)
            self.after_step(job, step)
        weights = job.full_state_dict()
        assert (weights is not None) == job.is_leader
        if job.is_leader:
            torch.save(weights, job.run_dir / "weights.pt")

    def run(self, *overrides, setup=None, name="run"):
        stay_out = not self.regrown_by and not any("rejoin" in key for key in overrides)
        rejoin = ["recovery.rejoin_after_s=null"] if stay_out else ["recovery.rejoin_after_s=0"]
        options = {"setup": setup, "name": name, "processes": self.processes}
        return launch(self.train, *rejoin, *overrides, **options)

    def check(self, *overrides, faults, setup=None, tolerance=TOLERANCE):
        run = self.run(*overrides, setup=setup).succeeded(faults)
        self.compare(run, tolerance)
        return run

    def compare(self, run, tolerance=TOLERANCE):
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
        cursor = 0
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
                assert abs(event["loss"] - loss.item()) <= tolerance, f"loss at step {index}"
                assert abs(event["grad_norm"] - norm.item()) <= tolerance, f"norm at step {index}"
                optimizer.step()
                if scheduler is not None:
                    scheduler.step()
            optimizer.zero_grad()
            assert len(dumps[index]) >= max(event["degrees"])
            _compare_step(dumps[index], event, model, optimizer, tolerance)
        weights = torch.load(run.dir / "weights.pt")
        got, want = ({k: v.double() for k, v in w.items()} for w in (weights, model.state_dict()))
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance)

    def reference_loss(self, model, samples, index, run):
        return self.loss(model, default_collate(samples), index)


def await_returns(job):
    """Let the replacements join, and hold this step until the pause for all of them is asked."""
    runtime = job._runtime
    if sum(job.degrees) == job.config.layout.workers:
        return
    gate = job.run_dir / f"gate-{runtime.member.progress.step + 1}"
    gate.touch()

    wait_until(lambda: runtime.client.record.state != RUN, "a lost worker")
    # Any that comes late for the proposal is still admitted, if it is ready before the reports.
    members = {worker for worker, _ in runtime.member.record.members}
    others = [w for w in range(job.config.layout.workers) if w not in members]
    ready = lambda: all((job.run_dir / f"{gate.name}-{w}").exists() for w in others)  # noqa: E731
    wait_until(lambda: runtime.mesh.halted or ready(), "the other lost workers")


def await_gate(job, steps):
    """In a replacement: join only while the others hold the step before one of those."""

    def is_open(step):
        passed = any(job.run_dir.glob(f"state-{step - 1}-*"))
        return (job.run_dir / f"gate-{step}").exists() and not passed

    client = job._runtime.client
    if steps and client.who[1]:
        step = wait_until(lambda: next(filter(is_open, steps), None), "its turn to return")
        send = client.send

        def send_and_tell(message):
            send(message)
            if isinstance(message, Ready):
                client.channel.flush()
                (job.run_dir / f"gate-{step}-{job.worker}").touch()

        client.send = send_and_tell


def _dump(job, step, optimizer, generation):
    holdings = job._runtime.state.holdings
    tensors = {
        (state.entry.name, state.key): (
            state.entry.placement,
            state.cut(holdings.stored),
            _portable(holdings.tensor(state)),
        )
        for state in holdings.states()
    }
    names = {entry.tensor: entry.name for entry in holdings.model.parameters}
    dump = {
        "step": step.index,
        "worker": job.worker,
        "generation": generation,
        "results": (step.loss, step.grad_norm, step.skipped, job.degrees),
        "rates": [float(group["lr"]) for group in optimizer.param_groups],
        "counts": {names[p]: float(s["step"]) for p, s in optimizer.state.items() if "step" in s},
        "tensors": tensors,
    }
    partial = job.run_dir / f"partial-{job.worker}"
    partial.write_bytes(pickle.dumps(dump))
    target = job.run_dir / f"state-{step.index}-{job.worker}"
    restored = any(event["restored"] for event in read_events(job.run_dir, "layout"))
    assert restored or not target.exists(), "a step was applied twice"
    partial.rename(target)


def _portable(tensor):
    return tensor.detach().cpu().double().numpy()


def _compare_step(dumps, event, model, optimizer, tolerance):
    expected = {(name, ""): value for name, value in model.state_dict(keep_vars=True).items()}
    counts = {}
    for name, parameter in model.named_parameters():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor) and value.dim():
                expected[name, key] = value
            elif key == "step":
                counts[name] = float(value)
    seen = {}
    for dump in dumps:
        where = f"step {event['step']}, worker {dump['worker']}"
        assert repr(dump["results"]) == repr(dumps[0]["results"]), where
        assert dump["results"][3] == tuple(event["degrees"]), where
        assert dump["rates"] == [float(group["lr"]) for group in optimizer.param_groups], where
        assert dump["counts"] == counts, where
        assert {key for key in expected if key[1]} <= dump["tensors"].keys(), where
        for key, (placement, cut, values) in dump["tensors"].items():
            whole, got = expected[key].detach().double(), torch.from_numpy(values)
            index = _positions(placement, cut)
            want = whole if index is None else whole.index_select(placement.dim, index)
            assert got.shape == want.shape, f"{key} at {where}"
            gap = (got - want).abs().max() if got.numel() else 0
            assert gap <= tolerance, f"{key} at {where}"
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
