"""How sequences lie in a batch: one to a row, or several end to end.

A layout maps the static positions of a grid to times within sequences. All masks follow from that.
"""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from nnkit._core.sizes import ceil_div, round_up
from nnkit.functional.rows import Mask
from nnkit.functional.windows import gather, take
from nnkit.graph.run.grids import Grid, Value, fold
from nnkit.graph.schedule.schedule import Schedule
from nnkit.graph.schedule.spans import Span
from nnkit.layers.component import masked


class Clock(NamedTuple):
    """For each `[batch, position]`: the time in its sequence, and that one's length and number."""

    times: Any
    lengths: Any
    sequences: Any = None


class Layout:
    """One sequence to a row, so that a position is a time.

    Attributes:
        aligned: Every row's sequence starts at position 0.
    """

    aligned = True

    def __init__(self, schedule: Schedule, batch: int, time: int, lengths: Array | None):
        self.schedule, self.batch, self.time, self.lengths = schedule, batch, time, lengths
        self._masks: dict[tuple, Mask] = {}

    def grid(self, name: str) -> Grid:
        span = self.schedule.spans[name]
        first = int(span.first)
        # At least one period, so that no array is empty.
        stop = max(int(span.stop(self.time)), first + self.schedule.modulus)
        return Grid(first, stop, self.schedule.modulus, self.schedule.residues[name])

    def clock(self, grid: Grid) -> Clock:
        lengths = np.int32(self.time) if self.lengths is None else self.lengths[:, None]
        return Clock(grid.positions[None], lengths)

    def stop(self, name: str) -> Int[Array, " batch"] | int:
        """The position in each row from which a node has nothing more to compute."""
        span = self.schedule.spans[name]
        if self.lengths is None:
            return int(span.stop(self.time))
        return jnp.where(self.lengths > 0, span.stop(self.lengths), int(span.first))

    def readable_grid(self, name: str) -> Grid:
        """A node's grid, with any earlier frames that can be read too."""
        return self.grid(name)

    def fold_rows(self, grid: Grid, phases: int, rows: Any) -> Array:
        """`fold` for a mask or the times of a grid, which gain an axis of one feature."""
        return fold(jnp.broadcast_to(rows, (self.batch, grid.size))[..., None], phases)

    def within(self, grid: Grid, span: Span, shift: int = 0) -> Mask:
        """Where the time plus `shift` is in `span`; `None` if that is everywhere."""
        key = grid, span.key, shift
        if key not in self._masks:
            times, lengths, _ = self.clock(grid)
            inside = np.True_
            if np.isfinite(span.first):
                inside = times + shift >= int(span.first)
            if np.isfinite(span.last).all():
                inside = inside & (times + shift < span.stop(lengths)) & (lengths > 0)
            everywhere = not isinstance(inside, jax.Array) and inside.all()
            shape = self.batch, grid.size
            self._masks[key] = None if everywhere else jnp.broadcast_to(inside, shape)
        return self._masks[key]

    def mask(self, name: str) -> Mask:
        """The frames of a node that count."""
        return self.within(self.grid(name), self.schedule.counted(name))

    def feed(self, name: str, frames: Array) -> Value:
        """An input on its grid, with its edge frames repeated unless it has its own context."""
        grid, span = self.grid(name), self.schedule.spans[name]
        if frames.shape[1] > self.time:
            frames = take(frames, grid.positions + self.schedule.left)
        elif self.lengths is None or span.beyond.max() <= 0:
            frames = take(frames, np.clip(grid.positions, 0, self.time - 1))
        else:
            frames = gather(frames, jnp.minimum(grid.positions[None], self.lengths[:, None] - 1))
        return Value(masked(frames, self.mask(name)), grid)

    def spread(self, name: str, vectors: Array) -> Value:
        """An input that has one vector for each sequence, on its grid."""
        grid = self.grid(name)
        frames = jnp.broadcast_to(vectors[:, None], (self.batch, grid.size, vectors.shape[-1]))
        return Value(masked(frames, self.mask(name)), grid)

    def extended(self, name: str, value: Value) -> Value:
        """What other nodes can read of a value that has just been computed."""
        return value

    @cached_property
    def out_lengths(self) -> Array:
        lengths = jnp.full(self.batch, self.time) if self.lengths is None else self.lengths
        return ceil_div(lengths, self.schedule.subsampling).astype(jnp.int32)

    def collect(self, value: Value) -> Array:
        """An output's frames, zero on padding."""
        times = np.arange(0, self.time, self.schedule.subsampling)
        mask = None if self.lengths is None else times[None] < self.lengths[:, None]
        return masked(value.at(times), None if mask is None else jnp.asarray(mask))


