"""An hour of healthy readings and noisy times, replayed through the monitor's rules and the real
controller. All of it is simulated."""

import random
from collections.abc import Iterator
from pathlib import Path

from ntp.hardware.health import Health, Sample
from tests.support.paced_workers import PacedWorkers

_POLLS, _STEPS = 1800, 3600  # every 2 s, and every second


def measure(folder: Path) -> Iterator[str]:
    for noise in (0.05, 0.15):
        fleet = PacedWorkers(noise=noise)
        fleet.run(_STEPS)
        reshards, stragglers = len(fleet.logged("layout")) - 1, len(fleet.logged("straggler"))
        yield f"simulated, {noise:.0%} timing noise: {reshards} reshards, {stragglers} stragglers"
    draw, found = random.Random(0), 0
    for health in (Health() for _ in range(16)):
        found += sum(len(health.findings(_healthy(draw))) for _ in range(_POLLS))
    yield f"simulated, {16 * _POLLS} healthy readings: {found} findings"


def _healthy(draw: random.Random) -> Sample:
    """With what only looks like a fault: capped clocks, hot moments, idle links and gaps."""
    if draw.random() < 0.01:
        return Sample(reachable=draw.random() < 0.5)
    hot, idle = draw.random() < 0.02, draw.random() < 0.1
    return Sample(
        uncorrected=2,
        recovery=0,
        margin_c=0 if hot else draw.randint(5, 30),
        reasons=0x1 if idle else 0x24 if hot else 0x4,
        nvlinks=18,
        pcie=None if idle else (1, 16) if draw.random() < 0.02 else (5, 16),
    )
