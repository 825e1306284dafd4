"""A resize's transfer among threads, with no processes."""

import copy
import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from ntp.layout.grid import Grid
from ntp.layout.planner import Planner
from ntp.layout.units import OPTIMIZER, PARTS, WEIGHTS, Holding
from ntp.parallel.model import ShardedModel
from ntp.recipe.llama import Llama, Shape
from ntp.state.live.holdings import Holdings
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.transfer.reshard import Transfer, transfer_group

CHUNK_BYTES = 1000
CPU = torch.device("cpu")


class Wire:
    def __init__(self, members, worker, queues):
        self.members, self.rank, self._queues = members, members.index(worker), queues
        self.buffers, self.device = {}, CPU

    def all_to_all(self, output, input, output_sizes, input_sizes):
        self.buffers[input.untyped_storage().data_ptr()] = input.untyped_storage()
        for peer, run in enumerate(input.split(input_sizes)):
            self._queues[self.rank, peer].put(run.clone())

        def wait():
            for peer, run in enumerate(output.split(output_sizes)):
                run.copy_(self._queues[peer, self.rank].get(timeout=30))

        return SimpleNamespace(wait=wait)


def holdings_of(whole, worker):
    model = ShardedModel(copy.deepcopy(whole), None, Grid(2, 3), torch.device("cpu"))
    model.shard(model.geometry.built_by(worker).weights)
    optimizer = ShardedOptimizer(model, torch.optim.AdamW(model.module.parameters()), None, {})
    for entry in model.parameters:
        optimizer.states.set(entry, "exp_avg", -entry.tensor.detach())
    return Holdings(optimizer)


def test_weights_come_in_time_and_all_state_passes_through_two_chunks():
    whole = Llama(Shape(vocab=60, hidden=24, layers=2, heads=6, kv_heads=2, channels=96))
    workers = {worker: holdings_of(whole, worker) for worker in range(6)}
    geometry, first_time = workers[0].model.geometry, iter([True])

    def check(holdings, states):
        for state in states:
            placement, values = state.entry.placement, whole.get_parameter(state.entry.name)
            part = placement.extract(values, placement.whole, state.cut(holdings.stored))
            assert torch.equal(holdings.tensor(state), part if state.part == WEIGHTS else -part)

    def move(holdings, wire, moves):
        transfer = Transfer(holdings, wire, moves, CHUNK_BYTES, lambda: None)
        weights = [state for state in holdings.states() if state.part == WEIGHTS]
        last = len(holdings.model.regions) - 1
        for region in range(last + 1):
            transfer.require(region)
            check(holdings, [state for state in weights if region in state.entry.regions])
            transfer.prefetch(min(region + 2, last))
        transfer.pace(0.8)
        transfer.finish()
        check(holdings, holdings.states())
        assert not any(transfer.corrupt.values())
        assert [buffer.nbytes() for buffer in wire.buffers.values()] == [CHUNK_BYTES] * 2
        holdings.filled()

    for live in ((0, 1, 2, 3, 5), (0, 2, 3, 5), range(6), range(6)):
        held, planner = {w: workers[w].held for w in live}, Planner(geometry, 4)
        layout = planner.layout({w: geometry.grid.seats[w] for w in live}, held)
        moves = planner.moves(layout, held)
        members = transfer_group(moves).members
        queues = {(a, b): queue.SimpleQueue() for a in range(6) for b in range(6)}
        for worker in live:
            workers[worker].rearrange(layout.holding(geometry, worker))
        with ThreadPoolExecutor(len(members)) as pool:
            wires = [Wire(members, worker, queues) for worker in members]
            list(pool.map(move, map(workers.get, members), wires, [moves] * len(members)))
        for worker, holdings in workers.items():
            holdings.reset(holdings.stored if worker in live else geometry.empty)
        if len(live) == 6 and next(first_time, False):  # the last round moves optimizer state alone
            weights_alone = Holding(workers[1].stored.weights, geometry.nothing)
            workers[1].rearrange(weights_alone)
            workers[1].settle()
            sizes = dict.fromkeys(PARTS, 0)
            for state in workers[1].states():
                sizes[state.part] += workers[1].tensor(state).numel()
            assert sizes[WEIGHTS] > sizes[OPTIMIZER] == 0
    assert {move.parts for move in moves} == {(OPTIMIZER,)}


def test_small_stages_share_a_collective():
    whole = Llama(Shape(vocab=60, hidden=24, layers=4, heads=6, kv_heads=2, channels=96))
    holdings = holdings_of(whole, 2)
    geometry, sent = holdings.model.geometry, []
    assert holdings.model.long_regions >= {2, 4, 6, 8}, "the MLPs"
    held, planner = {worker: geometry.built_by(worker) for worker in range(5)}, Planner(geometry, 4)
    moves = planner.moves(planner.layout({w: geometry.grid.seats[w] for w in held}, held), held)

    def all_to_all(output, input, *sizes):
        sent.append(len(input))
        return SimpleNamespace(wait=lambda: None)

    wire = SimpleNamespace(device=CPU, members=(2, 3, 4), rank=0, all_to_all=all_to_all)
    Transfer(holdings, wire, moves, 32 << 20, lambda: None).finish()
    assert len(sent) == 2 and sent[0] == sent[1] > 0, "the weights, and their moments"
