"""A file of the feature cache: float32 frames, then each utterance's length and digest."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nnkit.data.features import Features
from nnkit.files import open_atomically, writing

FRAME_TYPE = np.dtype("<f4")
DIGEST_BYTES = 16
ENTRY_TYPE = np.dtype([("length", "<i8"), ("digest", "u1", DIGEST_BYTES)])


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


def read_entries(path: Path, count: int, dimension: int) -> np.ndarray | None:
    """The shard's `count` entries, or `None` if it is missing or not of the size that they give."""
    try:
        with path.open("rb") as file:
            frame_bytes = file.seek(-count * ENTRY_TYPE.itemsize, os.SEEK_END)
            entries = np.frombuffer(file.read(), ENTRY_TYPE)
    except OSError:
        return None
    expected = sum(entries["length"].tolist()) * dimension * FRAME_TYPE.itemsize
    return entries if frame_bytes == expected else None
