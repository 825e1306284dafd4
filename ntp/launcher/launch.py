"""Starts this process's part of a job, under torchrun, srun or mpirun, or by itself."""

import contextlib
import functools
import gc
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.distributed import DistError

from ntp import private
from ntp.comm import nixl
from ntp.comm.lookups import stop_reverse_lookups
from ntp.comm.store import LOOPBACK, Address, await_listener, own_address
from ntp.config.settings import Config, split_address
from ntp.control.service.assignment import Assignment, Host, JobStart
from ntp.errors import UsageError
from ntp.goodput.folder import hold_folder
from ntp.hardware.device import choose_kind
from ntp.launcher.agent import run_agent
from ntp.launcher.child import disregard_notices, leave
from ntp.launcher.launch_store import LaunchStore
from ntp.launcher.monitor import run_monitor
from ntp.launcher.output import lossy_output
from ntp.launcher.rendezvous import AlreadyRunError, Rendezvous
from ntp.launcher.site import Launcher, Site
from ntp.launcher.spawn import Spawner, inherited_assignment
from ntp.launcher.supervisor import Supervisor
from ntp.launcher.task import Task
from ntp.launcher.task_rendezvous import RefusedError, meet
from ntp.launcher.worker_process import WorkerProcess
from ntp.state.storage import snapshots
from ntp.terminal import say

Main = Callable[[Config, Assignment], int]
_calls = itertools.count()
_LINGER_S = 1.0


@lossy_output()
def launch(settings: Callable[[], Config], main: Main) -> int:
    """Run a job to its end, and return its exit code. Each child runs `main`."""
    call, launched = next(_calls), time.time()
    stop_reverse_lookups()
    if (assignment := inherited_assignment()) is not None:
        if assignment.call == call:
            disregard_notices()
            leave(main(settings(), assignment))
        return 0  # an earlier job of the script, long over
    settings = functools.cache(settings)
    try:
        launcher = Launcher.of_torchrun()
        if launcher is None and (task := Task.detect()) is not None:
            launcher = meet(task, settings)
        with contextlib.ExitStack() as outer:
            home = LaunchStore(launcher, call, outer)
            with contextlib.ExitStack() as held:
                try:
                    config = settings()
                    site = Site.of(config, launcher)
                    part = _Launch(config, launcher, site, main, call, launched)
                    code = part.run(_job_store(config, home.address), held)
                except UsageError as error:
                    code = home.refuse(error)
            home.leave(code)
            return code
    except RefusedError:
        return 2
    except (DistError, ConnectionError) as error:
        cause = str(error).splitlines()[0]
        say(f"error: the job's store is gone, or out of reach: {cause}")
        return 1


@dataclass
class _Launch:
    """This process's part of one job: joins the rendezvous, and then supervises its workers."""

    config: Config
    launcher: Launcher | None
    site: Site
    main: Main
    call: int  # of `ntp.run`, in this script
    launched: float

    def run(self, store: Address, held: contextlib.ExitStack) -> int:
        # Slow work comes first, as a rendezvous needs heartbeats. Its errors are reported after.
        spawner: Spawner | UsageError
        try:
            spawner = self._prepare()
        except UsageError as error:
            spawner = error
        try:
            rendezvous = Rendezvous(store, self.call, self.config, speaks=0 in self.site.indices)
            try:
                return self._supervise(rendezvous, spawner, held)
            except UsageError as error:
                rendezvous.withdraw(error)
                raise
        except AlreadyRunError:
            return 0

    def _prepare(self) -> Spawner:
        config, site = self.config, self.site
        if config.reshard.transport == "ucx":
            nixl.find()
        needed = site.count if site.gpu is None else site.gpu + 1
        kind = choose_kind(config.run.device, needed, config.run.share_gpus)
        timeout_s = config.recovery.probe_timeout_s
        spawner = Spawner(lambda a: self.main(config, a), config.run.start, kind, timeout_s)
        private.import_optimizer_dependencies()  # once, for all the workers
        return spawner

    def _supervise(
        self, rendezvous: Rendezvous, spawner: Spawner | UsageError, held: contextlib.ExitStack
    ) -> int:
        config, site, channel = self.config, self.site, rendezvous.channel
        node, workers, launcher = site.node, config.layout.workers, self.launcher
        first = site.first if node is None else rendezvous.node_offset(node, site.count)
        rendezvous.claim_worker(first + site.indices[0])
        site.check_fits(first, config)
        if isinstance(spawner, UsageError):
            raise spawner
        alone = site.count == workers
        host = Host(first, site.count, LOOPBACK if alone else own_address(channel.address))
        buffers = {
            index: held.enter_context(snapshots.buffers(channel.store, first + index))
            for index in (site.indices if config.snapshot_every else ())
        }
        for index in site.indices:  # an earlier launch may have had other GPUs
            channel.facts.set_gpu(first + index, "")
        run_dir, facts = rendezvous.open_folder(host, held)
        folder = held.enter_context(hold_folder(run_dir))
        launched = min(self.launched, facts["time"])
        job_start = JobStart(facts["job"], launched, folder.name, spawner.device_kind)
        base = Assignment(self.call, channel.address, job_start, host, gpu=site.gpu, folder=folder)
        own = [replace(base, worker=first + i, snapshots=buffers.get(i, ())) for i in site.indices]
        # Slurm may hide from each task the GPUs of the others, and then each watches its own.
        bound = launcher is not None and launcher.bound
        watched = Host(first + site.indices[0], 1) if bound else host
        leads, agent, monitor = 0 in site.indices, None, None
        if leads:
            agent = functools.partial(run_agent, config, channel.address, host, job_start, folder)
        if (leads or bound) and config.uses_nvml(job_start.device):
            monitor = functools.partial(run_monitor, config, channel.address, watched)
        siblings = () if launcher is None else launcher.siblings
        supervisor = Supervisor(rendezvous, host, config, agent, monitor, folder, siblings)
        recovery = config.recovery
        gc.freeze()  # so that the workers' collections do not copy the pages they share
        try:
            code = supervisor.run(
                lambda: [WorkerProcess(a, spawner, channel, recovery) for a in own]
            )
        finally:
            gc.unfreeze()
        if code and node is None and first == 0 and not alone:
            time.sleep(_LINGER_S)  # the store ends with this host, and others must read why
        return code


def _job_store(config: Config, home: Address) -> Address:
    address = replace(home, timeout_s=config.recovery.backstop_s)
    if config.cluster.store is None:
        return address
    host, port = split_address("cluster.store", config.cluster.store)
    try:
        await_listener(host, port, config.recovery.store_s)
    except ConnectionError as error:
        raise UsageError(
            f"Cannot reach cluster.store={config.cluster.store}: {error}. Start `ntp store` there "
            "first, with a --host that this node can reach."
        ) from None
    return replace(address, host=host, port=port)
