"""An epoch as batches of whole utterances, or as the chunks of parallel streams."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from nnkit.data import Batch, Batcher
from nnkit.data.batching import Change, Share
from nnkit.graph import Signature
from nnkit.training.tasks.hybrid.corpus import AlignedCorpus

EpochSeed = tuple[int, int]
"""The run's seed and the epoch, which together fix an order."""


class FrameBatch(NamedTuple):
    """Arguments of a network's call, and what it should give.

    Attributes:
        labels: All those of each row's utterance, even if the row has only a chunk of it.
        indices: Of those utterances; -1 for none.
        final: The streams whose utterances end here; `None` if all are whole.
    """

    inputs: dict[str, np.ndarray]
    lengths: Int[np.ndarray, " batch"]
    labels: Int[np.ndarray, "batch labels"]
    indices: Int[np.ndarray, " batch"]
    final: Bool[np.ndarray, " batch"] | None = None


Makers = list[Callable[[], FrameBatch]]


@dataclass
class _FrameBatcher:
    corpus: AlignedCorpus
    signature: Signature
    batch_size: int
    share: Share

    def _inputs(self, features: np.ndarray, indices: np.ndarray) -> dict[str, np.ndarray]:
        inputs = {self.signature.input: features}
        if name := self.signature.ivector:
            inputs[name] = np.stack([self.corpus.examples[index].ivector for index in indices])
        return inputs


class UtteranceBatcher(_FrameBatcher):
    """Whole utterances, in a few length buckets."""

    @cached_property
    def _batcher(self) -> Batcher:
        labels: list[Any] = [each.labels for each in self.corpus.examples]
        return Batcher(self.corpus.features, labels, batch_size=self.batch_size, share=self.share)

    def steps(self, seed: EpochSeed) -> int:
        return len(self._batcher)

    def inputs(self) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
        """Each batch's inputs and lengths, as `Network.precompute` takes them."""
        return (make()[:2] for make in self.makers())

    def makers(self, seed: EpochSeed | None = None, change: Change | None = None) -> Makers:
        rng = None if seed is None else np.random.default_rng(seed)
        return [partial(self._convert, make) for make in self._batcher.makers(rng, change)]

    def _convert(self, make: Callable[[], Batch]) -> FrameBatch:
        features, lengths, labels, _, indices = make()
        return FrameBatch(self._inputs(features, indices), lengths, labels, indices)


class _Chunk(NamedTuple):
    example: int
    start: int


@dataclass
class ChunkBatcher(_FrameBatcher):
    """One shape, `[streams, chunk_frames]`. A row goes through one utterance after another."""

    chunk_frames: int

    def __post_init__(self) -> None:
        self._lengths = self.corpus.features.lengths
        self.chunk_frames = min(self.chunk_frames, int(self._lengths.max()))
        self._streams = min(self.batch_size, len(self._lengths))
        self._most_labels = max(len(each.labels) for each in self.corpus.examples)

    def steps(self, seed: EpochSeed) -> int:
        return max(map(len, self._plan(seed)))

    def makers(self, seed: EpochSeed, change: Change | None = None) -> Makers:
        @lru_cache(2 * self._streams)
        def read(index: int) -> np.ndarray:
            frames = self.corpus.features[index]
            return frames if change is None else change(index, frames, len(frames))

        return [partial(self._pad, read, chunks) for chunks in zip_longest(*self._plan(seed))]

    def _plan(self, seed: EpochSeed) -> list[list[_Chunk]]:
        """Each utterance goes to the stream that is free first."""
        plan: list[list[_Chunk]] = [[] for _ in range(self._streams)]
        free = [(0, row) for row in range(self._streams)]
        for index in np.random.default_rng(seed).permutation(len(self._lengths)).tolist():
            _, row = free[0]
            starts = range(0, self._lengths[index], self.chunk_frames)
            plan[row] += [_Chunk(index, start) for start in starts]
            heapq.heapreplace(free, (len(plan[row]), row))
        return plan

    def _pad(
        self, read: Callable[[int], np.ndarray], chunks: tuple[_Chunk | None, ...]
    ) -> FrameBatch:
        rows, width = self.share.padded(self._streams), self.corpus.features.dimension
        features = np.zeros((rows, self.chunk_frames, width), np.float32)
        labels, indices = np.zeros((rows, self._most_labels), np.int32), np.full(rows, -1, np.int32)
        lengths, final = np.zeros(rows, np.int32), np.zeros(rows, bool)
        for row, chunk in enumerate(chunks):
            if chunk is not None:
                index, start = chunk
                left, own_labels = self._lengths[index] - start, self.corpus.examples[index].labels
                lengths[row], final[row] = min(left, self.chunk_frames), left <= self.chunk_frames
                labels[row, : len(own_labels)], indices[row] = own_labels, index
                if row in self.share.own(rows):
                    features[row, : lengths[row]] = read(index)[start : start + lengths[row]]
        return FrameBatch(self._inputs(features, indices), lengths, labels, indices, final)
