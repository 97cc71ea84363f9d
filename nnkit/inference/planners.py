"""Which chunks share a batch, and in what shape. Each shape is compiled, so there are few."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from nnkit._core.sizes import ceil_div, round_up
from nnkit.data.batching import round_size
from nnkit.graph import Network, Schedule
from nnkit.graph.run.layouts import Margins
from nnkit.inference.chunks import Chunk, Context

# A loop needs many rows for its products to run at speed. Anything else is best kept in cache.
RECURRENT_BATCH_FRAMES, BATCH_FRAMES = 10_000, 2_500
MAX_ROWS = 128
# The rows' context may come to this many times a batch's frames.
MAX_CONTEXT_RATIO = 4
# Compiling takes about as long as computing this many frames.
COMPILE_FRAMES = 25_000
# After this many padded shapes, one is added only for a longer chunk, and is much longer.
MAX_OPTIONAL_SHAPES = 6
SHORT_JOB_FRAMES = 2048
TIME_STEP = 64

PACKED_LOOP_ROWS, PACKED_TIME = 8, 2048
MAX_CANDIDATES = 2048
# A packed row takes as many sequences as would fit if they averaged this many frames.
MIN_MEAN_FRAMES = 16
# About the share of a packed row that is left empty.
SLACK = 0.04
TRIED_TIMES = 6


class Shape(NamedTuple):
    """The size of a batch. If it is packed, a row holds up to `sequences`, end to end."""

    time: int
    rows: int
    sequences: int = 0


class Plan(NamedTuple):
    """A batch's shape, and the chunks in each of its rows."""

    shape: Shape
    rows: list[list[Chunk]]


class Planner(ABC):
    """Makes batches of about `batch_frames` frames, out of chunks that have the same context."""

    batch_frames: int

    def note(self, length: int) -> None:  # noqa: B027
        """Is told the length of each chunk as it is read."""

    @abstractmethod
    def plan(self, waiting: Iterator[Chunk], ended: bool) -> Plan:
        """The first waiting chunk, with others. If the input has `ended`, no more will come."""


