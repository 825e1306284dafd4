"""One group's forward and backward pass against the whole model's, with no job around it.

Each worker is a thread, and one runs at a time, with its own random stream.
"""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.families import from_transformers
from tests.support.parity import STOCK_TOLERANCE, TOLERANCE, assert_close

CPU = torch.device("cpu")


class Member:
    """Of a group of threads. `sent` has the kind and the count of elements of each collective."""

    def __init__(self, rank, slots, barrier, turn):
        self.rank, self.size, self.sent = rank, len(slots), []
        self._slots, self._barrier, self._turn = slots, barrier, turn

    def exchange(self, kind, value):
        self._slots[self.rank], state = (kind, value), torch.get_rng_state()
        self._turn.release()
        try:
            self._barrier.wait()
            found = list(self._slots)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        torch.set_rng_state(state)
        assert {other for other, _ in found} == {kind}, "the workers' collectives differ"
        return [value for _, value in found]

    def all_reduce(self, tensor):
        self.sent.append(("all_reduce", tensor.numel()))
        tensor.copy_(torch.stack(self.exchange("all_reduce", tensor.clone())).sum(0))
        return self

    def all_to_all(self, output, input, output_sizes, input_sizes):
        self.sent.append(("all_to_all", input.numel()))
        runs = [x[self.rank] for x in self.exchange("all_to_all", input.clone().split(input_sizes))]
        assert list(map(len, runs)) == output_sizes
        output.copy_(torch.cat(runs))
        return self

    def wait(self):
        pass


class Lone:
    """A worker whose peers are not there, for what it saves. All that it receives is zeros."""

    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def all_reduce(self, tensor):
        return self

    def all_to_all(self, output, *_):
        output.zero_()
        return self

    def wait(self):
        pass


class AutogradOnly:
    def takes(self, weight):
        return False


def sharded(whole, degree, plan=None, **options):
    models = []
    for worker in range(degree):
        model = ShardedModel(copy.deepcopy(whole), plan, Grid(1, degree), CPU, **options)
        model.shard(model.geometry.built_by(worker).weights)
        models.append(model)
    return models


def run_together(models, work):
    """Calls `work(model, member)` in each worker. Returns the results, or raises an error."""
    slots, turn = [None] * len(models), threading.Lock()
    barrier, errors = threading.Barrier(len(models), timeout=60), []

    def one(rank):
        member = Member(rank, slots, barrier, turn)
        with turn:
            torch.manual_seed(0)
            try:
                with models[rank].context.bound(member):
                    result = work(models[rank], member)
                member.exchange("the end", None)
                return result
            except BaseException as error:
                errors.append(error)
                barrier.abort()

    with ThreadPoolExecutor(len(models)) as pool:
        results = list(pool.map(one, range(len(models))))
    if errors:
        raise errors[0]
    return results


def backward(model, loss):
    model.context.check_whole(loss)
    with model.context.products.into(AutogradOnly()):
        loss.backward()
    return loss.detach()


def summed_gradients(models):
    """As the gradient sync adds them up."""
    totals = {}
    for rank, model in enumerate(models):
        for entry in model.parameters:
            if entry.tensor.grad is not None and not (rank and entry.whole_gradient):
                placement = entry.placement
                total = totals.setdefault(entry.name, torch.zeros(placement.shape).double())
                cut = placement.cut(model.share)
                for into, part in placement.views(total, placement.whole, entry.tensor.grad, cut):
                    into += part
    return totals


def check(whole, loss_of, degree, plan=None, tolerance=None, **options):
    """Returns the workers' models, and their groups."""
    models = sharded(whole, degree, plan, **options)

    def work(model, member):
        return backward(model, loss_of(model.module)), member

    losses, members = zip(*run_together(models, work), strict=True)
    whole.zero_grad()
    (expected := loss_of(whole)).backward()
    stock = any(map(from_transformers, whole.modules()))
    tolerance = tolerance or (STOCK_TOLERANCE if stock else TOLERANCE)
    for loss in losses:
        assert_close(loss, expected.detach(), tolerance, "the loss")
    wanted = {name: p.grad for name, p in whole.named_parameters() if p.grad is not None}
    scale, totals = max(float(x.abs().max()) for x in wanted.values()), summed_gradients(models)
    assert totals.keys() == wanted.keys()
    for name, gradient in wanted.items():
        own = max(float(gradient.abs().max()), 1e-2 * scale)  # some are 0 but for rounding
        assert_close(totals[name], gradient, tolerance, name, own)
    return models, members
