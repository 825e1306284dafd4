"""Frozen weights are stored apart, under a digest of their content, so they are written once.

Every save computes the digest anew, on the device. So a weight that is thawed, or changed by hand,
is written again.
"""

import contextlib
import errno
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ntp.state.checksum import checksum, flat_bytes
from ntp.state.storage.mapping import Mapping
from ntp.state.storage.parts import (
    DIGEST,
    FROZEN,
    LocalPart,
    Parts,
    StoredPiece,
    UnreadableError,
    map_part,
)
from ntp.state.storage.snapshots import FROZEN_SLOTS


def digest_of(pieces: Sequence[StoredPiece]) -> str:
    """It reads from the device. Empty for no pieces."""
    if not pieces:
        return ""
    sums = torch.cat([checksum(flat_bytes(piece.values)) for piece in pieces]).tolist()
    places = [(p.key, p.dim, p.runs, p.values.shape, p.values.dtype) for p in pieces]
    return hashlib.blake2b(repr((places, sums)).encode(), digest_size=12).hexdigest()


def is_whole(path: Path, digest: str, pieces: Sequence[StoredPiece]) -> bool:
    parts = Parts([LocalPart(path)], {DIGEST: digest})
    with contextlib.suppress(UnreadableError):
        return all(parts.whole(piece.key).shape == piece.values.shape for piece in pieces)
    return False


def keep_in_memory(
    pieces: Sequence[StoredPiece],
    paths: Sequence[str],
    slot: int,
    mapping: Callable[[int], Mapping],
) -> str:
    """For the snapshot in `slot`. What the one in the other slot refers to stays."""
    if not (pieces or any(mapping(own).size for own in FROZEN_SLOTS)):
        return ""
    digest, older = digest_of(pieces), _stated(paths[1 - slot], FROZEN)
    held = {own: _stated(paths[own], DIGEST) for own in FROZEN_SLOTS}
    free = [own for own in FROZEN_SLOTS if not held[own] or held[own] not in (digest, older)]
    for own in free:
        mapping(own).resize(0)
    if digest and digest not in held.values():
        map_part(mapping(free[0]), pieces, {DIGEST: digest})
        if not is_whole(Path(paths[free[0]]), digest, pieces):
            mapping(free[0]).resize(0)
            raise OSError(errno.EIO, "the frozen weights were garbled on their way from the device")
    return digest


def _stated(path: str, key: str) -> str:
    try:
        return str(json.loads(LocalPart(Path(path)).metadata()["ntp"]).get(key, ""))
    except (UnreadableError, KeyError, ValueError):
        return ""