class Margins(NamedTuple):
    """The padding of a packed sequence: that `before` it, and the `total` on both sides."""

    before: int
    total: int
    modulus: int

    @classmethod
    def of(cls, schedule: Schedule) -> "Margins":
        modulus, spans = schedule.modulus, schedule.spans.values()
        before = round_up(int(max(0, *(-span.first for span in spans))), modulus)
        return cls(before, before + int(max(0, *(span.beyond.max() for span in spans))), modulus)

    def slot(self, length: Any) -> Any:
        return round_up(length + self.total, self.modulus)


class Packed(Layout):
    """`lengths` is `[batch, sequences]`. Each sequence gets a slot that holds its padding too.

    With `slots_fit`, the caller has seen to it that each row's slots fit in `time`.
    """

    aligned = False

    def __init__(self, schedule: Schedule, batch: int, time: int, lengths: Array, slots_fit: bool):
        super().__init__(schedule, batch, time, None)
        _, margin, modulus = margins = Margins.of(schedule)
        self.packed, self.before = lengths, margins.before
        self.slots = jnp.where(lengths > 0, margins.slot(lengths), 0)
        added = 0 if slots_fit else lengths.shape[1]
        self.size = round_up(time + added * (margin + modulus - 1), modulus)
        self.most_outputs = (time + added * (schedule.subsampling - 1)) // schedule.subsampling
        self._clocks: dict[Grid, Clock] = {}

    def grid(self, name: str) -> Grid:
        return Grid(0, self.size, self.schedule.modulus, self.schedule.residues[name])

    def clock(self, grid: Grid) -> Clock:
        if grid not in self._clocks:
            sequences, offsets = _locate(self.slots, grid.positions)
            lengths = jnp.where(
                offsets < _of(self.slots, sequences), _of(self.packed, sequences), 0
            )
            self._clocks[grid] = Clock(offsets - self.before, lengths, sequences)
        return self._clocks[grid]

    def stop(self, name: str) -> Int[Array, " batch"]:
        return self.slots.sum(axis=1)

    def feed(self, name: str, frames: Array) -> Value:
        times, lengths, sequences = self.clock(grid := self.grid(name))
        index = _of(_starts(self.packed), sequences) + jnp.clip(times, 0, lengths - 1)
        return Value(masked(gather(frames, index), self.mask(name)), grid)

    def spread(self, name: str, vectors: Array) -> Value:
        grid = self.grid(name)
        return Value(masked(gather(vectors, self.clock(grid).sequences), self.mask(name)), grid)

    @cached_property
    def out_lengths(self) -> Array:
        return ceil_div(self.packed, self.schedule.subsampling)

    def collect(self, value: Value) -> Array:
        step = self.schedule.subsampling
        entries = np.arange(self.most_outputs)
        sequences, offsets = _locate(self.out_lengths, entries)
        positions = _of(_starts(self.slots), sequences) + self.before + offsets * step
        return masked(value.at(positions), offsets < _of(self.out_lengths, sequences))


def _starts(sizes: Int[Array, "batch sequences"]) -> Array:
    return jnp.cumsum(sizes, axis=1) - sizes


def _of(values: Int[Array, "batch sequences"], sequences: Int[Array, "batch size"]) -> Array:
    return jnp.take_along_axis(values, sequences, axis=1)


def _locate(sizes: Int[Array, "batch sequences"], positions: np.ndarray) -> tuple[Array, Array]:
    """Which of a row's consecutive stretches each position is in, and how far along."""
    find = jax.vmap(lambda ends: jnp.searchsorted(ends, positions, side="right"))
    sequences = jnp.minimum(find(jnp.cumsum(sizes, axis=1)), sizes.shape[1] - 1)
    return sequences, jnp.asarray(positions)[None] - _of(_starts(sizes), sequences)
