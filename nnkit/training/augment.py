"""Random changes to training features."""

import numpy as np
from jaxtyping import Float

from nnkit.data.features import Features
from nnkit.training.config import AugmentConfig


def augment(frames, mean, config, rng):
    count = len(frames)
    start, end = rng.uniform(0, config.trim * (count - 1), 2)
    length = max(round((count - start - end) * (1 + rng.uniform(-1, 1) * config.stretch)), 1)
    frames = frames[np.rint(np.linspace(start, count - 1 - end, length)).astype(int)]
    frames = frames + np.float32(rng.normal(0, config.gain))
    for _ in range(config.masks):
        frames[_span(length, config.mask_frames, rng)] = mean
        band = _span(len(mean), config.mask_features, rng)
        frames[:, band] = mean[band]
    return frames


def _span(size: int, share: float, rng: np.random.Generator) -> slice:
    width = rng.integers(int(size * share) + 1)
    start = rng.integers(size - width + 1)
    return slice(start, start + width)
