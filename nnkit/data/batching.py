"""Padded batches in a few fixed shapes, so that a jitted step compiles only a few times."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nnkit._core.sizes import ceil_div, round_up

# Long recordings go in smaller batches, so that memory does not grow with the batch size.
MAX_BATCH_FRAMES = 1 << 16
# Batches hold similar lengths, but sort by a length this uncertain so that epochs differ.
LENGTH_JITTER = 0.15
DECODING_BATCH_SIZE = 32
# In decoding, padding is cheap, since loops stop at the longest sequence, and compiling is not.
DECODING_BUCKET = 512


class Batch(NamedTuple):
    """Some utterances' features and labels, padded with zeros to one shape.

    A row that only fills the shape has no frames or labels.

    Attributes:
        features: The frames, as float32 `[batch, time, features]`.
        lengths: Each row's number of frames.
        labels: The token ids, `[batch, labels]`.
        label_lengths: Each row's number of labels.
        indices: Each row's position among the batcher's utterances; -1 if it only fills the shape.
    """

    features: Float[np.ndarray, "batch time features"]
    lengths: Int[np.ndarray, " batch"]
    labels: Int[np.ndarray, "batch labels"]
    label_lengths: Int[np.ndarray, " batch"]
    indices: Int[np.ndarray, " batch"]


class Share(NamedTuple):
    """A process's part of each batch, whose rows are a multiple of all the processes' devices."""

    process: int = 0
    processes: int = 1
    devices: int = 1

    def padded(self, rows: int) -> int:
        return round_up(rows, self.devices)

    def own(self, rows: int) -> range:
        each = rows // self.processes
        return range(self.process * each, (self.process + 1) * each)


WHOLE = Share()
Change = Callable[[int, np.ndarray, int], np.ndarray]
"""From an utterance's index, its frames and the most that fit, to the frames to use instead."""


def lengths_of(features: Sequence[np.ndarray]) -> Int[np.ndarray, " utterances"]:
    """Features on disk know theirs without being read."""
    known = getattr(features, "lengths", None)
    return np.array([len(frames) for frames in features] if known is None else known, np.int32)


