"""The mean and deviation of nodes over a data set, in one pass and constant memory."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

# Keeps a feature that never varied from being amplified without bound.
LEAST_DEVIATION = 1e-3


class Accumulator:
    """Sums about the first frame seen, in float64, so that a large mean costs no precision."""

    def __init__(self) -> None:
        self.count, self._origin, self._sum, self._squares = 0, np.zeros(1), 0.0, 0.0

    @classmethod
    def of(cls, matrices: Iterable[Float[np.ndarray, "frames features"]]) -> "Accumulator":
        seen = cls()
        for frames in matrices:
            seen.add(np.asarray(frames))
        return seen

    def add(self, frames: Float[np.ndarray, "frames features"]) -> None:
        if not self.count and len(frames):
            self._origin = frames[0].astype(np.float64)
        centred = frames.astype(np.float64) - self._origin
        self.count += len(frames)
        self._sum += centred.sum(axis=0)
        self._squares += np.square(centred).sum(axis=0)

    @property
    def mean(self) -> Float[np.ndarray, " features"]:
        return self._origin + self._sum / self.count

    @property
    def inverse_deviation(self) -> Float[np.ndarray, " features"]:
        variance = self._squares / self.count - np.square(self._sum / self.count)
        return 1 / np.sqrt(np.maximum(variance, LEAST_DEVIATION**2))
