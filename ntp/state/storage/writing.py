"""Writes one worker's part of a checkpoint, from its copy in host memory."""

import errno
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ntp.control.protocol.messages import Archive
from ntp.state.checksum import checksum, flat_bytes
from ntp.state.storage import frozen
from ntp.state.storage.checkpoints import Checkpoints
from ntp.state.storage.parts import DIGEST, FROZEN, StoredPiece, write_part


@dataclass(frozen=True)
class StagedPart:
    pieces: Sequence[StoredPiece]
    sums: Sequence[int]  # their checksums, as the device had them
    about: dict[str, Any]
    digest: str  # of its frozen weights
    frozen_keys: Collection[str]  # none, if those are known to be on the disk

    def write(
        self, checkpoints: Checkpoints, archive: Archive, worker: int, midway: Callable[[], None]
    ) -> int:
        """Returns the bytes written, once they are durable. Raises `OSError`."""
        if [int(checksum(flat_bytes(piece.values))) for piece in self.pieces] != self.sums:
            garbled = f"worker {worker}'s part was garbled on its way from the device"
            raise OSError(errno.EIO, garbled)
        folder, size, about = checkpoints.begin(archive, self.digest), 0, self.about
        if self.digest:
            about, shared = about | {FROZEN: self.digest}, checkpoints.frozen(self.digest)
            fixed = [piece for piece in self.pieces if piece.key in self.frozen_keys]
            if fixed and not frozen.is_whole(shared, self.digest, fixed):
                new = folder / f"frozen-{worker:05d}"
                size = _write(new, fixed, {DIGEST: self.digest}, lambda: None)
                new.rename(shared)
            shared.stat()  # if it has been deleted, this checkpoint fails, and the next writes it
        changing = [piece for piece in self.pieces if piece.key not in self.frozen_keys]
        return size + _write(folder / f"part-{worker:05d}.safetensors", changing, about, midway)


def _write(
    path: Path, pieces: Sequence[StoredPiece], about: dict[str, Any], midway: Callable[[], None]
) -> int:
    with path.open("wb") as file:
        size = write_part(file.fileno(), pieces, about)
        midway()
        os.fsync(file.fileno())
    return size
