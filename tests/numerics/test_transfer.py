"""A resize's transfer among threads, with no processes."""

import copy
import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from ntp.layout.planner import Planner
from ntp.parallel.model import ShardedModel
from ntp.recipe.llama import Llama, Shape
from ntp.state.live.holdings import WEIGHTS, Holdings
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.transfer.reshard import Transfer, transfer_group

CHUNK_BYTES = 1000


class Wire:
    def __init__(self, members, worker, queues):
        self.members, self.rank, self._queues = members, members.index(worker), queues
        self.buffers = {}

    def all_to_all(self, output, input, output_sizes, input_sizes):
        self.buffers[input.untyped_storage().data_ptr()] = input.untyped_storage()
        for peer, run in enumerate(input.split(input_sizes)):
            self._queues[self.rank, peer].put(run.clone())

        def wait():
            for peer, run in enumerate(output.split(output_sizes)):
                run.copy_(self._queues[peer, self.rank].get(timeout=30))

        return SimpleNamespace(wait=wait)


def holdings_of(whole, worker):
    model = ShardedModel(copy.deepcopy(whole), None, (2, 3), torch.device("cpu"))
    model.shard(model.geometry.home_of(worker))
    trainer = ShardedOptimizer(model, torch.optim.AdamW(model.module.parameters()), None, {})
    for entry in model.parameters:
        trainer.set_state(entry, "exp_avg", -entry.tensor.detach())
    return Holdings(trainer)


def test_weights_come_in_time_and_all_state_passes_through_two_chunks():
    whole = Llama(Shape(vocab=60, hidden=24, layers=2, heads=6, kv_heads=2, channels=96))
    workers = {worker: holdings_of(whole, worker) for worker in range(6)}
    geometry = workers[0].model.geometry

    def check(holdings, slots):
        for slot in slots:
            placement, values = slot.entry.placement, whole.get_parameter(slot.entry.name)
            part = placement.extract(values, placement.whole, placement.cut(holdings.model.share))
            assert torch.equal(holdings.tensor(slot), part if slot.key == WEIGHTS else -part)

    def move(holdings, wire, moves):
        transfer = Transfer(holdings, wire, moves, CHUNK_BYTES, lambda: None)
        weights = [slot for slot in holdings.slots() if slot.key == WEIGHTS]
        last = len(holdings.model.regions) - 1
        for region in range(last + 1):
            transfer.require(region)
            check(holdings, [slot for slot in weights if region in slot.entry.regions])
            transfer.prefetch(min(region + 2, last))
        transfer.pace(0.8)
        transfer.finish()
        check(holdings, holdings.slots())
        assert not any(transfer.corrupt.values())
        assert [buffer.nbytes() for buffer in wire.buffers.values()] == [CHUNK_BYTES] * 2
        holdings.filled()

    for live in ((0, 1, 2, 3, 5), (0, 2, 3, 5), range(6)):
        held, planner = {w: workers[w].held for w in live}, Planner(geometry, 4)
        layout = planner.layout({worker: worker for worker in live}, held)
        moves = planner.moves(layout, held)
        members = transfer_group(moves).members
        queues = {(a, b): queue.SimpleQueue() for a in range(6) for b in range(6)}
        for worker in live:
            workers[worker].rearrange(layout.replica_of(worker).share(geometry, worker))
        with ThreadPoolExecutor(len(members)) as pool:
            wires = [Wire(members, worker, queues) for worker in members]
            list(pool.map(move, map(workers.get, members), wires, [moves] * len(members)))
        for worker, holdings in workers.items():
            holdings.reset(holdings.model.share if worker in live else geometry.nothing)


def test_small_stages_share_a_collective():
    whole = Llama(Shape(vocab=60, hidden=24, layers=4, heads=6, kv_heads=2, channels=96))
    holdings = holdings_of(whole, 2)
    geometry, sent = holdings.model.geometry, []
    assert holdings.model.long_regions >= {2, 4, 6, 8}, "the MLPs"
    held, planner = {worker: geometry.home_of(worker) for worker in range(5)}, Planner(geometry, 4)
    moves = planner.moves(planner.layout({worker: worker for worker in held}, held), held)

    def all_to_all(output, input, *sizes):
        sent.append(len(input))
        return SimpleNamespace(wait=lambda: None)

    wire = SimpleNamespace(members=(2, 3, 4), rank=0, all_to_all=all_to_all)
    Transfer(holdings, wire, moves, 32 << 20, lambda: None).finish()
    assert len(sent) == 2 and sent[0] == sent[1] > 0, "the weights, and their moments"
