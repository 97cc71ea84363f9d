"""Moves blocks of frames between `[batch, time, features]` arrays and a loop's order of steps."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from nnkit._core.sizes import ceil_div
from nnkit._core.xla import unbatched_max
from nnkit.functional.recurrence.plan import Plan, Tree

Reverse = bool | Bool[Array, ""]
"""Whether time runs backwards. As an array, it lets `vmap` run both directions in one loop."""


@dataclass(frozen=True)
class Timeline:
    """One walk over a padded batch, as far as its longest sequence.

    Attributes:
        lengths: Valid frames per sequence, zero for those that only pad the batch.
        steps: The longest sequence's length.
        padded: Whether the loop can meet a frame that is not valid.
    """

    plan: Plan
    reverse: Reverse
    lengths: Int[Array, " width"]
    steps: Int[Array, ""]
    padded: bool

    @classmethod
    def of(cls, plan: Plan, lengths: Int[Array, " batch"] | None, reverse: Reverse) -> "Timeline":
        overruns = not plan.exact_steps and plan.blocks * plan.frames > plan.time
        padded = lengths is not None or overruns or plan.width > plan.batch
        steps = jnp.int32(plan.time) if lengths is None else unbatched_max(lengths)
        lengths = jnp.full(plan.batch, plan.time, jnp.int32) if lengths is None else lengths
        return cls(plan, reverse, jnp.pad(lengths, (0, plan.width - plan.batch)), steps, padded)

    @property
    def blocks(self) -> Int[Array, ""]:
        return ceil_div(self.steps, self.plan.frames)

    def steps_in(self, block: Array) -> Array | int:
        if not self.plan.exact_steps:
            return self.plan.frames
        return jnp.minimum(self.plan.frames, self.steps - block * self.plan.frames)

    def time_of(self, block: Array, slot: Array) -> Array:
        """The frame that a step reads; past the end of the time axis if there is no such step."""
        step = block * self.plan.frames + slot
        time = jnp.where(self.reverse, self.steps - 1 - step, step)
        return jnp.where(step < self.steps, time, self.plan.time)

    def active(self, time: Int[Array, ""]) -> Bool[Array, " width"] | None:
        return time < self.lengths if self.padded else None

    def valid(self, block: Array) -> Bool[Array, "frames width 1"]:
        return self._times(block)[:, None, None] < self.lengths[None, :, None]

    def read(self, sequences: Any, block: Array) -> Any:
        """A block of each array, as `[frames, width, features]`, with zeros for padding."""

        def read(array: Array) -> Array:
            frames = jnp.take(array, self._times(block), axis=1, mode="clip").swapaxes(0, 1)
            frames = jnp.pad(frames, ((0, 0), (0, self.plan.width - self.plan.batch), (0, 0)))
            return jnp.where(self.valid(block), frames, jnp.zeros((), frames.dtype))

        return jax.tree.map(read, sequences)

    def write(self, sequences: Any, block: Array, blocks: Any) -> Any:
        """The inverse of `read`."""

        def write(array: Array, frames: Array) -> Array:
            frames = jnp.where(self.valid(block), frames, 0)[:, : self.plan.batch].swapaxes(0, 1)
            return array.at[:, self._times(block)].set(frames, mode="drop")

        return jax.tree.map(write, sequences, blocks)

    def enter(self, state: Tree, block: Array) -> Tree:
        """The part of the state that a block uses."""
        return state

    def leave(self, state: Tree, block: Array, changed: Tree) -> Tree:
        return changed

    def _times(self, block: Array) -> Int[Array, " frames"]:
        return self.time_of(block, jnp.arange(self.plan.frames, dtype=jnp.int32))
