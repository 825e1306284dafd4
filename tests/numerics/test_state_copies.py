"""With optimizer state in only some replicas, a job trains exactly as one plain process would."""

import pickle
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import torch

import ntp
from ntp.cli import operate
from ntp.comm.group import Group
from ntp.config.settings import STEP_PHASES
from ntp.layout import loss_chunks, ranges
from tests.support import families, nccl_rules, order
from tests.support.launching import inject, launch, restores, shape, wait_until
from tests.support.parity import Case, llama, own, tokens

soak = pytest.mark.soak
SMALL_PIECES = ["sync.bucket_bytes=500", "reshard.chunk_bytes=1500", "layout.min_tp=1"]
TWO, UNSAVED = "layout.state_copies=2", ["snapshot.every=0", "checkpoint.every=0"]


def checked(case, *settings, faults):
    run = case.check(*SMALL_PIECES, *settings, faults=faults, setup=order.install)
    order.assert_one_order()
    return run


def copies(run, step):
    """The counts of workers that hold each unit of the MLPs' first moments."""
    holders = defaultdict(Counter)
    for path in run.dir.glob(f"state-{step}-*"):
        for (name, key), (_, cut, _) in pickle.loads(path.read_bytes())["tensors"].items():
            if key == "exp_avg" and "down_proj.weight" in name:
                holders[name].update(ranges.members(cut[0]))
    return {count for units in holders.values() for count in units.values()}


def test_a_kill_before_the_new_weights_arrive_and_a_return(monkeypatch):
    def checked_broadcast(group, tensor, source):
        """An abort may leave garbage in any buffer, so a keeper's weights must be in none."""
        if group.key.lane == "side" and source == own.worker:
            assert tensor.data_ptr() not in {p.data_ptr() for p in own.model.parameters()}
        return broadcast(group, tensor, source)

    broadcast = Group.broadcast
    monkeypatch.setattr(Group, "broadcast", checked_broadcast)
    case = Case(llama(6, 2, layers=2), steps=4, micro_batch=1, regrown_by=(3,))
    faults = inject((2, 1, "refresh"))
    run = checked(case, *shape(3, 2), TWO, *UNSAVED, "audit.every=1", faults, faults=1)
    assert run.degrees == [(2, 2, 2), (2, 1, 2), (2, 2, 2)] and not restores(run)
    assert [copies(run, step) for step in range(4)] == [{2}] * 4


@soak
@pytest.mark.parametrize("seed", range(60))
def test_seeded_layouts_and_kills(seed):
    draw = random.Random(seed)
    replicas, tp, stages = draw.choice([(3, 2, 1), (3, 3, 1), (4, 2, 1), (3, 2, 2), (4, 1, 2)])
    workers = replicas * tp * stages
    victims = draw.sample(range(workers), 3)
    phases = [*STEP_PHASES, "refresh", "transfer", "groups"]
    kills = [(worker, 1 + draw.randrange(3), draw.choice(phases)) for worker in victims]
    kills[0] = victims[0], 1, draw.choice(STEP_PHASES)
    case = Case(
        llama(6, draw.choice([1, 2, 6]), layers=2, checkpointing=seed % 2),
        steps=6,
        global_batch=draw.randint(replicas, 9),
        micro_batch=draw.randint(1, 2),
        by_run=draw.random() < 0.5,
    )
    speeds = [draw.choice([1] * 8 + [0.5]) for _ in range(workers)] if seed % 3 == 0 else []
    settings = [
        *(*shape(replicas, tp, stages), inject(*kills), "snapshot.every=1", "audit.every=1"),
        f"layout.state_copies={draw.choice([1, 2, 2, 2, 3])}",
        f"reshard.mode={draw.choice(['overlapped', 'overlapped', 'blocking'])}",
        f"recovery.rejoin_after_s={draw.choice([0, 0, 'null']) if tp > 1 else 0}",
        f"layout.speeds={speeds}",
    ]
    run = case.run(*SMALL_PIECES, *settings, setup=order.install)
    assert run.code == 0 and run.events("fault") and not run.events("corruption"), run.output
    case.compare(run)
    order.assert_one_order()


