"""NVML, with a deadline on every call. This has run only against a fake library.

A reading that cannot be had is None, whatever the cause: most errors mean "not on this card", and
a GPU that is really gone says so by an Xid or by failing its worker.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import pynvml

from ntp.waiting import call_within

_FIELD_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by value type
_MOST_NVLINKS = 36
_NO_SUCH_LINK = pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_SUPPORTED
_MASK_WORDS = 32
_XID = 0x8


class NvmlError(Exception):
    """An NVML call failed or, with no `code`, did not return in time."""

    def __init__(self, why: str, code: int | None = None) -> None:
        super().__init__(why)
        self.code = code


class TimedCaller:
    """Calls NVML with a deadline. While one call is stuck in the driver, the rest fail at once."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._last: Future[Any] | None = None

    def call(self, name: str, *arguments: Any) -> Any:
        if self._last is not None and not self._last.done():
            raise NvmlError("an earlier call has not returned")
        self._last = call_within(self._timeout_s, lambda: _call(name, *arguments), "ntp-nvml")
        if not self._last.done():
            raise NvmlError(f"no answer in {self._timeout_s:g} s")
        return self._last.result()


def _call(name: str, *arguments: Any) -> Any:
    try:
        return getattr(pynvml, name)(*arguments)
    except pynvml.NVMLError as error:
        raise NvmlError(str(error), error.value) from None
    except AttributeError:
        code = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
        raise NvmlError("nvidia-ml-py is too old for it", code) from None


class Gpu:
    """One GPU's NVML handle, for one thread. `on_read_error` is told of each failed reading."""

    def __init__(self, handle: Any, uuid: str, index: int, timeout_s: float) -> None:
        self.handle, self.uuid, self.index = handle, uuid, index
        self.on_read_error: Callable[[str, NvmlError], None] = lambda name, error: None
        self._caller = TimedCaller(timeout_s)
        self._opener = TimedCaller(timeout_s)  # which another GPU's trouble can block

    def call(self, name: str, *arguments: Any) -> Any:
        return self._caller.call(f"nvmlDevice{name}", self.handle, *arguments)

    def read(self, name: str, *arguments: Any) -> Any:
        try:
            return self.call(f"Get{name}", *arguments)
        except NvmlError as error:
            self.on_read_error(name, error)
            return None

    def reopen(self) -> None:
        """Fetch the handle again, since a reset may have changed it."""
        self.handle = self._opener.call("nvmlDeviceGetHandleByUUID", self.uuid)

    def field(self, name: str, number: int) -> int | None:
        values = self.read("FieldValues", [number])
        if values is None:
            return None
        if code := values[0].nvmlReturn:
            self.on_read_error(name, NvmlError("Not Supported", code))
            return None
        return int(getattr(values[0].value, _FIELD_MEMBERS[values[0].valueType]))

    def margin_c(self) -> int | None:
        """Degrees left until it slows down."""
        try:
            return self.call("GetMarginTemperature")
        except NvmlError:
            slowdown_c = self.read("TemperatureThreshold", 1)
        try:
            now_c = self.call("GetTemperatureV", 0)
        except NvmlError:
            now_c = self.read("Temperature", 0)
        return None if slowdown_c is None or now_c is None else slowdown_c - now_c

    def nvlinks(self) -> list[int] | None:
        """Those that are up; None if that is not known."""
        states = {}
        for link in range(_MOST_NVLINKS):
            try:
                states[link] = self.call("GetNvLinkState", link)
            except NvmlError as error:
                if error.code not in _NO_SUCH_LINK:
                    self.on_read_error("NvLinkState", error)
                    return None
        return [link for link, state in states.items() if state == 1] if states else None

    def fabric(self) -> str | None:
        """Its NVLink domain, if that may span hosts. An ordinary node's has an id of all zeros."""
        info = pynvml.c_nvmlGpuFabricInfo_v2_t()
        self.read("GpuFabricInfoV", ctypes.byref(info))
        cluster = bytes(info.clusterUuid)
        trusted = info.state == 3 and info.status == 0 and any(cluster)
        return f"{cluster.hex()}/{info.cliqueId}" if trusted else None

    def cpus(self) -> list[int]:
        return _bits(self.read("CpuAffinity", _MASK_WORDS))

    def numa_nodes(self) -> list[int]:
        return _bits(self.read("MemoryAffinity", _MASK_WORDS, 0))


def open_gpus(timeout_s: float, silent: Callable[[int], None] = lambda index: None) -> list[Gpu]:
    """All that answer, whatever `CUDA_VISIBLE_DEVICES` says. Raises `NvmlError` with no driver."""
    caller = TimedCaller(timeout_s)
    caller.call("nvmlInit")
    found = []
    for index in range(caller.call("nvmlDeviceGetCount")):
        caller = TimedCaller(timeout_s)
        try:
            handle = caller.call("nvmlDeviceGetHandleByIndex", index)
            found.append(Gpu(handle, caller.call("nvmlDeviceGetUUID", handle), index, timeout_s))
        except NvmlError:
            silent(index)
    return found


def visible(gpus: list[Gpu]) -> list[Gpu]:
    """In CUDA's order, if that is the PCI bus's. CUDA stops at an entry that is wrong."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return gpus
    found: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        by_uuid = entry.startswith("GPU-")
        named = [g for g in gpus if (by_uuid and g.uuid.startswith(entry)) or str(g.index) == entry]
        if len(named) != 1 or named[0] in found:
            break
        found += named
    return found


class Xids:
    """One GPU's Xid errors from now on. Raises `NvmlError` if it cannot report them."""

    def __init__(self, gpu: Gpu, timeout_s: float) -> None:
        self._caller = TimedCaller(timeout_s)
        if not gpu.call("GetSupportedEventTypes") & _XID:
            raise NvmlError("Not Supported", pynvml.NVML_ERROR_NOT_SUPPORTED)
        self._set = self._caller.call("nvmlEventSetCreate")
        try:
            self._caller.call("nvmlDeviceRegisterEvents", gpu.handle, _XID, self._set)
        except NvmlError:
            self.close()
            raise

    def next(self, wait_s: float) -> int | None:
        try:
            event = self._caller.call("nvmlEventSetWait_v2", self._set, round(wait_s * 1000))
            return int(event.eventData)
        except NvmlError as error:
            if error.code != pynvml.NVML_ERROR_TIMEOUT:
                raise
        return None

    def close(self) -> None:
        self._caller.call("nvmlEventSetFree", self._set)


def _bits(words: Any) -> list[int]:
    numbered = enumerate(words or ())
    return [64 * i + bit for i, word in numbered for bit in range(64) if word >> bit & 1]
