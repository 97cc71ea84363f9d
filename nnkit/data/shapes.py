"""Batches for decoding whose shapes recur from call to call, so that few are compiled."""

from collections.abc import Iterator, Sequence

import numpy as np

from nnkit.data.batching import DECODING_BATCH_SIZE, Batch, decoding_batches
from nnkit.data.features import Features


def recurring_batches(
    features: Sequence[Features], dimension: int, batch_size: int = DECODING_BATCH_SIZE
) -> Iterator[Batch]:
    """`decoding_batches`, with the rows and frames padded to 1, 2, 3, 4, 6, 8, 12..."""
    return map(_padded, decoding_batches(features, dimension, batch_size))


def _padded(batch: Batch) -> Batch:
    rows, time = ((0, _rounded_up(size) - size) for size in batch.features.shape[:2])
    return batch._replace(
        features=np.pad(batch.features, (rows, time, (0, 0))),
        lengths=np.pad(batch.lengths, rows),
        labels=np.pad(batch.labels, (rows, (0, 0))),
        label_lengths=np.pad(batch.label_lengths, rows),
        indices=np.pad(batch.indices, rows, constant_values=-1),
    )


def _rounded_up(size: int) -> int:
    step = 1 << max(size.bit_length() - 2, 0)
    return -(-size // step) * step
