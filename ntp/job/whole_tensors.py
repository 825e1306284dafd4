"""The part of a step's *prepare* that updates whole tensors, for optimizers that need them.

The clipping factor enters their state, so the workers first add up the norm, as the vote will. Then
each group that keeps a tensor's state computes its update. Those that keep none learn what keys and
counts it has, which are alike in all workers.
"""

import torch
from torch import Tensor

from ntp.comm.mesh import Mesh
from ntp.control.protocol.messages import Totals
from ntp.errors import UsageError
from ntp.job.generation import Generation
from ntp.job.scaling import gradient_scale
from ntp.layout.layout import Layout
from ntp.parallel.plans.registry import Entry
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.live.states import Update
from ntp.state.transfer.owners import share_forms, update_whole


def prepare_whole_tensors(
    optimizer: ShardedOptimizer,
    generation: Generation,
    layout: Layout,
    mesh: Mesh,
    own: Totals,
    clip: float | None,
) -> None:
    """All who train call it. `own` is this worker's ballot."""
    model, group, host = optimizer.model, generation.group, generation.host_group

    def add_up(tensor: Tensor) -> None:
        host.sum_to_first(tensor)
        if (firsts := generation.firsts_group) is not None:
            firsts.all_reduce(tensor).wait()
        host.broadcast(tensor, host.members[0]).wait()

    numbers = [own.garbled, own.squared_norm, own.weight, *map(int, own.used)]
    add_up(sums := torch.tensor(numbers, dtype=torch.float64, device="cpu"))
    garbled, squared_norm, weight, *counts = sums.tolist()
    if garbled or not (scale := gradient_scale(squared_norm, weight, clip)):
        return
    used = "".join("1" if count else "0" for count in counts)
    gradients = {x.entry: x for x in generation.sync.gradients(scale, used)}
    entries = [e for e in model.parameters if e in gradients and optimizer.needs_whole(e.tensor)]
    copies, keepers = layout.copies((model.stage,)), layout.keepers(model.stage)
    place = copies.index(group)

    def keepers_of(entry: Entry) -> list[int]:
        return list(keepers.get(model.block_of(entry), range(len(copies))))

    kept = [entry for entry in entries if model.holds(entry) and place in keepers_of(entry)]
    shares = [group.share(model.geometry, worker) for worker in group.workers]
    found = update_whole(
        optimizer,
        [gradients[entry] for entry in kept],
        shares,
        generation.tensor_group,
        lambda tensor: host.all_reduce(tensor).wait(),
    )
    updates = dict(zip(kept, found, strict=True))
    if entries and (model.spans.stages > 1 or group.keeps is not None):
        first = [e for e in kept if host.rank == 0 and keepers_of(e)[0] == place]
        forms = {e: updates[e].form for e in first if model.span_of(e)[-1] == model.stage}
        shared = share_forms(list(map(forms.get, entries)), add_up, model.device)
        updates = {e: Update(form, {}) for e, form in zip(entries, shared, strict=True)} | updates
    for entry, update in updates.items():
        for key in update.form["others"]:
            optimizer.states.home_of(entry)
            if group.keeps is not None:
                raise UsageError(
                    f"The optimizer's {key} is not shaped as {entry.name}, so layout.state_copies "
                    "cannot deal it out. Leave that null."
                )
    mesh.check_results()
    optimizer.updates = updates
