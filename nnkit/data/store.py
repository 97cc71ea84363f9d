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

_PLACE_TYPE = np.dtype([("shard", "<i4"), ("first_frame", "<i8"), ("entry", ENTRY_TYPE)])


class FeatureStore(Sequence[Features]):
    """Each utterance's float32 frames, read from disk on every access, by any thread.

    `cache_features` and `cache_feature_table` make one.

    Attributes:
        lengths: Each utterance's number of frames.
        dimension: The features in a frame.
    """

    def __init__(self, shards: Sequence[Shard], places: np.ndarray, dimension: int, owner: object):
        # The owner of a temporary folder removes it once no store refers to the owner.
        self._shards, self._places, self._owner = shards, places, owner
        self.dimension = dimension
        self.lengths: Int[np.ndarray, " utterances"] = places["entry"]["length"].copy()

    @classmethod
    def of_shards(cls, shards: Sequence[Shard], dimension: int, owner: object) -> "FeatureStore":
        """Joins shards, in order."""
        places, start = np.empty(sum(len(shard.entries) for shard in shards), _PLACE_TYPE), 0
        for number, (_, entries, _) in enumerate(shards):
            part = places[start : start + len(entries)]
            part["shard"], part["entry"] = number, entries
            part["first_frame"] = np.cumsum(entries["length"]) - entries["length"]
            start += len(entries)
        return cls(shards, places, dimension, owner)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the features and their order, and of nothing else."""
        content = f"{self.dimension} ".encode() + self._places["entry"].tobytes()
        return hashlib.sha256(content).hexdigest()

    def select(self, indices: Sequence[int] | Int[np.ndarray, " chosen"]) -> "FeatureStore":
        """A view of these utterances, in this order. Nothing is read."""
        chosen = np.asarray(indices) if len(indices) else np.empty(0, int)
        return FeatureStore(self._shards, self._places[chosen], self.dimension, self._owner)

    def read(self, index: int, start: int = 0, stop: int | None = None) -> Features:
        """`self[index][start:stop]`, without reading the other frames."""
        place = self._places[index]
        rows = range(place["entry"]["length"])[start:stop]
        frames = np.empty((len(rows), self.dimension), FRAME_TYPE)
        path, _, stamp = self._shards[place["shard"]]
        first, frame_bytes = int(place["first_frame"]), self.dimension * FRAME_TYPE.itemsize
        try:
            with path.open("rb") as file:
                file.seek((first + rows.start) * frame_bytes)
                sound = file.readinto(frames.reshape(-1).view(np.uint8).data) == frames.nbytes
                # The digests have been checked, which holds for as long as the file is untouched.
                if sound and stamp_of(file) != stamp:
                    file.seek(first * frame_bytes)
                    sound = matches(file, place["entry"], self.dimension)
        except OSError as error:
            raise InputError(
                f"{path}: cached features cannot be read: {error.strerror}. Run again to make them."
            ) from error
        if not sound:
            raise InputError(f"{path}: cached features are damaged. Run again to make them.")
        return frames

    def __len__(self) -> int:
        return len(self._places)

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
