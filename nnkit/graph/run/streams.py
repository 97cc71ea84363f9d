"""Running a network on chunks, with a state that makes them add up to whole sequences."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from nnkit._core.checks import check_same_shapes
from nnkit._core.sizes import ceil_div, round_up
from nnkit.functional.rows import Mask
from nnkit.functional.windows import gather
from nnkit.graph.run.grids import Grid, Value
from nnkit.graph.run.layouts import Clock, Layout
from nnkit.graph.schedule.lags import lags_for
from nnkit.graph.schedule.schedule import Schedule
from nnkit.layers.component import masked

_UNENDING = 1 << 30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NetworkState:
    """What a network carries from one chunk of its streams to the next. All zeros is their start.

    Attributes:
        frames: `[batch]` input frames so far, or `None` if the call cannot be continued.
        histories: The last frames of the nodes that later frames will read.
        recurrences: The state of each loop and LSTM, by node.
        purpose: What the state is for, or why a call left none that can be continued.
    """

    frames: Int[Array, " batch"] | None
    histories: dict[str, Array]
    recurrences: dict[str, Any]
    purpose: Any = field(metadata={"static": True})

    def reset(self, streams: Any) -> "NetworkState":
        """Starts some streams afresh, dropping any output frames that they have yet to give.

        Args:
            streams: `[batch]` bools, true for the streams to restart.

        Returns:
            The new state.
        """
        streams = jnp.asarray(streams)
        if self.frames is not None and (streams.dtype, streams.shape) != (bool, self.frames.shape):
            raise ValueError(
                f"streams is {streams.dtype} of shape {streams.shape}, expected bool of shape "
                f"{self.frames.shape}."
            )

        def cleared(leaf: Array) -> Array:
            return jnp.where(jnp.expand_dims(streams, range(1, leaf.ndim)), 0, leaf)

        return jax.tree.map(cleared, self)


def purpose_of(schedule: Schedule) -> tuple:
    return tuple(sorted(schedule.outputs)), schedule.inputs, schedule.subsampling


class Resumable(Layout):
    """Whole sequences, of a network with no look-ahead, that leave a state to go on from."""

    def __init__(self, schedule: Schedule, batch: int, time: int, lengths: Array | None):
        super().__init__(schedule, batch, time, lengths)
        self.lags = lags_for(schedule)
        schedule.check_overhead({name: self._past(name) for name in schedule.nodes})
        self.added = jnp.full(batch, time, jnp.int32) if lengths is None else lengths
        self.advance = self.total = self.added
        self.histories: dict[str, Array] = {}
        self.recurrences: dict[str, Any] = {}

    def feed(self, name: str, frames: Array) -> Value:
        self.histories[name] = _last(frames, self.added, self._pending(name))
        return super().feed(name, frames)

    def extended(self, name: str, value: Value) -> Value:
        if kept := self._kept(name):
            end = value.grid.rank(self.lags.frontiers[name] + self.advance)
            self.histories[name] = _last(value.data, end, kept)
        return value

    def recall(self, name: str, zeros: Any) -> Any:
        """A recurrence's state before this call, with the batch first."""
        return zeros

    def remember(self, name: str, state: Any) -> None:
        """Keeps a recurrence's `[batch, any, phases, features]`, with the next phase first."""
        entries = jnp.maximum(self.grid(name).rank(self.lags.frontiers[name] + self.advance), 0)

        def rotated(part: Array) -> Array:
            return jax.vmap(lambda row, count: jnp.roll(row, -count, axis=1))(part, entries)

        self.recurrences[name] = jax.tree.map(rotated, state)

    def state(self) -> NetworkState:
        purpose = purpose_of(self.schedule)
        state = NetworkState(self.total, self.histories, self.recurrences, purpose)
        return state.reset(self.total == 0)

    def _past(self, name: str) -> int:
        """About how many of a node's frames the state holds."""
        op = self.schedule.nodes[name].op
        if op.takes_frames:
            return self._pending(name)
        return 0 if op.timeless else self.lags.histories[name]

    def _kept(self, name: str) -> int:
        if self.schedule.nodes[name].op.takes_frames:
            return 0
        return self.grid(name).entries_in(self.lags.histories[name])

    def _pending(self, name: str) -> int:
        """Input frames to keep: those still to be read, and at least the last, for padding."""
        return self.lags.histories[name] - min(self.lags.frontiers[name], 0) + self.schedule.modulus


