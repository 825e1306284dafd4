"""The static loop as a torchrun worker, which resumes from torch.distributed.checkpoint."""

import ctypes
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from benchmarks.baselines.static import StaticLoop
from benchmarks.harness.workload import Marks, Workload
from ntp.recipe.llama import Llama


def work(load: Workload, folder: Path) -> None:
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: it ends with torchrun
    worker = int(os.environ["RANK"])
    saved = sorted(int(path.parent.name) for path in folder.glob("*/.metadata"))
    with torch.device("meta" if saved else "cpu"):
        model = load.model()
    torch.optim.AdamW([torch.zeros(())])  # its imports too are done while the device is out
    if (folder / "kills").exists():
        kill = json.loads((folder / "kills").read_text().splitlines()[-1])
        time.sleep(max(0.0, kill["time"] + load.out_s - time.monotonic()))
    # The agent's store keeps the keys of earlier tries.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=worker, world_size=load.workers)
    loop, savers, saving = StaticLoop(model, load.tp, load.sample_s), dist.new_group(), None
    first = saved[-1] if saved else 0
    if saved:
        for p in model.parameters():
            moments = {"exp_avg": torch.empty_like(p), "exp_avg_sq": torch.empty_like(p)}
            loop.optimizer.state[p] = {"step": torch.zeros(()), **moments}
        dcp.load(_state(model, loop), checkpoint_id=folder / str(first))
    marks = Marks(folder, worker, model)
    for step in range(first, load.steps):
        marks.begin()
        loss = loop.step(load.batches(step, worker // load.tp))
        marks.commit(step, loss, load.global_batch, whole=True)
        if (step + 1) % load.checkpoint_every == 0:
            if saving is not None:
                saving.result()
                if worker == 0:
                    shutil.rmtree(folder / str(step + 1 - 2 * load.checkpoint_every), True)
            place = folder / str(step + 1)
            saving = dcp.async_save(_state(model, loop), checkpoint_id=place, process_group=savers)


def _state(model: Llama, loop: StaticLoop) -> dict[str, Any]:
    """Named by column, so that the replicas' copies are written once."""
    own = {name: {"": p.data, **loop.optimizer.state[p]} for name, p in model.named_parameters()}
    return {str(loop.group.rank()): own}


if __name__ == "__main__":
    work(Workload.loads(sys.argv[1]), Path(sys.argv[2]))
