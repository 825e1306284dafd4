"""What a group needs of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Store

# Calls one of a back end's collectives, with c10d's `asyncOp` as given, and returns its result.
Call = Callable[[Any, bool], Any]


@dataclass(frozen=True)
class Network:
    timeout_s: float
    address: str | None  # where gloo listens; None leaves it to torch and GLOO_SOCKET_IFNAME
    connect_s: float = 60.0  # for members of a gloo group that are all present to connect

    @property
    def backstop(self) -> timedelta:
        """The back end's own timeout: later than ours, which can say who was waited for."""
        return timedelta(seconds=2 * self.timeout_s + 5)


class Collective(ABC):
    """One that has been launched."""

    @abstractmethod
    def wait_slice(self) -> bool:
        """Wait briefly. True once later work on this device is ordered after it."""

    @abstractmethod
    def has_ended(self) -> bool:
        """False if unsure. Any thread may ask: it never blocks, and asks the device nothing.

        Raises `RuntimeError` if it is known to have failed.
        """


class Transport(ABC):
    """One communicator, on `backend`, a c10d back end. `Group` sees that no two calls overlap."""

    # Up to this size, a sum is faster through one member than by the back end's all-reduce.
    star_bytes = -1
    # Whether its first all-to-all blocks the host until all members have come to theirs.
    connects_lazily = False

    def __init__(self, device: torch.device, network: Network) -> None:
        self.device = device
        self.network = network
        self.backend: Any = None

    @staticmethod
    @abstractmethod
    def configure(device: torch.device) -> None:
        """Once in a process, before its first communicator."""

    @abstractmethod
    def connect(self, store: Store, rank: int, size: int) -> None:
        """Meet the other members. Blocks while one is missing, so it runs in a spare thread."""

    @abstractmethod
    def await_built(self) -> bool:
        """Wait a while for what `connect` left running. It launches nothing on the device."""

    @abstractmethod
    def launch(self, call: Call, tensors: Sequence[Tensor]) -> Collective:
        """Start a collective on those tensors, after the current stream's work so far."""

    @abstractmethod
    def failure(self) -> str | None:
        """An error that the back end found by itself, if it tells of it. Never blocks."""

    @abstractmethod
    def abort(self) -> None:
        """End the communicator, and free whoever waits on it. It may block for long."""

    @staticmethod
    @abstractmethod
    def catch_up(device: torch.device, but: int = 0) -> None:
        """Wait until the device has ended all its collectives, `but` the latest few."""

    @staticmethod
    @abstractmethod
    def drain(device: torch.device) -> None:
        """After aborts, wait until nothing that they left running can write to reused memory."""