class Streamed(Resumable):
    """One chunk. Positions count from each row's `origin`, which is a multiple of the modulus.

    Args:
        previous: `None` at the start of every stream.
        final: The streams that end with this chunk; `None` if none can.
        starting: Whether any stream can be at its start.
    """

    aligned = False

    def __init__(
        self,
        schedule: Schedule,
        batch: int,
        time: int,
        lengths: Array | None,
        previous: NetworkState | None,
        final: Bool[Array, " batch"] | None,
        starting: bool,
    ):
        super().__init__(schedule, batch, time, lengths)
        modulus, look_ahead = schedule.modulus, self.lags.look_ahead
        self.previous, self.final = previous, jnp.zeros(batch, bool) if final is None else final
        had = None if previous is None else previous.frames
        self.had = jnp.zeros(batch, jnp.int32) if had is None else had
        self.total = self.had + self.added
        self.origin = jnp.where(self.had > 0, self.had // modulus * modulus, self.lags.start)
        reached = jnp.where(
            self.final, round_up(self.total + look_ahead, modulus), self.total // modulus * modulus
        )
        self.advance = jnp.where(self.total > 0, reached - self.origin, 0)
        self.most_output = round_up(time, modulus)
        if final is not None:
            self.most_output = time + modulus - 1 + look_ahead
        self.capacity = round_up(self.most_output, modulus) - starting * self.lags.start

    def grid(self, name: str) -> Grid:
        first = self.lags.frontiers[name]
        residues = self.schedule.residues[name]
        return Grid(first, first + self.capacity, self.schedule.modulus, residues)

    def clock(self, grid: Grid) -> Clock:
        lengths = jnp.where(self.final, self.total, _UNENDING)
        return Clock(self.origin[:, None] + grid.positions[None], lengths[:, None])

    def stop(self, name: str) -> Int[Array, " batch"]:
        return self.lags.frontiers[name] + self.advance

    def readable_grid(self, name: str) -> Grid:
        return self.grid(name)._replace(first=self.lags.frontiers[name] - self.lags.histories[name])

    def mask(self, name: str) -> Mask:
        grid, span = self.grid(name), self.schedule.counted(name)
        if (key := (grid, span.key)) not in self._masks:
            arrived = grid.positions[None] < self.stop(name)[:, None]
            self._masks[key] = jnp.logical_and(arrived, cast(Array, self.within(grid, span)))
        return self._masks[key]

    def feed(self, name: str, frames: Array) -> Value:
        pending, grid = self._pending(name), self.readable_grid(name)
        frames = self._after_history(name, frames, pending)
        self.histories[name] = _last(frames, pending + self.added, pending)
        times = jnp.clip(self.clock(grid).times, 0, self.total[:, None] - 1)
        frames = gather(frames, times + (pending - self.had)[:, None])
        return Value(masked(frames, self.total[:, None] > 0), grid)

    def extended(self, name: str, value: Value) -> Value:
        if kept := self._kept(name):
            value = Value(self._after_history(name, value.data, kept), self.readable_grid(name))
        return super().extended(name, value)

    def recall(self, name: str, zeros: Any) -> Any:
        if self.previous is None:
            return zeros
        return _conformed(name, self.previous.recurrences.get(name), zeros)

    def state(self) -> NetworkState:
        return super().state().reset(self.final)

    @cached_property
    def out_lengths(self) -> Array:
        end = jnp.minimum(self.origin + self.advance - self.lags.look_ahead, self.total)
        return jnp.maximum(ceil_div(end, self.schedule.subsampling) - self._first_output, 0)

    def collect(self, value: Value) -> Array:
        step = self.schedule.subsampling
        entries = np.arange(ceil_div(self.most_output, step))[None]
        positions = (self._first_output[:, None] + entries) * step - self.origin[:, None]
        return masked(value.at(positions), entries < self.out_lengths[:, None])

    @cached_property
    def _first_output(self) -> Array:
        begin = jnp.maximum(self.origin - self.lags.look_ahead, 0)
        return ceil_div(begin, self.schedule.subsampling)

    def _after_history(self, name: str, frames: Array, kept: int) -> Array:
        history = jnp.zeros((self.batch, kept, frames.shape[2]), frames.dtype)
        if self.previous is not None:
            history = _conformed(name, self.previous.histories.get(name), history)
        return jnp.concatenate([history, frames], axis=1)


def _last(frames: Array, ends: Array, count: int) -> Array:
    return gather(frames, ends[:, None] + np.arange(-count, 0)[None])


def _conformed(name: str, stored: Any, zeros: Any) -> Any:
    check_same_shapes(stored, zeros, f"state does not fit node {name!r}: it is of another network.")
    return jax.tree.map(lambda old, new: old.astype(new.dtype), stored, zeros)
