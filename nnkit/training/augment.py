"""Random changes to training features: duration, ends, loudness and masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pydantic
from jaxtyping import Float

from nnkit._core.settings import Settings
from nnkit.data import FeatureConfig
from nnkit.data.features import Features

Mean = Float[np.ndarray, " features"]


class MaskConfig(Settings):
    """SpecAugment's masks (Park et al., 2019), drawn anew every epoch.

    Attributes:
        masks: How many bands of features, and spans of frames, are set to the mean.
        mask_features: The widest band, as a share of the features.
        mask_frames: The longest span, as a share of the utterance.
    """

    masks: int = pydantic.Field(default=0, ge=0, le=16)
    mask_features: float = pydantic.Field(default=0.15, ge=0, le=1)
    mask_frames: float = pydantic.Field(default=0.1, ge=0, le=1)


class AugmentConfig(MaskConfig):
    """Random changes to each training utterance, drawn anew every epoch. All are off by default.

    Attributes:
        stretch: Changes the duration by up to this share.
        trim_frames: Cuts up to this many frames, and at most a quarter, off each end.
        warp_frames: SpecAugment's time warp: moves a point inside by up to this many frames.
        gain_db: The standard deviation of a change in loudness.
    """

    stretch: float = pydantic.Field(default=0.0, ge=0, le=0.5)
    trim_frames: int = pydantic.Field(default=0, ge=0, le=1000)
    warp_frames: int = pydantic.Field(default=0, ge=0, le=1000)
    gain_db: float = pydantic.Field(default=0.0, ge=0, le=60)


class _Config(Protocol):
    seed: int
    features: FeatureConfig
    augment: AugmentConfig

    def has_room(self, frames: int, labels: Sequence[int]) -> bool: ...


def utterance_rng(seed: int, epoch: int, index: int) -> np.random.Generator:
    """Each utterance has its own, so that it is changed alike by whichever process reads it."""
    return np.random.default_rng((seed, epoch, index + 1))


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

    config: _Config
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
