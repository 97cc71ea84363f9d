"""The static times at which a node's frames lie, and moving frames between them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nnkit._core.sizes import ceil_div
from nnkit.functional.windows import gather, take
from nnkit.graph.schedule.spans import table


class Grid(NamedTuple):
    """The positions from `first` up to `stop` that have one of `residues` modulo `modulus`."""

    first: int
    stop: int
    modulus: int
    residues: tuple[int, ...]

    @property
    def positions(self) -> Int[np.ndarray, " size"]:
        every = np.arange(self.first, self.stop, dtype=np.int32)
        return every[np.isin(every % self.modulus, self.residues)]

    @property
    def size(self) -> int:
        return int(self.rank(self.stop))

    def rounded(self, period: int) -> Int[np.ndarray, " size"]:
        """The positions, each rounded down to a multiple of `period`."""
        return self.positions // period * period

    def rank(self, position: Any) -> Any:
        """How many positions come before this one: its index, if it is one of them."""
        return self._from_zero(position) - int(self._from_zero(self.first))

    def entries_in(self, frames: int) -> int:
        """The positions in any stretch of `frames`, after which they must repeat."""
        return frames * len(self.residues) // self.modulus

    def _from_zero(self, position: Any) -> Any:
        if len(self.residues) == self.modulus:
            return position
        before = np.searchsorted(self.residues, np.arange(self.modulus)).astype(np.int32)
        periods, phase = divmod(position, self.modulus)
        return periods * len(self.residues) + table(before, phase)


class Value(NamedTuple):
    """A node's frames. Those that are of no use are finite, but otherwise arbitrary."""

    data: Float[Array, "batch size features"]
    grid: Grid

    def at(self, positions: Any) -> Array:
        """The frames at static `positions`, or at traced ones that differ by row."""
        index = self.grid.rank(positions)
        return take(self.data, index) if isinstance(index, np.ndarray) else gather(self.data, index)


def fold(data: Array, phases: int) -> Array:
    """`[batch, size, features]` as `[batch * phases, steps, features]`: a row for each phase."""
    batch, size, features = data.shape
    steps = ceil_div(size, phases)
    data = jnp.pad(data, ((0, 0), (0, steps * phases - size), (0, 0)))
    return data.reshape(batch, steps, phases, features).swapaxes(1, 2).reshape(-1, steps, features)


def unfold(data: Array, phases: int, size: int) -> Array:
    _, steps, features = data.shape
    data = data.reshape(-1, phases, steps, features).swapaxes(1, 2)
    return data.reshape(-1, steps * phases, features)[:, :size]