@soak
def test_a_second_kill_before_the_copy_is_rebuilt_under_nccl_rules():
    """Replica 0 goes, and its state's other keepers are all that is left of it."""
    case = Case(llama(4, 2, layers=2), steps=3, global_batch=4, micro_batch=1)
    faults = inject((0, 1, "optimizer"), (1, 2, "transfer"))
    settings = [*shape(3, 2), TWO, *UNSAVED, *nccl_rules.STRICT, faults]
    run = case.check(*settings, faults=2, setup=nccl_rules.install)
    assert run.degrees[-1] == (0, 2, 2) and not restores(run)
    nccl_rules.assert_obeyed()


@soak
@pytest.mark.parametrize("nccl", [False, True], ids=["gloo", "NCCL's rules"])
def test_every_keeper_lacks_the_same_column(nccl):
    case = Case(llama(6, 2, layers=2), steps=5, global_batch=3, micro_batch=1)
    faults = inject((1, 0, "optimizer"), (4, 2, "refresh"), (7, 3, "refresh"))
    settings = [*SMALL_PIECES, *shape(3, 3), TWO, "audit.every=1", faults]
    if nccl:
        run = case.check(*settings, *nccl_rules.STRICT, faults=3, setup=nccl_rules.install)
        nccl_rules.assert_obeyed()
    else:
        run = checked(case, *settings, faults=3)
    assert run.degrees[-1] == (2, 2, 2) and not restores(run)


def test_one_copy_is_lost_to_a_snapshot_and_checkpoints_load_under_any_setting():
    one = [*shape(2, 1), "layout.state_copies=1", "snapshot.every=1", inject((1, 1, "backward"))]
    for steps, settings in enumerate([one, [*shape(3, 1), TWO], shape(1, 2)], 2):
        case = Case(llama(layers=2), steps=steps)
        run = case.run(*settings, "checkpoint.every=9").succeeded(1)
    assert [kind for kind, _ in restores(run)] == ["snapshot", "checkpoint", "checkpoint"]
    case.compare(run)


@soak
def test_a_drain_hands_over_the_only_copy():
    def drain(job, step):
        if job.worker == 0 and step.index == 0:
            operate.request(job.run_dir, 2, drain=True)
            wait_until(lambda: job._runtime.client.record.state != "run", "the pause")

    case = Case(llama(layers=2), steps=4, micro_batch=1, after_step=drain)
    run = checked(case, *shape(3, 1), "layout.state_copies=1", *UNSAVED, faults=0)
    assert run.degrees[-1] == (1, 1, 0) and copies(run, 3) == {1}


@soak
def test_lora_and_a_thawed_layer_through_a_kill():
    def build():
        return families.randomized(families.with_lora(base(), ["q_proj", "down_proj"]))

    def thaw(model, index):
        for name, parameter in model.named_parameters():
            if "layers.1.mlp.up_proj" in name:
                parameter.requires_grad_(index in (1, 2))

    base = families.builder("llama", num_hidden_layers=2)
    case = Case(build, steps=5, micro_batch=1, before_step=thaw)
    checked(case, *shape(3, 2), TWO, *UNSAVED, inject((3, 3, "refresh")), faults=1)


def test_bf16_has_the_bits_of_all_copies_and_an_evaluation_waits_for_the_weights():
    """Two replicas add in the same order either way."""

    def evaluate(job, step):
        value = job.evaluate(lambda batch: own.model(**batch).loss, tokens(4), micro_batch=2)
        (job.run_dir / f"value-{step.index}-{job.worker}").write_text(repr(value))

    build = llama(layers=2, dtype=torch.bfloat16)
    case = Case(build, steps=2, clip=None, after_step=evaluate)
    runs = [
        case.run(*shape(2, 1), f"layout.state_copies={n}", name=f"run-{n}").succeeded()
        for n in (1, 2)
    ]
    one, two = (torch.load(run.dir / "weights.pt") for run in runs)
    torch.testing.assert_close(one, two, rtol=0, atol=0)
    one, two = ([path.read_text() for path in sorted(run.dir.glob("value-*"))] for run in runs)
    assert one == two and len(set(one)) == 2


def test_the_audit_compares_the_two_copies_of_the_state():
    def flip(job, step):
        if job.worker == 0 and step.index == 0 and not (job.run_dir / "flipped").exists():
            holdings = job._runtime.state.holdings
            kept = (x for x in holdings.states() if x.key and x.entry.placement.segments)
            next(filter(torch.numel, map(holdings.tensor, kept))).view(-1)[0] += 1
            (job.run_dir / "flipped").touch()

    case = Case(llama(layers=2), steps=3, after_step=flip)
    run = case.check(*shape(3, 1), TWO, "audit.every=1", "snapshot.every=1", faults=0)
    ((first, _),) = [event["suspects"] for event in run.events("corruption")]
    assert first == 0 and restores(run)


