"""With sequence parallelism, a job trains through faults exactly as one unsharded process would."""

import gc
import random

import pytest
import torch
from torch.utils.data import default_collate

from ntp.config.settings import STEP_PHASES
from ntp.job.handover import Handover
from ntp.parallel.layers.split import Split
from ntp.parallel.sequence.regather import Regathered
from tests.support import families, nccl_rules, order, strict_device
from tests.support.launching import command, inject, shape
from tests.support.parity import Case, llama, own, tokens

soak = pytest.mark.soak
SPLIT = ["layout.sequence_parallel=true", "sync.bucket_bytes=500", "layout.min_tp=1"]
# From 8 tokens down to 2, which is fewer than a group has workers.
RAGGED = [
    dict.fromkeys(sample, sample["input_ids"][: 8 - 3 * (i % 3)])
    for i, sample in enumerate(tokens())
]


def checked(case, *settings, faults, setup=order.install):
    run = case.check(*SPLIT, *settings, faults=faults, setup=setup)
    order.assert_one_order()
    return run


@soak
def test_a_shrink_and_a_return_with_an_evaluation_between():
    def evaluate(job, step):
        if step.committed and step.index == 1:
            value = job.evaluate(lambda x: own.model(**x).loss, tokens(5), micro_batch=2)
            if weights := job.full_state_dict():
                torch.save((value, weights), job.run_dir / "evaluated.pt")

    options = {"steps": 4, "micro_batch": 1, "regrown_by": (3,), "after_step": evaluate}
    case = families.SameMicroBatches(llama(), RAGGED, global_batch=4, **options)
    run = checked(case, *shape(2, 3), inject((1, 1, "backward")), faults=1)
    assert run.degrees == [(3, 3), (2, 3), (3, 3)]
    value, weights = torch.load(run.dir / "evaluated.pt")
    (model := case.build()).load_state_dict(weights)
    assert value == pytest.approx(model(**default_collate(tokens(5))).loss.item(), rel=1e-11)


@pytest.mark.parametrize("by_run", [pytest.param(False, marks=soak), True], ids=["loop", "run"])
def test_stages_of_unequal_degrees_hand_over_only_their_rows(by_run):
    def setup():
        def receive(handover):
            before = handover._own.issued
            note, tensors = original(handover)
            assert handover._own.issued == before and all(type(x) is Split for x in tensors)
            return note, tensors

        original, Handover.receive = Handover.receive, receive
        order.install()

    options = {"steps": 2, "global_batch": 3, "micro_batch": 1, "by_run": by_run}
    case = families.SameMicroBatches(llama(layers=2, checkpointing=by_run), RAGGED, **options)
    settings = [*shape(1, 3, 2), "snapshot.every=1", inject((4, 1, "handover"))]
    run = checked(case, *settings, faults=1, setup=setup)
    assert run.stage_degrees == [((3, 3),), ((3, 2),)]


@soak
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_load_balancing_loss_over_stages(reentrant):
    def build():
        model = base()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "use_cache": False}
    base = families.builder("mixtral", num_hidden_layers=3, **options)
    options = {"steps": 2, "micro_batch": 1, "global_batch": 3, "by_run": True}
    checked(families.SameMicroBatches(build, RAGGED, **options), *shape(1, 2, 3), faults=0)


@soak
@pytest.mark.parametrize("family", families.OPTIONS)
def test_every_family_through_a_kill(family):
    build = families.builder(family, num_hidden_layers=2)
    checked(Case(build, steps=3, regrown_by=(2,)), *shape(2, 2, 2), inject((5, 1)), faults=1)


@soak
def test_lora_with_a_frozen_first_stage():
    def build():
        model = families.with_lora(base(), ["q_proj", "down_proj"], layers_to_transform=[1])
        return families.randomized(model)

    base = families.builder("llama", num_hidden_layers=2)
    checked(Case(build, steps=3, micro_batch=1), *shape(2, 2, 2), inject((2, 1)), faults=1)


@soak
@pytest.mark.parametrize("seed", range(12))
def test_seeded_layouts_and_kills(seed):
    draw = random.Random(seed)
    replicas, tp, stages = draw.choice([(2, 4, 1), (2, 3, 2), (2, 2, 3), (3, 3, 1), (2, 7, 1)])
    victims = draw.sample(range(replicas * tp * stages), 3)
    kills = [(worker, 1 + draw.randrange(2), draw.choice(STEP_PHASES)) for worker in victims]
    build = llama(6, draw.choice([1, 2, 6]), layers=stages + 1, checkpointing=seed % 2)
    options = {"steps": 5, "global_batch": draw.randint(replicas, 9), "by_run": draw.random() < 0.5}
    case = families.SameMicroBatches(build, RAGGED, micro_batch=1, **options)
    settings = [*SPLIT, *shape(replicas, tp, stages), inject(*kills), "snapshot.every=1"]
    run = case.run(*settings, "recovery.rejoin_after_s=0", setup=order.install)
    assert run.code == 0 and run.events("fault"), run.output
    case.compare(run)
    order.assert_one_order()


@soak
@pytest.mark.parametrize(("family", "what"), [("llama", "layers"), ("gpt2", "model")])
def test_compiled(family, what):
    def loss(model, batch, step):
        if hasattr(own, "job") and not hasattr(model, "compiled"):  # and not the reference
            model.compiled = True
            for module in model.model.layers if what == "layers" else [model]:
                module.compile(backend="aot_eager")
        return model(**batch).loss

    build = families.builder(family, num_hidden_layers=2)
    Case(build, loss=loss, steps=2, processes=True).check(*SPLIT, *shape(1, 2), faults=0)


def test_real_processes_under_nccl_rules_read_the_device_once_a_step():
    """But for a worker's first pass, which probes the layers."""

    def check_reads(job, step):
        assert step.index != 1 or len(strict_device.reads) == 1

    clear = {"before_step": lambda *_: strict_device.reads.clear(), "before_dump": check_reads}
    case = Case(steps=4, global_batch=2, processes=True, **clear)
    settings = [*SPLIT, *shape(1, 2), *nccl_rules.STRICT, inject((1, 3, "backward"))]
    settings.append("snapshot.every=3")
    assert case.check(*settings, faults=1, setup=nccl_rules.install).degrees == [(2,), (1,)]
    nccl_rules.assert_obeyed()


@soak
def test_the_trainer_with_every_saving():
    sizes = ["model.dtype=float64", "train.steps=3", "model.selective_recomputation=true"]
    settings = ["run.dir=run", "run.device=cpu", *SPLIT, *shape(1, 2), *sizes, "train.verify=true"]
    assert (
        "differ from one plain process"
        in command("-m", "ntp", "train", *settings).succeeded().output
    )


def test_a_penalty_on_a_norm_is_refused_before_the_first_update():
    def penalized(model, batch, step):
        return model(**batch).loss + model.model.norm.weight.square().sum()

    run = Case(loss=penalized).run(*SPLIT, *shape(1, 2))
    run.refused("model.norm.weight is used outside its layer")
    assert run.events("step") == []


@soak
def test_a_collective_that_was_cut_short_keeps_nothing_alive():
    """It holds the thread's saved-tensor hooks, which lead back to its group."""

    def nothing_is_left(job, step):
        gc.collect()
        assert step.index < 3 or not [x for x in gc.get_objects() if type(x) is Regathered]

    case = Case(llama(layers=2), steps=4, after_step=nothing_is_left, processes=True)
    checked(case, *shape(2, 2), inject((1, 1, "forward")), faults=1)