def round_size(size: int, least_step: int = 1) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12..., so that separate calls share compiled shapes."""
    return round_up(size, max((1 << size.bit_length()) // 4, least_step))


class _Bucket(NamedTuple):
    """Its batches take `batch_size` members each, and are padded to the other three sizes."""

    members: Int[np.ndarray, " members"]
    batch_size: int
    rows: int
    time: int
    labels: int


class Batcher:
    """Makes padded batches of utterances with similar lengths, in a few shapes.

    It groups the utterances into buckets, each at most half as long as the one before, and a
    bucket's batches all have one shape. Long utterances go in smaller batches.

    Args:
        features: Each utterance's `[frames, features]` matrix, in a list or a `FeatureStore`.
        labels: Each utterance's token ids, if there are any.
        batch_size: The most utterances in a batch.
        shortest_bucket: A bucket of at most this many frames takes all shorter utterances too.
        share: This process's index, and the numbers of processes and devices. The rows are padded
            to a multiple of the devices, and only this process's rows get their features.
        round_shapes: Pads the rows and the frames to 1, 2, 3, 4, 6, 8, 12 and so on, so that
            batchers of other utterances have the same shapes.

    Raises:
        ValueError: `batch_size` is below 1, or `labels` is not as long as `features`.
    """

    def __init__(
        self,
        features: Sequence[Float[np.ndarray, "frames features"]],
        labels: Sequence[Sequence[int]] | None = None,
        *,
        batch_size: int,
        shortest_bucket: int = 64,
        share: Share = WHOLE,
        round_shapes: bool = False,
    ):
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}, expected at least 1.")
        if labels is not None and len(labels) != len(features):
            raise ValueError(f"labels has {len(labels)} entries, expected {len(features)}.")
        self._features, self._share = features, share
        self._width = features[0].shape[1] if len(features) else 0
        self._labels = [()] * len(features) if labels is None else labels
        self._lengths = lengths_of(features)
        self._buckets: list[_Bucket] = []
        remaining = np.arange(len(features))
        while remaining.size:
            time = max(int(self._lengths[remaining].max()), 1)
            fits = (2 * self._lengths[remaining] > time) | (time <= shortest_bucket)
            members, remaining = remaining[fits], remaining[~fits]
            size = min(batch_size, len(members), max(MAX_BATCH_FRAMES // time, 1))
            rows, time = (round_size(size), round_size(time)) if round_shapes else (size, time)
            most_labels = max(len(self._labels[index]) for index in members)
            self._buckets.append(
                _Bucket(members, size, share.padded(rows), time, max(most_labels, 1))
            )

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return sum(ceil_div(len(bucket.members), bucket.batch_size) for bucket in self._buckets)

    def epoch(self, rng: np.random.Generator | None = None) -> Iterator[Batch]:
        """Goes through the utterances once, a batch at a time.

        Args:
            rng: Shuffles the batches, and varies which utterances share one. Without it, the
                buckets come longest first, and each is in order of length.

        Returns:
            The batches, each of which is read and padded when it is asked for.
        """
        return (make() for make in self.makers(rng))

    def makers(
        self, rng: np.random.Generator | None = None, change: Change | None = None
    ) -> list[Callable[[], Batch]]:
        """Plans an epoch, so that its batches can be made later, or in other threads.

        Args:
            rng: Shuffles the batches, as for `epoch`.
            change: Augments an utterance. From its index, its frames and the most frames that
                fit, it gives the frames to use instead.

        Returns:
            A function for each batch, in order, that reads and pads it.
        """
        order = self._lengths
        if rng is not None:
            order = order * rng.lognormal(0, LENGTH_JITTER, len(order))
        groups = []
        for bucket in self._buckets:
            members = bucket.members[np.argsort(order[bucket.members], kind="stable")]
            starts = range(0, len(members), bucket.batch_size)
            groups += [(bucket, members[start : start + bucket.batch_size]) for start in starts]
        positions = range(len(groups)) if rng is None else rng.permutation(len(groups))
        return [partial(self._pad, *groups[position], change) for position in positions]

    def _pad(
        self, bucket: _Bucket, members: Int[np.ndarray, " members"], change: Change | None
    ) -> Batch:
        _, _, rows, time, most_labels = bucket
        batch = Batch(
            features=np.zeros((rows, time, self._width), np.float32),
            lengths=np.zeros(rows, np.int32),
            labels=np.zeros((rows, most_labels), np.int32),
            label_lengths=np.zeros(rows, np.int32),
            indices=np.full(rows, -1, np.int32),
        )
        for row, index in enumerate(members.tolist()):
            labels = self._labels[index]
            batch.labels[row, : len(labels)], batch.label_lengths[row] = labels, len(labels)
            batch.indices[row], batch.lengths[row] = index, self._lengths[index]
            if row in self._share.own(rows):
                frames = self._features[index]
                frames = frames if change is None else change(index, frames, time)
                batch.features[row, : len(frames)], batch.lengths[row] = frames, len(frames)
        return batch


def decoding_batches(
    features: Sequence[Float[np.ndarray, "frames features"]],
    dimension: int,
    batch_size: int = DECODING_BATCH_SIZE,
) -> Iterator[Batch]:
    """In shapes that recur from call to call, so that few are compiled."""
    for index, frames in enumerate(features):
        if np.shape(frames)[1:] != (dimension,):
            raise ValueError(
                f"features[{index}] has shape {np.shape(frames)}, expected "
                f"(frames, {dimension}): one matrix per utterance."
            )
    options = {"batch_size": batch_size, "shortest_bucket": DECODING_BUCKET, "round_shapes": True}
    return Batcher(features, **options).epoch()
