"""Random changes to training features: duration, ends, loudness and masks."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from nnkit.data import Batch
from nnkit.data.features import Features
from nnkit.training.config import RecogniserConfig


@dataclass(frozen=True)
class Augmenter:
    """Applies `config.augment`. Masked values become `mean`, which the model normalises to zero."""

    config: RecogniserConfig
    mean: Float[np.ndarray, " features"]
    rng: np.random.Generator

    def __call__(self, batch: Batch) -> Batch:
        features, lengths = np.zeros_like(batch.features), batch.lengths.copy()
        for row in np.flatnonzero(lengths):
            frames = batch.features[row, : lengths[row]]
            retimed = self._retime(frames, longest=features.shape[1])
            labels = batch.labels[row, : batch.label_lengths[row]].tolist()
            if self.config.has_room(len(retimed), labels):
                frames = retimed
            features[row, : len(frames)], lengths[row] = (
                self._mask(self._amplify(frames)),
                len(frames),
            )
        return batch._replace(features=features, lengths=lengths)

    def _retime(self, frames: Features, longest: int) -> Features:
        settings = self.config.augment
        head, tail = self.rng.uniform(0, settings.trim_frames, 2).clip(max=(len(frames) - 1) / 4)
        factor = 1 + self.rng.uniform(-settings.stretch, settings.stretch)
        length = np.clip(round((len(frames) - head - tail) * factor), 1, longest)
        return frames[np.rint(np.linspace(head, len(frames) - 1 - tail, length)).astype(int)]

    def _amplify(self, frames: Features) -> Features:
        decibels = self.rng.normal(0, self.config.augment.gain_db)
        return frames + self.config.features.offset_for_gain(decibels)

    def _mask(self, frames: Features) -> Features:
        settings = self.config.augment
        for _ in range(settings.masks):
            frames[self._span(len(frames), settings.mask_frames)] = self.mean
            band = self._span(len(self.mean), settings.mask_features)
            frames[:, band] = self.mean[band]
        return frames

    def _span(self, size: int, widest_share: float) -> slice:
        width = self.rng.integers(int(size * widest_share) + 1)
        start = self.rng.integers(size - width + 1)
        return slice(start, start + width)
