"""Chooses a few batch shapes, since each one has to be compiled."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from nnkit._core.sizes import ceil_div, round_up

# Compiling takes about as long as computing this many frames.
COMPILE_FRAMES = 25_000
# After this many shapes, one is added only for a longer piece, and with much room to spare.
FREELY_CHOSEN = 6
SHORT_JOB_FRAMES = 2048


class Shape(NamedTuple):
    """If there are `places`, a row holds up to that many pieces, end to end."""

    time: int
    rows: int
    places: int = 0


class Shapes:
    """Adds a shape once the padding that it would have saved outweighs compiling it."""

    def __init__(self, batch_frames: int, most_rows: int):
        self.batch_frames, self.most_rows = batch_frames, most_rows
        self.shapes: list[Shape] = []
        self._lengths = Counter[int]()

    def see(self, length: int) -> None:
        self._lengths[length] += 1

    def choose(self, length: int, ended: bool) -> Shape:
        """For a piece that has been seen. If the input has `ended`, all of them have."""
        lengths, counts = np.array(sorted(self._lengths.items())).T
        longest = self.shapes[-1].time if self.shapes else 0
        if lengths[-1] > longest:
            growth = 4 if len(self.shapes) >= FREELY_CHOSEN else 1.5
            self._add(max(lengths[-1], 0 if ended else int(growth * longest)), counts.sum(), ended)
        while len(self.shapes) < FREELY_CHOSEN:
            times = np.array([shape.time for shape in self.shapes])
            padded = times[np.searchsorted(times, lengths)]
            # A new shape takes the pieces up to its length that share their present shape.
            taken = np.cumsum(counts)
            taken -= np.concatenate([[0], taken])[np.searchsorted(padded, padded)]
            best = (taken * (padded - lengths)).argmax()
            if taken[best] * (padded[best] - lengths[best]) <= COMPILE_FRAMES:
                break
            self._add(lengths[best], int(taken[best]), ended)
        return next(shape for shape in self.shapes if shape.time >= length)

    def _add(self, time: int, pieces: int, ended: bool) -> None:
        if ended and pieces * time <= SHORT_JOB_FRAMES:
            # So that the compilation cache has this shape for the next short job.
            time = round_up(time, max(1 << int(time).bit_length(), 256) // 4)
        rows = max(min(self.batch_frames // time, self.most_rows), 1)
        if ended:
            rows = ceil_div(pieces, ceil_div(pieces, rows))
        self.shapes = sorted([*self.shapes, Shape(int(time), int(rows))])
