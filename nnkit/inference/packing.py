"""Fills the rows of one batch shape with whole utterances, end to end."""

from collections.abc import Callable, Iterable, Sequence

from nnkit._core.sizes import ceil_div, round_up
from nnkit.inference.shapes import Shape

# A row has places for sequences that average this many frames.
FRAMES_A_PLACE = 16
# About the share of a row that is left over.
SLACK = 0.04
TRIED_TIMES = 6


class Packer:
    """A longer row is filled as well as a short one, so few shapes serve any lengths.

    Args:
        slot: The frames of a row that a sequence takes, with its padding.
    """

    def __init__(self, slot: Callable[[int], int], batch_frames: int, time: int):
        self.slot, self.batch_frames, self.time = slot, batch_frames, time

    def saves_work(self, lengths: Sequence[int]) -> bool:
        """Than padding to the longest, where a layer computes on average half of the context."""
        packed = sum(map(self.slot, lengths)) * (1 + SLACK)
        padded = len(lengths) * (max(lengths) + self.slot(max(lengths))) / 2
        return self.batch_frames / 2 < packed < padded

    def fitted(self, lengths: Sequence[int]) -> "Packer":
        """For these pieces and no more, so that the last batch is not mostly empty."""
        slots, rows = [*map(self.slot, lengths)], self._shape(0).rows
        even = ceil_div(sum(slots), ceil_div(sum(slots), self.batch_frames) * rows)
        least = max(even, min(max(slots), self.time))
        times = sorted({round_up(int(least * (1 + SLACK * n)), 64) for n in range(TRIED_TIMES)})
        packers = (Packer(self.slot, rows * time, time) for time in times)
        return min(packers, key=lambda packer: packer._frames(lengths))

    def fill(self, lengths: Iterable[int]) -> tuple[Shape, list[list[int]]]:
        """The positions in `lengths` that go in each row. The first is always among them."""
        slots = [*map(self.slot, lengths)]
        shape = self._shape(slots[0])
        rows, room = [list[int]() for _ in range(shape.rows)], [shape.time] * shape.rows
        for index, slot in enumerate(slots):
            fitting = (
                n for n, row in enumerate(rows) if slot <= room[n] and len(row) < shape.places
            )
            if (row := min(fitting, key=room.__getitem__, default=None)) is not None:
                rows[row].append(index)
                room[row] -= slot
        return shape, rows

    def _frames(self, lengths: Sequence[int]) -> int:
        frames = 0
        while lengths:
            shape, rows = self.fill(lengths)
            taken = {index for row in rows for index in row}
            lengths = [length for index, length in enumerate(lengths) if index not in taken]
            frames += shape.rows * shape.time
        return frames

    def _shape(self, slot: int) -> Shape:
        time = self.time
        while time < slot:
            time *= 2
        return Shape(time, max(self.batch_frames // time, 1), time // FRAMES_A_PLACE)