class PaddedPlanner(Planner):
    """Gives each chunk a row, and adds a shape once the padding saved outweighs compiling it."""

    def __init__(self, batch_frames: int, context: Context):
        self.batch_frames = batch_frames
        rows = MAX_CONTEXT_RATIO * batch_frames // max(sum(context or ()), 1)
        self._most_rows = min(rows, MAX_ROWS)
        self._shapes, self._lengths = list[Shape](), Counter[int]()

    def note(self, length: int) -> None:
        self._lengths[length] += 1

    def plan(self, waiting: Iterator[Chunk], ended: bool) -> Plan:
        oldest = next(waiting)
        self._update_shapes(ended)
        shape = next(shape for shape in self._shapes if shape.time >= oldest.length)
        fitting = (chunk for chunk in waiting if chunk.length <= shape.time)
        chunks = [oldest, *sorted(fitting, key=lambda chunk: -chunk.length)]
        return Plan(shape, [[chunk] for chunk in chunks[: shape.rows]])

    def _update_shapes(self, ended: bool) -> None:
        lengths, counts = np.array(sorted(self._lengths.items())).T
        longest = self._shapes[-1].time if self._shapes else 0
        if lengths[-1] > longest:
            growth = 4 if len(self._shapes) >= MAX_OPTIONAL_SHAPES else 1.5
            self._add(max(lengths[-1], 0 if ended else int(growth * longest)), counts.sum(), ended)
        while len(self._shapes) < MAX_OPTIONAL_SHAPES:
            times = np.array([shape.time for shape in self._shapes])
            padded = times[np.searchsorted(times, lengths)]
            # A new shape takes the chunks up to its length that share their present shape.
            taken = np.cumsum(counts)
            taken -= np.concatenate([[0], taken])[np.searchsorted(padded, padded)]
            best = (taken * (padded - lengths)).argmax()
            if taken[best] * (padded[best] - lengths[best]) <= COMPILE_FRAMES:
                break
            self._add(lengths[best], int(taken[best]), ended)

    def _add(self, time: int, chunks: int, ended: bool) -> None:
        if ended and chunks * time <= SHORT_JOB_FRAMES:
            # So that the compilation cache has this shape for the next short job.
            time = round_size(int(time), TIME_STEP)
        rows = max(min(self.batch_frames // time, self._most_rows), 1)
        if ended:
            rows = ceil_div(chunks, ceil_div(chunks, rows))
        self._shapes = sorted([*self._shapes, Shape(int(time), int(rows))])


@dataclass
class PackedPlanner(Planner):
    """Fills rows of `time` frames with whole utterances, so that one shape serves most lengths.

    Attributes:
        slot: From a sequence's length to the frames of a row that it takes, with its padding.
    """

    slot: Callable[[int], int]
    batch_frames: int
    time: int

    def plan(self, waiting: Iterator[Chunk], ended: bool) -> Plan:
        chunks = [*islice(waiting, MAX_CANDIDATES)]
        shape, rows = self._fill([self.slot(chunk.length) for chunk in chunks])
        return Plan(shape, [[chunks[index] for index in row] for row in rows])

    def saves_work(self, lengths: Sequence[int]) -> bool:
        """Whether it beats padding to the longest, where a layer computes half of the context."""
        packed = sum(map(self.slot, lengths)) * (1 + SLACK)
        padded = len(lengths) * (max(lengths) + self.slot(max(lengths))) / 2
        return self.batch_frames / 2 < packed < padded

    def fitted(self, lengths: Sequence[int]) -> "PackedPlanner":
        """A planner for these utterances and no more, whose last batch is not mostly empty."""
        slots, rows = [*map(self.slot, lengths)], self._shape(0).rows
        even = ceil_div(sum(slots), ceil_div(sum(slots), self.batch_frames) * rows)
        least = max(even, min(max(slots), self.time))
        times = {round_up(int(least * (1 + SLACK * n)), TIME_STEP) for n in range(TRIED_TIMES)}
        planners = (replace(self, batch_frames=rows * time, time=time) for time in sorted(times))
        return min(planners, key=lambda planner: planner._frames_computed(slots))

    def _fill(self, slots: Sequence[int]) -> tuple[Shape, list[list[int]]]:
        """The indices of the slots in each row, by best fit. The first is always among them."""
        shape = self._shape(slots[0])
        rows, free = [list[int]() for _ in range(shape.rows)], [shape.time] * shape.rows
        for index, slot in enumerate(slots):
            fitting = (
                n for n, row in enumerate(rows) if slot <= free[n] and len(row) < shape.sequences
            )
            if (row := min(fitting, key=free.__getitem__, default=None)) is not None:
                rows[row].append(index)
                free[row] -= slot
        return shape, rows

    def _frames_computed(self, slots: Sequence[int]) -> int:
        frames = 0
        while slots:
            shape, rows = self._fill(slots)
            taken = {index for row in rows for index in row}
            slots = [slot for index, slot in enumerate(slots) if index not in taken]
            frames += shape.rows * shape.time
        return frames

    def _shape(self, slot: int) -> Shape:
        time = self.time
        while time < slot:
            time *= 2
        return Shape(time, max(self.batch_frames // time, 1), time // MIN_MEAN_FRAMES)


class PlannerChoice:
    """The two ways to batch for one network. A packed loop's batch aims at `most_frames` or fewer.

    Attributes:
        padded_frames: The frames in a padded batch.
        packed_frames: The frames in a packed batch; 0 if the network is never packed.
    """

    def __init__(self, network: Network, schedule: Schedule, most_frames: int):
        loops, lstm_nodes = network.loops(), network.find(kind="Recurrent")
        self.padded_frames = RECURRENT_BATCH_FRAMES if loops or lstm_nodes else BATCH_FRAMES
        # Subsampling takes the place of folding, which would have widened the loop.
        rows = PACKED_LOOP_ROWS * min(schedule.subsampling, 2)
        rows = max(min(rows, most_frames // PACKED_TIME), ceil_div(PACKED_LOOP_ROWS, 2))
        rows, time = (rows, PACKED_TIME) if loops else (1, 2 * PACKED_TIME)
        # An LSTM node would unpack its rows again.
        self.packed_frames = 0 if lstm_nodes else rows * time
        self._packed = PackedPlanner(Margins.of(schedule).slot, rows * time, time)

    def choose(self, context: Context, lengths: Sequence[int], ended: bool) -> Planner:
        """Picks the planner for chunks with this context, by the lengths of the first ones."""
        if context is not None or not self.packed_frames or not self._packed.saves_work(lengths):
            return PaddedPlanner(self.padded_frames, context)
        all_known = ended and len(lengths) <= MAX_CANDIDATES
        return self._packed.fitted(lengths) if all_known else self._packed
