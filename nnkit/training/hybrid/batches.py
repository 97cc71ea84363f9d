"""An epoch as batches of whole utterances, or as the chunks of parallel streams."""

import heapq
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from nnkit.data import Batch, Batcher
from nnkit.data.batching import WHOLE, Change, Share
from nnkit.training.hybrid.corpus import AlignedCorpus
from nnkit.training.hybrid.ports import Ports

Seed = tuple[int, int]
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


class Utterances:
    """Whole utterances, in a few length buckets."""

    def __init__(self, corpus: AlignedCorpus, ports: Ports, batch_size: int, share: Share = WHOLE):
        labels: list[Any] = [each.labels for each in corpus.examples]
        self._batcher = Batcher(corpus.features, labels, batch_size=batch_size, share=share)
        self._inputs = _Inputs(corpus, ports)

    def steps(self, seed: Seed) -> int:
        return len(self._batcher)

    def epoch(self) -> Iterator[FrameBatch]:
        return (make() for make in self.makers())

    def makers(self, seed: Seed | None = None, change: Change | None = None) -> Makers:
        rng = None if seed is None else np.random.default_rng(seed)
        return [partial(self._convert, make) for make in self._batcher.makers(rng, change)]

    def _convert(self, make: Callable[[], Batch]) -> FrameBatch:
        features, lengths, labels, _, indices = make()
        return FrameBatch(self._inputs(features, indices), lengths, labels, indices)


class _Chunk(NamedTuple):
    example: int
    start: int


class Streams:
    """One shape, `[streams, chunk_frames]`. A row goes through one utterance after another."""

    def __init__(
        self, corpus: AlignedCorpus, ports: Ports, streams: int, chunk_frames: int, share: Share
    ):
        self._corpus, self._share = corpus, share
        self._inputs, self._lengths = _Inputs(corpus, ports), corpus.features.lengths
        self._chunk_frames = min(chunk_frames, int(self._lengths.max()))
        self._streams = min(streams, len(corpus.examples))
        self._most_labels = max(len(each.labels) for each in corpus.examples)

    def steps(self, seed: Seed) -> int:
        return max(map(len, self._plan(seed)))

    def makers(self, seed: Seed, change: Change | None = None) -> Makers:
        @lru_cache(2 * self._streams)
        def read(index: int) -> np.ndarray:
            frames = self._corpus.features[index]
            return frames if change is None else change(index, frames, len(frames))

        return [partial(self._pad, read, chunks) for chunks in zip_longest(*self._plan(seed))]

    def _plan(self, seed: Seed) -> list[list[_Chunk]]:
        """Each utterance goes to the stream that is free first."""
        plan: list[list[_Chunk]] = [[] for _ in range(self._streams)]
        free = [(0, row) for row in range(self._streams)]
        for index in np.random.default_rng(seed).permutation(len(self._lengths)).tolist():
            _, row = free[0]
            starts = range(0, self._lengths[index], self._chunk_frames)
            plan[row] += [_Chunk(index, start) for start in starts]
            heapq.heapreplace(free, (len(plan[row]), row))
        return plan

    def _pad(
        self, read: Callable[[int], np.ndarray], chunks: tuple[_Chunk | None, ...]
    ) -> FrameBatch:
        rows, width = self._share.padded(self._streams), self._corpus.features.dimension
        features = np.zeros((rows, self._chunk_frames, width), np.float32)
        labels, indices = np.zeros((rows, self._most_labels), np.int32), np.full(rows, -1, np.int32)
        lengths, final = np.zeros(rows, np.int32), np.zeros(rows, bool)
        for row, chunk in enumerate(chunks):
            if chunk is not None:
                index, start = chunk
                left, own_labels = self._lengths[index] - start, self._corpus.examples[index].labels
                lengths[row], final[row] = min(left, self._chunk_frames), left <= self._chunk_frames
                labels[row, : len(own_labels)], indices[row] = own_labels, index
                if row in self._share.own(rows):
                    features[row, : lengths[row]] = read(index)[start : start + lengths[row]]
        return FrameBatch(self._inputs(features, indices), lengths, labels, indices, final)


class _Inputs:
    def __init__(self, corpus: AlignedCorpus, ports: Ports):
        self._ports, self._ivectors = ports, np.stack([each.ivector for each in corpus.examples])

    def __call__(self, features: np.ndarray, indices: np.ndarray) -> dict[str, np.ndarray]:
        ivector = {self._ports.ivector: self._ivectors[indices]} if self._ports.ivector else {}
        return {self._ports.features: features} | ivector
