"""A profiler trace of the steps in `profile.steps`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ntp import private
from ntp.config.settings import ProfileConfig
from ntp.terminal import say


def phase(name: str) -> contextlib.AbstractContextManager[object]:
    """Names a part of a step in any trace, the user's own too."""
    return record_function(f"ntp.{name}") if private.profiler_enabled() else _NOTHING


@contextlib.contextmanager
def traced(
    settings: ProfileConfig,
    run_dir: Callable[[], Path],
    worker: int,
    step: int,
    device: torch.device,
) -> Iterator[None]:
    wanted = step in settings.steps and worker in settings.workers
    if not wanted or private.profiler_enabled():
        with phase("step"):
            yield
        return
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with profile(activities=activities) as profiler, phase("step"):
        yield
    name = f"trace-step{step}-worker{worker}.json"
    try:
        profiler.export_chrome_trace(str(run_dir() / name))
    except (OSError, RuntimeError) as error:
        say(f"warning: {name} was not written: {error}")


_NOTHING = contextlib.nullcontext()
