"""Cached features as a sequence that stays on disk."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import overload

import numpy as np
from jaxtyping import Int

from nnkit._core.errors import InputError
from nnkit.data.features import Features
from nnkit.data.shards import ENTRY_TYPE, FRAME_TYPE, Shard, matches, stamp_of

_RECORD_TYPE = np.dtype([("shard", "<i4"), ("first_frame", "<i8"), ("entry", ENTRY_TYPE)])


class FeatureStore(Sequence[Features]):
    """A sequence of utterances' float32 features, which are read from disk on every access.

    `cache_features` and `cache_feature_table` make one. Any thread may read it, and a slice of it
    is another store.

    Args:
        shards: The cache's files.
        records: Each utterance's shard, first frame, length and digest.
        dimension: The number of features in a frame.
        owner: What keeps a temporary folder in being, or `None`.

    Attributes:
        lengths: Each utterance's number of frames.
    """

    def __init__(self, shards: Sequence[Shard], records: np.ndarray, dimension: int, owner: object):
        # The owner of a temporary folder removes it once no store refers to the owner.
        self._shards, self._records, self._owner = shards, records, owner
        self.dimension = dimension
        self.lengths: Int[np.ndarray, " utterances"] = records["entry"]["length"].copy()

    @classmethod
    def of_shards(cls, shards: Sequence[Shard], dimension: int, owner: object) -> "FeatureStore":
        """Makes a store of all the utterances in some of the cache's files.

        Args:
            shards: The files, in order.
            dimension: The number of features in a frame.
            owner: What keeps a temporary folder in being, or `None`.

        Returns:
            The store. Nothing is read.
        """
        records, start = np.empty(sum(len(shard.entries) for shard in shards), _RECORD_TYPE), 0
        for number, (_, entries, _) in enumerate(shards):
            part = records[start : start + len(entries)]
            part["shard"], part["entry"] = number, entries
            part["first_frame"] = np.cumsum(entries["length"]) - entries["length"]
            start += len(entries)
        return cls(shards, records, dimension, owner)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the features and their order, and of nothing else."""
        content = f"{self.dimension} ".encode() + self._records["entry"].tobytes()
        return hashlib.sha256(content).hexdigest()

    def select(self, indices: Sequence[int] | Int[np.ndarray, " chosen"]) -> "FeatureStore":
        """Chooses some of the utterances, without reading them.

        Args:
            indices: Their positions in this store, in the order wanted. They may repeat.

        Returns:
            A store that shares this one's files.
        """
        chosen = np.asarray(indices) if len(indices) else np.empty(0, int)
        return FeatureStore(self._shards, self._records[chosen], self.dimension, self._owner)

    def read(self, index: int, start: int = 0, stop: int | None = None) -> Features:
        """Reads `self[index][start:stop]`, and none of the utterance's other frames.

        Args:
            index: The utterance's position in this store.
            start: The first frame.
            stop: The frame after the last; by default the utterance's end.

        Returns:
            A new float32 `[frames, dimension]` matrix.

        Raises:
            InputError: The cache's file has been removed or damaged.
        """
        record = self._records[index]
        rows = range(record["entry"]["length"])[start:stop]
        frames = np.empty((len(rows), self.dimension), FRAME_TYPE)
        path, _, stamp = self._shards[record["shard"]]
        first, frame_bytes = int(record["first_frame"]), self.dimension * FRAME_TYPE.itemsize
        try:
            with path.open("rb") as file:
                file.seek((first + rows.start) * frame_bytes)
                intact = file.readinto(frames.reshape(-1).view(np.uint8).data) == frames.nbytes
                # The digests have been checked, which holds for as long as the file is untouched.
                if intact and stamp_of(file) != stamp:
                    file.seek(first * frame_bytes)
                    intact = matches(file, record["entry"], self.dimension)
        except OSError as error:
            raise InputError(
                f"{path}: cached features cannot be read: {error.strerror}. Run again to make them."
            ) from error
        if not intact:
            raise InputError(f"{path}: cached features are damaged. Run again to make them.")
        return frames

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Features]:
        return map(self.read, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Features: ...
    @overload
    def __getitem__(self, index: slice) -> "FeatureStore": ...
    def __getitem__(self, index: int | slice) -> "Features | FeatureStore":
        return (
            self.select(range(len(self))[index]) if isinstance(index, slice) else self.read(index)
        )