def test_a_schedule_free_optimizer_is_refused():
    class Free(torch.optim.SGD):
        def eval(self):
            pass

        train = eval

    case = Case(optimize=lambda model: (Free(model.parameters()), None))
    case.run(*shape(2, 1), "layout.state_copies=1").refused("eval() and train()", "state_copies")


def test_stale_weights_cannot_be_used_unnoticed():
    def train(job):
        model = job.parallelize(llama(layers=2)())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in job.steps(tokens(), optimizer, count=9, global_batch=2, micro_batch=1):
            with step:
                step.run(lambda batch: model(**batch).loss)
            break
        assert any(parameter.isnan().any() for parameter in model.parameters())
        model.lm_head.weight.data.mul_(2)
        job.full_state_dict()

    launch(train, *shape(2, 1), "layout.state_copies=1").refused("not every replica had")


def merge(job, model):
    first, second = (layer.mlp.up_proj.weight.data for layer in model.model.layers)
    first.add_(second)


def back_up_and_restore(job, model):
    kept = [parameter.data.clone() for parameter in model.parameters()]
    job.evaluate(lambda batch: model(**batch).loss, tokens(2), micro_batch=1)
    for parameter, values in zip(model.parameters(), kept, strict=True):
        parameter.data.copy_(values)


def clamp_in_a_hook(job, model):
    def clamp(layer, _):
        layer.self_attn.q_proj.weight.data.clamp_(-0.01, 0.01)
        layer.mlp.up_proj.weight.data.clamp_(-0.01, 0.01)

    for layer in model.model.layers:
        layer.register_forward_pre_hook(clamp)


@pytest.mark.parametrize(
    ("change", "audit", "words"),
    [
        (merge, 1, "has a NaN"),
        (back_up_and_restore, 0, "has a NaN"),
        (clamp_in_a_hook, 0, "as by a pre-hook"),
    ],
)
def test_changes_that_other_replicas_would_miss_are_refused(change, audit, words):
    def train(job):
        model = job.parallelize(llama(layers=2)())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in job.steps(tokens(), optimizer, count=3, global_batch=2, micro_batch=1):
            with step:
                step.run(lambda batch: model(**batch).loss)
            if step.index == 0:
                change(job, model)

    run = launch(train, *shape(2, 1), "layout.state_copies=1", f"audit.every={audit}")
    run.refused(words, "layout.state_copies")
    assert [event["step"] for event in run.events("step")] == [0]


@pytest.mark.parametrize("settings", [[TWO], pytest.param([], marks=soak)], ids=["two", "all"])
def test_gradients_summed_in_bf16_leave_all_copies_alike(settings):
    case = Case(llama(4, 1), steps=2, optimize=lambda m: (torch.optim.SGD(m.parameters()), None))
    more = ["sync.bf16=true", "audit.every=1", inject((1, 0, "optimizer"))]
    run = case.run(*SMALL_PIECES, *shape(3, 2), *settings, *more).succeeded(1)
    with pytest.raises(AssertionError, match="grad_norm at step 0"):
        case.compare(run)
    replace(case, tolerance=2**-7).compare(run)  # bf16's own precision


@pytest.mark.parametrize(
    "phase", ["refresh", *(pytest.param(x, marks=soak) for x in (*STEP_PHASES, "handover"))]
)
def test_with_stages_split_tokens_chunks_and_recomputation(phase, monkeypatch):
    def loss(model, batch, step):
        with ntp.selective_recomputation():
            return model(**batch).loss

    monkeypatch.setattr(loss_chunks, "LEAST_TOKENS", 4)
    case = Case(llama(layers=2), loss=loss, steps=3, micro_batch=2, by_run=phase != "sync")
    settings = [TWO, "layout.sequence_parallel=true", "audit.every=1", inject((6, 1, phase))]
    run = checked(case, *shape(3, 2, 2), *settings, faults=1)
    assert run.stage_degrees[-1] == ((2, 2), (2, 1), (2, 2)) and not restores(run)
