"""A profiler trace of the steps in `profile.steps`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ntp import private
from ntp.config.settings import ProfileConfig


def phase(name: str) -> contextlib.AbstractContextManager[object]:
    """Names a part of a step in any trace, the user's own too."""
    return record_function(f"ntp.{name}") if private.profiler_enabled() else _NOTHING


@contextlib.contextmanager
def traced(
    settings: ProfileConfig, run_dir: Path, worker: int, step: int, device: torch.device
) -> Iterator[None]:
    wanted = step in settings.steps and worker in settings.workers
    if not wanted or private.profiler_enabled():
        with phase("step"):
            yield
        return
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with profile(activities=activities) as profiler, phase("step"):
        yield
    path = run_dir / f"trace-step{step}-worker{worker}.json"
    try:
        profiler.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        print(f"ntp: warning: {path} was not written: {error}", file=sys.stderr)


_NOTHING = contextlib.nullcontext()
