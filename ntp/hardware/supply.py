"""One GPU's power limit under boost requests. Only what has been read back counts."""

import time
from collections.abc import Callable

from ntp.config.settings import Config
from ntp.hardware.health import HARDWARE_SLOWDOWN, THERMAL_SLOWDOWN, Sample
from ntp.hardware.limits import LimitError, Limits, state_dir
from ntp.hardware.nvml import Gpu

_COOLER_C = 5  # than the margin, before a boost that was withdrawn for heat comes back
_LONGEST_RETRY_S = 300.0

Setting = tuple[int, int | None]  # the limit in mW, and a raised clock


class Supply:
    """Applies boost requests to one GPU, in its thread. `say` is told why one is not met."""

    def __init__(self, gpu: Gpu, config: Config, say: Callable[[str], None]) -> None:
        self._gpu, self._power, self._say = gpu, config.power, say
        command = config.power.command if config.power.driver == "command" else None
        folder = state_dir(config.power.state_dir)
        self._limits = Limits(gpu, folder, command, config.health.call_timeout_s)
        self._applied: Setting | None = None  # None until the old limit is known
        self._read_mw: int | None = None  # after the last change
        self._found_mw = self._base_mw = self._highest_mw = 0  # the base is for healthy times
        self._too_hot = self._overruled = self._clock_raised = False
        self._failed: tuple[Setting | None, float, float] = None, 0.0, 0.0  # again when, the wait
        self.usual_w: float | None = None  # what is enforced at the base
        self.limit_w: float | None = None

    def follow(self, ratio: float, speed: float, now: Sample) -> None:
        """At each reading, and when the request changes. What has failed is tried again."""
        set_mw = self._gpu.read("PowerManagementLimit")
        if self._applied and set_mw and self._read_mw not in (None, set_mw):
            self._applied, self._overruled = None, True  # by a reset, or by the site
        self._overruled &= ratio > 1
        if self._applied is None:
            self._attempt(None, self._begin)
        if self._applied is None:
            return
        wanted = self._wanted(self._allowed(ratio, now), speed)
        if wanted != self._applied:
            self._attempt(wanted, lambda: self._apply(wanted))
        enforced_mw = self._gpu.read("EnforcedPowerLimit")
        self.limit_w = None if enforced_mw is None else enforced_mw / 1000
        if enforced_mw and ratio > 1 and enforced_mw < wanted[0] == self._read_mw:
            self._refuse(f"no headroom: an outside cap holds it at {self.limit_w:g} W")

    def restore(self) -> None:
        """Raises `LimitError`."""
        self._limits.restore()

    def _begin(self) -> None:
        """Undo what a dead job left, and set the cap."""
        self._limits.restore()
        span = self._gpu.read("PowerManagementLimitConstraints")
        found_mw = self._gpu.read("PowerManagementLimit")
        if span is None or found_mw is None:
            return
        self._found_mw, self._base_mw, self._highest_mw = found_mw, found_mw, span[1]
        self._applied, self._read_mw, self._clock_raised = (found_mw, None), found_mw, False
        if self._power.cap_w is not None:
            self._base_mw = max(span[0], min(found_mw, round(self._power.cap_w * 1000)))
        if (capped := (self._base_mw, None)) != self._applied:
            self._attempt(capped, lambda: self._apply(capped))
        enforced_mw = self._gpu.read("EnforcedPowerLimit")
        self.usual_w = None if enforced_mw is None else enforced_mw / 1000

    def _allowed(self, ratio: float, now: Sample) -> float:
        needed_c = self._power.margin_c + _COOLER_C * self._too_hot
        slowed = (now.reasons or 0) & (HARDWARE_SLOWDOWN | THERMAL_SLOWDOWN)
        self._too_hot = bool(slowed) or (now.margin_c is not None and now.margin_c < needed_c)
        if ratio > 1 and (self._too_hot or self._overruled):
            hot = "too hot, or its clocks are being cut"
            self._refuse(hot if self._too_hot else "someone else has set its limit")
            return 1.0
        return ratio

    def _wanted(self, ratio: float, speed: float) -> Setting:
        if ratio <= 1:
            return self._base_mw, None
        whole_w = int(self._base_mw * ratio / 1000 + 1e-6)
        limit_mw = max(self._base_mw, min(self._highest_mw, 1000 * whole_w))
        if locked_mhz := self._power.locked_mhz:
            top_mhz = self._gpu.read("MaxClockInfo", 1) or locked_mhz
            return limit_mw, min(top_mhz, round(locked_mhz * speed))
        if self._base_mw >= self._highest_mw:
            self._refuse(f"no headroom: it runs at its maximum, {self._base_mw / 1000:g} W")
        return limit_mw, None

    def _apply(self, wanted: Setting) -> None:
        limit_mw, clock_mhz = wanted
        usual_mhz = self._power.locked_mhz
        self._clock_raised |= clock_mhz is not None
        try:
            if wanted == (self._found_mw, None):
                self._limits.restore()
            else:
                clock = clock_mhz or (usual_mhz if self._clock_raised else None)
                self._limits.set(limit_mw, clock, usual_mhz)
            self._applied, self._clock_raised = wanted, clock_mhz is not None
        finally:
            before_mw, self._read_mw = self._read_mw, self._gpu.read("PowerManagementLimit")
            if self._applied != wanted and self._read_mw != before_mw:  # half of it was done
                self._applied = self._read_mw or 0, clock_mhz
        if wanted == (self._base_mw, None) and self.usual_w is not None:
            self.usual_w = min(self.usual_w, (self._read_mw or limit_mw) / 1000)

    def _attempt(self, what: Setting | None, change: Callable[[], None]) -> None:
        failed, again_at, wait_s = self._failed
        if what == failed and time.monotonic() < again_at:
            return
        try:
            change()
        except LimitError as error:
            wait_s = min(_LONGEST_RETRY_S, 2 * wait_s + 1) if what == failed else 0.0
            self._failed = what, time.monotonic() + wait_s, wait_s
            self._say(f"whose power limit cannot be changed: {error}")

    def _refuse(self, why: str) -> None:
        self._say(f"that is not boosted: {why}")
