"""Moves blocks of frames between `[batch, time, features]` arrays and a loop's order of steps."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nnkit.functional.lstm.tuned.plan import Plan


@dataclass(frozen=True)
class Timeline:
    """One direction's walk over a padded batch, as far as its longest sequence.

    Attributes:
        lengths: Valid frames per sequence, zero for those that only pad the batch.
        steps: The longest sequence's length.
        padded: Whether the loop can meet a frame that is not valid.
    """

    plan: Plan
    batch: int
    time: int
    reverse: bool
    lengths: Int[Array, " width"]
    steps: Int[Array, ""]
    padded: bool

    @classmethod
    def of(
        cls, plan: Plan, batch: int, time: int, lengths: Int[Array, " batch"] | None, reverse: bool
    ) -> "Timeline":
        padded = lengths is not None or not plan.exact_steps
        steps = jnp.int32(time) if lengths is None else _longest(lengths)
        lengths = jnp.full(batch, time, jnp.int32) if lengths is None else lengths
        lengths = jnp.pad(lengths, (0, plan.width - batch))
        return cls(plan, batch, time, reverse, lengths, steps, padded)

    @property
    def blocks(self) -> Int[Array, ""]:
        return (self.steps + self.plan.frames - 1) // self.plan.frames

    def steps_in(self, block: Array) -> Array:
        if not self.plan.exact_steps:
            return jnp.int32(self.plan.frames)
        return jnp.minimum(self.plan.frames, self.steps - block * self.plan.frames)

    def time_of(self, block: Array, slot: Array) -> Array:
        """The frame that a step reads; past the end of the time axis if there is no such step."""
        step = block * self.plan.frames + slot
        time = self.steps - 1 - step if self.reverse else step
        return jnp.where((step >= 0) & (step < self.steps), time, self.time)

    def valid(self, block: Array, delay: int = 0) -> Bool[Array, "frames width 1"]:
        return self._times(block, delay)[:, None, None] < self.lengths[None, :, None]

    def read(
        self, array: Float[Array, "batch time features"], block: Array, delay: int = 0
    ) -> Float[Array, "frames width features"]:
        """A block's frames, or those of `delay` steps earlier, with zeros for padding."""
        frames = jnp.take(array, self._times(block, delay), axis=1, mode="clip").swapaxes(0, 1)
        frames = jnp.pad(frames, ((0, 0), (0, self.plan.width - self.batch), (0, 0)))
        return jnp.where(self.valid(block, delay), frames, 0)

    def write(
        self,
        array: Float[Array, "batch time features"],
        block: Array,
        frames: Float[Array, "frames width features"],
    ) -> Float[Array, "batch time features"]:
        """The inverse of `read`."""
        frames = jnp.where(self.valid(block), frames, 0)[:, : self.batch].swapaxes(0, 1)
        return array.at[:, self._times(block, 0)].set(frames, mode="drop")

    def _times(self, block: Array, delay: int) -> Int[Array, " frames"]:
        return self.time_of(block, jnp.arange(self.plan.frames, dtype=jnp.int32) - delay)


@jax.custom_batching.custom_vmap
def _longest(lengths: Int[Array, "..."]) -> Int[Array, ""]:
    return lengths.max()


@_longest.def_vmap
def _(axis_size: int, batched: list[bool], lengths: Array) -> tuple[Array, bool]:
    # A trip count that differs along vmap's axis would make each step copy the whole tape.
    return _longest(lengths), False
