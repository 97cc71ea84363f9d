"""A file of the feature cache: float32 frames, then each utterance's length and digest."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from nnkit._core.files import open_atomically, writing
from nnkit.data.features import Features

FRAME_TYPE = np.dtype("<f4")
DIGEST_BYTES = 16
ENTRY_TYPE = np.dtype([("length", "<i8"), ("digest", "u1", DIGEST_BYTES)])
_BLOCK_BYTES = 1 << 20


class Shard(NamedTuple):
    """A file whose frames were found to match its entries, while it had this `stamp_of`."""

    path: Path
    entries: np.ndarray
    stamp: tuple[int, ...]


def write_shard(path: Path, utterances: Iterable[Iterable[Features]]) -> None:
    """Writes each utterance's blocks as they come. The file appears whole or not at all."""
    entries = []
    with open_atomically(path) as file:
        for blocks in utterances:
            length, digest = 0, hashlib.sha256()
            for block in blocks:
                content = block.astype(FRAME_TYPE, copy=False).tobytes()
                length += len(block)
                digest.update(content)
                with writing(path):
                    file.write(content)
            entries.append((length, list(digest.digest()[:DIGEST_BYTES])))
        with writing(path):
            file.write(np.array(entries, ENTRY_TYPE).tobytes())


def read_shard(path: Path, count: int, dimension: int) -> Shard | None:
    """Checks every frame. `None` if the file is missing, or has not `count` intact entries."""
    try:
        with path.open("rb") as file:
            stamp = stamp_of(file)
            frame_bytes = file.seek(-count * ENTRY_TYPE.itemsize, os.SEEK_END)
            entries = np.frombuffer(file.read(), ENTRY_TYPE)
            expected = sum(entries["length"].tolist()) * dimension * FRAME_TYPE.itemsize
            file.seek(0)
            if frame_bytes == expected and all(matches(file, each, dimension) for each in entries):
                return Shard(path.absolute(), entries, stamp)
    except OSError:
        pass
    return None


def matches(file: IO[bytes], entry: np.void, dimension: int) -> bool:
    """Whether the frames that come next have the entry's digest."""
    left, digest = int(entry["length"]) * dimension * FRAME_TYPE.itemsize, hashlib.sha256()
    while left > 0 and (block := file.read(min(left, _BLOCK_BYTES))):
        digest.update(block)
        left -= len(block)
    return not left and digest.digest()[:DIGEST_BYTES] == entry["digest"].tobytes()


def stamp_of(file: IO[bytes]) -> tuple[int, ...]:
    """Changes when the file is written to or replaced."""
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
