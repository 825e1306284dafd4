"""The static loop under torchft, whose quorum drops a whole replica and heals it on its return."""

import importlib
import logging
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from benchmarks.baselines.static import Split, clip
from benchmarks.harness.sandbox import tune_worker
from benchmarks.harness.workload import LR, Marks, Workload
from ntp.launcher.child import Child

# Its pins conflict with wandb's, so `make bench` installs it apart.
HOME = Path(sys.prefix) / "peers"


@dataclass(frozen=True)
class Timeouts:
    """torchft's defaults, and torchrun's interval for looking at its workers."""

    heartbeat_ms: int = 100
    silence_ms: int = 5000
    tick_ms: int = 100
    join_ms: int = 100
    monitor_s: float = 0.1


TUNED = Timeouts(heartbeat_ms=20, silence_ms=100, tick_ms=10, join_ms=10, monitor_s=0.01)


def launch(load: Workload, folder: Path, timeouts: Timeouts) -> None:
    """Does what one torchrun a replica would, but by fork, which spares torchft the imports."""
    sys.path.insert(0, str(HOME))
    for name in [n for n in sys.modules if n.startswith(("opentelemetry", "google"))]:
        del sys.modules[name]
    importlib.import_module("torchft")
    logging.disable(logging.ERROR)
    Child(lambda: _lighthouse(folder, timeouts))
    model, replicas, due = load.model(), {}, dict.fromkeys(range(load.replicas), 0.0)
    while True:
        for replica in [r for r, at in due.items() if at <= time.monotonic()]:
            meeting = folder / f"meeting-{replica}-{due.pop(replica)}"
            replicas[replica] = [
                Child(lambda w=w, m=meeting: _work(load, folder, timeouts, model, w, m))
                for w in range(replica * load.tp, (replica + 1) * load.tp)
            ]
        time.sleep(timeouts.monitor_s)
        for replica, children in list(replicas.items()):
            if any(child.poll() is not None for child in children):
                if not (folder / "kills").exists():
                    raise RuntimeError("a worker ended by itself")
                due[replica] = time.monotonic() + load.out_s
                for child in children:
                    child.kill()
                for child in replicas.pop(replica):
                    child.abandon()


def _lighthouse(folder: Path, timeouts: Timeouts) -> int:
    from torchft.coordination import LighthouseServer

    server = LighthouseServer("[::]:0", 1, timeouts.join_ms, timeouts.tick_ms, timeouts.silence_ms)
    dist.FileStore(str(folder / "shared")).set("lighthouse", server.address())
    time.sleep(10**6)
    return 0


def _work(
    load: Workload, folder: Path, timeouts: Timeouts, model: Any, worker: int, meeting: Path
) -> NoReturn:
    import torchft

    tune_worker()
    replica, rank = divmod(worker, load.tp)
    files, shared = dist.FileStore(str(meeting)), dist.FileStore(str(folder / "shared"))
    if rank == 0:
        server = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        files.set("port", str(server.port))
    port = int(files.get("port"))
    store = dist.PrefixStore("row", dist.TCPStore("localhost", port))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=load.tp)
    split = Split(model, dist.group.WORLD, load.sample_s)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)

    def heal(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        heal,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=rank,
        world_size=load.tp,
        store_addr="localhost",
        store_port=port,
        lighthouse_addr=shared.get("lighthouse").decode(),
        replica_id=str(replica),
        heartbeat_interval=timedelta(milliseconds=timeouts.heartbeat_ms),
        init_sync=False,
    )
    works, formed = [], [0.0]

    class Replicated(torchft.DistributedDataParallel):
        @staticmethod
        def _comm_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            """The stock hook waits for each bucket, and on gloo ends a worker whose peer dies."""
            works.append(state.allreduce(bucket.buffer()))
            done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

    replicated = Replicated(manager, split, gradient_as_bucket_view=True)
    marks = Marks(folder, worker, model)
    shared.set(f"ready/{worker}", "")  # else the first replica to start would train alone
    shared.wait([f"ready/{other}" for other in range(load.workers)])
    time.sleep(0 if (folder / "marks").exists() else 0.3)  # for the first heartbeats
    while True:
        marks.begin()
        optimizer.zero_grad()
        manager.start_quorum()
        manager._quorum_future.add_done_callback(lambda _: formed.append(time.monotonic()))
        batches, total = load.batches(manager.current_step(), replica), torch.zeros(())
        for batch in batches:
            replicated.require_backward_grad_sync = batch is batches[-1]
            loss = replicated(batch) / len(batches)
            loss.backward()
            total += loss.detach()
        while works:
            works.pop(0).wait()
        clip((p.grad for p in model.parameters()), dist.group.WORLD)
        healing = not manager.is_participating()
        if manager.should_commit():
            optimizer.step()
            if not healing:
                share = manager.num_participants()
                samples, whole = share * load.global_batch // load.replicas, share == load.replicas
                marks.commit(manager.current_step() - 1, total.item(), samples, whole, formed[-1])
