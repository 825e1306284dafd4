"""A worker process, from its start to its exit: runs `train`, and says how that ended."""

import contextlib
import io
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch.distributed import DistNetworkError

from ntp.comm.environment import set_for_sharing
from ntp.comm.store import LOOPBACK
from ntp.config.loading import resolve
from ntp.config.settings import Config
from ntp.control.protocol.member import Member
from ntp.control.protocol.messages import Failed, Identified, Lost, Remark, Started
from ntp.control.service.assignment import Assignment
from ntp.control.service.channel import Channel
from ntp.control.service.facts import broken_key, unfit_key
from ntp.errors import JobEnded, StateLostError, UsageError
from ntp.faults.errors import is_device_error
from ntp.hardware.device import open_device, probe
from ntp.hardware.identity import bind, identify, nvml_gpus, product_name
from ntp.job.data import seed_host
from ntp.job.generation import Generation
from ntp.job.job import Job
from ntp.job.runtime import Runtime
from ntp.job.trainers import with_advice
from ntp.launcher.launch import launch

Train = Callable[[Job], object]


def run(train: Train, config: Config | Sequence[str] = ()) -> None:
    """Call `train(job)` in each worker, and again from the top in any replacement.

    `config` is a list of Hydra overrides or an `ntp.Config`. Returns when the job has ended, in the
    launching processes only; if it failed, raises `SystemExit` with a non-zero code.
    """
    run_with(train, lambda: resolve(config))


def run_with(train: Train, settings: Callable[[], Config]) -> None:
    """`run`, with settings whose errors are reported once however many processes find them."""
    if code := launch(settings, lambda config, assignment: _main(train, config, assignment)):
        raise SystemExit(code)


def _main(train: Train, config: Config, assignment: Assignment) -> int:
    _tune_process(assignment.job_start.device)
    with contextlib.suppress(JobEnded, DistNetworkError):  # the supervisor reports a lost store
        channel = Channel(assignment.address)
        if assignment.probe:
            return _probe(channel, assignment)
        return _work(train, config, assignment, channel)
    return 0


def _device(channel: Channel, assignment: Assignment) -> torch.device:
    uuid = channel.facts.gpu_of(assignment.worker)
    return open_device(assignment.job_start.device, assignment.local_index, uuid)


def _probe(channel: Channel, assignment: Assignment) -> int:
    if any(channel.store.check([key(assignment.worker)]) for key in (broken_key, unfit_key)):
        return 1
    try:
        return int(not probe(_device(channel, assignment)))
    except RuntimeError:
        return 1


def _work(train: Train, config: Config, assignment: Assignment, channel: Channel) -> int:
    who, member = assignment.who, None
    channel.latest()  # for the present controller's inbox
    listed = config.uses_nvml(assignment.job_start.device)
    gpus = nvml_gpus(config.health.call_timeout_s) if listed else []
    name = product_name(gpus, assignment.local_index)
    channel.send(Started(*who, os.getpid(), name, socket.gethostname()))
    try:
        device = _device(channel, assignment)
        if config.run.share_gpus and device.type != "cpu":
            _share_device(config, assignment, device)
        identity = identify(gpus, device, assignment.local_index)
        if identity is not None:
            channel.facts.set_gpu(assignment.worker, identity.uuid)
            channel.send(Identified(*who, identity.uuid))
            bind(identity.cpus if config.run.bind_cpus else [])
        runtime = Runtime(config, assignment, channel, device, identity.domain if identity else "")
        member = runtime.member
        torch.manual_seed(config.run.seed)
        seed_host(config.run.seed)
        job = Job(runtime)
        try:
            train(job)
        except SystemExit as request:
            if request.code:
                raise
        job._finish()
    except JobEnded:
        raise
    except BaseException as error:
        return _report(with_advice(error), config, assignment, channel, member)


def _report(
    error: BaseException,
    config: Config,
    assignment: Assignment,
    channel: Channel,
    member: Member[Generation] | None,
    may_return: bool = True,
) -> int:
    """Tell the controller why `train` ended. If it is for a bug, help to save what is committed."""
    who, where = assignment.who, f"worker {assignment.worker}"
    joined = member is not None and member.record.generation >= 0
    if member is not None and joined:
        where += f" at step {member.progress.step}, generation {member.record.generation}"
    trace = "".join(traceback.format_exception(error)).rstrip()
    if is_device_error(error) or (assignment.incarnation and not joined and may_return):
        reason = "device error"
        if not is_device_error(error):  # the same script got further before, so it may again
            reason, cause = "it failed to start", traceback.format_exception_only(error)[-1].strip()
            channel.send(Remark(f"the replacement of {where} failed to start: {cause}"))
        channel.send(Lost(*who, reason, f"In {where}:\n{trace}"))
        channel.flush()
        return 1
    failure = Failed(f"{where} raised an exception:\n{trace}")
    if isinstance(error, UsageError):
        failure = Failed(f"{error}{_call_site(error)}", 2)
    elif isinstance(error, StateLostError):
        failure = Failed(str(error))
    elif isinstance(error, SystemExit) and isinstance(error.code, int):
        failure = Failed(f"{where} called sys.exit({error.code})", error.code % 256 or 1)
    elif isinstance(error, SystemExit):
        failure = Failed(str(error.code))
    traceback.clear_frames(error.__traceback__)  # with the activations that it may hold
    try:
        if member is None:
            channel.send(failure)
        else:
            member.fail(failure)
    except Exception as second:
        return _report(second, config, assignment, channel, None, may_return=False)
    # Until the supervisor kills it, so that its peers do not take this for a lost device.
    time.sleep(config.recovery.hang_timeout_s)
    return 1


def _share_device(config: Config, assignment: Assignment, device: torch.device) -> None:
    """Unless each worker has its own. Several launchers may be on one machine, so theirs share."""
    host = assignment.host
    if not config.layout.workers == host.count <= torch.get_device_module(device).device_count():
        set_for_sharing(assignment.worker, host.address == LOOPBACK)


def _call_site(error: BaseException) -> str:
    """The last line of the user's own code on the way to the error."""
    libraries = (str(Path(__file__).parents[1]) + os.sep, sys.prefix + os.sep + "lib", "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


def _tune_process(device_kind: str) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as torchrun does: the workers share the cores
    if device_kind == "cpu":
        # Waking a peer then does not preempt the waker, which makes collectives 4 times faster.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a worker may be killed at any moment
