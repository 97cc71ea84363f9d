"""Random changes to training features: duration, ends, loudness and masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from nnkit.data.features import Features
from nnkit.graph.edit.precomputing import Accumulator
from nnkit.training.config import RecogniserConfig
from nnkit.training.loop_config import MaskConfig
from nnkit.training.sampling import sample_of

Mean = Float[np.ndarray, " features"]


def utterance_rng(seed: int, epoch: int, index: int) -> np.random.Generator:
    """Each utterance has its own, so that it is changed alike by whichever process reads it."""
    return np.random.default_rng((seed, epoch, index + 1))


def mask_value(settings: MaskConfig, features: Sequence[Features]) -> Mean:
    """The features are not read if there are no masks."""
    if not settings.masks:
        return np.zeros(0, np.float32)
    return Accumulator.of(sample_of(features)).mean.astype(np.float32)


def masked(
    frames: Features, settings: MaskConfig, mean: Mean, rng: np.random.Generator
) -> Features:
    """Masked values become `mean`, which a model normalises to zero."""

    def span(size: int, widest_share: float) -> slice:
        width = rng.integers(int(size * widest_share) + 1)
        start = rng.integers(size - width + 1)
        return slice(start, start + width)

    frames = frames.copy()
    for _ in range(settings.masks):
        frames[span(len(frames), settings.mask_frames)] = mean
        band = span(len(mean), settings.mask_features)
        frames[:, band] = mean[band]
    return frames


@dataclass(frozen=True)
class Augmenter:
    """Applies `config.augment`, as a `Batcher`'s `change`."""

    config: RecogniserConfig
    mean: Mean
    labels: Sequence[Sequence[int]]
    epoch: int

    def __call__(self, index: int, frames: Features, longest: int) -> Features:
        settings = self.config.augment
        if not len(frames) or settings == type(settings)():
            return frames
        rng = utterance_rng(self.config.seed, self.epoch, index)
        sources = self._retimed(len(frames), longest, rng)
        if self.config.has_room(len(sources), self.labels[index]):
            frames = frames[sources]
        gain = self.config.features.offset_for_gain(rng.normal(0, settings.gain_db))
        return masked(frames + gain, settings, self.mean, rng)

    def _retimed(self, count: int, longest: int, rng: np.random.Generator) -> np.ndarray:
        """The old frame that each new one is."""
        settings = self.config.augment
        head, tail = rng.uniform(0, settings.trim_frames, 2).clip(max=(count - 1) / 4)
        factor = 1 + rng.uniform(-settings.stretch, settings.stretch)
        length = min(max(round((count - head - tail) * factor), 1), longest)
        reach = min(settings.warp_frames / count, 0.2)
        point = rng.uniform(2 * reach, 1 - 2 * reach)
        knots = [0, point + rng.uniform(-reach, reach), 1], [0, point, 1]
        progress = np.interp(np.linspace(0, 1, length), *knots)
        return np.rint(head + progress * (count - 1 - head - tail)).astype(int)
