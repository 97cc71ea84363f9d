"""An epoch as batches of whole utterances, or as the chunks of parallel streams."""

import heapq
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from nnkit.data import Batcher
from nnkit.training.hybrid.corpus import AlignedCorpus, Example
from nnkit.training.hybrid.ports import Ports

Seed = tuple[int, int]
"""The run's seed and the epoch, which together fix an order."""


class FrameBatch(NamedTuple):
    """Arguments of a network's call, and what it should give.

    Attributes:
        labels: All those of each row's utterance, even if the row has only a chunk of it.
        final: The streams whose utterances end here; `None` if all are whole.
    """

    inputs: dict[str, np.ndarray]
    lengths: Int[np.ndarray, " batch"]
    labels: Int[np.ndarray, "batch labels"]
    final: Bool[np.ndarray, " batch"] | None = None


class Utterances:
    """Whole utterances, in a few length buckets."""

    def __init__(self, corpus: AlignedCorpus, ports: Ports, batch_size: int):
        labels: list[Any] = [each.labels for each in corpus.examples]
        features = [each.features for each in corpus.examples]
        self._batcher = Batcher(features, labels, batch_size=batch_size)
        self._ports, self._ivectors = ports, np.stack([each.ivector for each in corpus.examples])

    def steps(self, seed: Seed) -> int:
        return len(self._batcher)

    def epoch(self, seed: Seed | None = None) -> Iterator[FrameBatch]:
        for batch in self._batcher.epoch(None if seed is None else np.random.default_rng(seed)):
            inputs = _inputs(self._ports, batch.features, self._ivectors[batch.indices])
            yield FrameBatch(inputs, batch.lengths, batch.labels)


class _Chunk(NamedTuple):
    example: Example
    start: int


class Streams:
    """One shape, `[streams, chunk_frames]`. A row goes through one utterance after another."""

    def __init__(self, corpus: AlignedCorpus, ports: Ports, streams: int, chunk_frames: int):
        self._examples, self._ports, self._chunk_frames = corpus.examples, ports, chunk_frames
        self._streams = min(streams, len(corpus.examples))
        self._most_labels = max(len(each.labels) for each in corpus.examples)

    def steps(self, seed: Seed) -> int:
        return max(map(len, self._plan(seed)))

    def epoch(self, seed: Seed) -> Iterator[FrameBatch]:
        return map(self._pad, zip_longest(*self._plan(seed)))

    def _plan(self, seed: Seed) -> list[list[_Chunk]]:
        """Each utterance goes to the stream that is free first."""
        plan: list[list[_Chunk]] = [[] for _ in range(self._streams)]
        free = [(0, row) for row in range(self._streams)]
        for index in np.random.default_rng(seed).permutation(len(self._examples)):
            example, (_, row) = self._examples[index], free[0]
            starts = range(0, len(example.features), self._chunk_frames)
            plan[row] += [_Chunk(example, start) for start in starts]
            heapq.heapreplace(free, (len(plan[row]), row))
        return plan

    def _pad(self, chunks: tuple[_Chunk | None, ...]) -> FrameBatch:
        rows, first = self._streams, self._examples[0]
        features = np.zeros((rows, self._chunk_frames, first.features.shape[1]), np.float32)
        ivectors = np.zeros((rows, len(first.ivector)), np.float32)
        labels = np.zeros((rows, self._most_labels), np.int32)
        lengths, final = np.zeros(rows, np.int32), np.zeros(rows, bool)
        for row, chunk in enumerate(chunks):
            if chunk is not None:
                example, start = chunk
                frames = example.features[start : start + self._chunk_frames]
                features[row, : len(frames)], lengths[row] = frames, len(frames)
                labels[row, : len(example.labels)], ivectors[row] = example.labels, example.ivector
                final[row] = start + len(frames) == len(example.features)
        return FrameBatch(_inputs(self._ports, features, ivectors), lengths, labels, final)


def _inputs(ports: Ports, features: np.ndarray, ivectors: np.ndarray) -> dict[str, np.ndarray]:
    return {ports.features: features} | ({ports.ivector: ivectors} if ports.ivector else {})
