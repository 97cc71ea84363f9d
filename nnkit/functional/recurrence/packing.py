"""Sequence packing, which skips padding: the loop has fewer columns than the batch has sequences.

Each sequence is cut into whole blocks, and those are laid end to end along one column after another
(McNaughton's wrap-around rule). A sequence that is split over two columns starts in the second, and
has finished there before it is due in the first, since no sequence is longer than a column.
"""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from nnkit._core.sizes import ceil_div
from nnkit._core.xla import unbatched_max
from nnkit.functional.recurrence.plan import Plan, Tree
from nnkit.functional.recurrence.timeline import Reverse


@dataclass(frozen=True)
class PackedTimeline:
    """Has `Timeline`'s methods, but each column has a time of its own.

    Attributes:
        sequences: The one that a column has in a block; `plan.batch` if it has none.
        starts: The steps that this sequence has taken before.
        lengths: All its steps.
    """

    plan: Plan
    reverse: Reverse
    blocks: Int[Array, ""]
    sequences: Int[Array, "blocks width"]
    starts: Int[Array, "blocks width"]
    lengths: Int[Array, "blocks width"]

    @classmethod
    def of(cls, plan: Plan, lengths: Int[Array, " batch"] | None, reverse: Reverse) -> Self:
        assert lengths is not None
        counts = ceil_div(lengths, plan.frames)
        ends = jnp.cumsum(counts, dtype=jnp.int32)
        blocks = unbatched_max(jnp.maximum(counts, ceil_div(ends[-1], plan.width)))
        block, column = jnp.indices((plan.blocks, plan.width), jnp.int32)
        places = column * blocks + block
        marks = jnp.zeros(places.size, jnp.int32).at[ends].add(1, mode="drop")
        sequences = jnp.cumsum(marks, dtype=jnp.int32)[places]
        first, count, length = (
            each.at[sequences].get(mode="fill", fill_value=0)
            for each in (ends - counts, counts, lengths)
        )
        wrapped = jnp.maximum(first % jnp.maximum(blocks, 1) + count - blocks, 0)
        starts = (places - first + wrapped) % jnp.maximum(count, 1) * plan.frames
        return cls(plan, reverse, blocks, sequences, starts, length)

    def steps_in(self, block: Array) -> int:
        return self.plan.frames

    def time_of(self, block: Array, slot: Array) -> Int[Array, "*slots width"]:
        lengths, step = (each[block] for each in (self.lengths, self.starts))
        lengths, step, slot = jnp.broadcast_arrays(lengths, step, slot)
        time = jnp.where(self.reverse, lengths - 1 - step - slot, step + slot)
        return jnp.where(step + slot < lengths, time, self.plan.time)

    def active(self, time: Int[Array, " width"]) -> Bool[Array, " width"]:
        return time < self.plan.time

    def valid(self, block: Array) -> Bool[Array, "frames width 1"]:
        return self.active(self._places(block)[1])[..., None]

    def read(self, sequences: Any, block: Array) -> Any:
        def read(array: Array) -> Array:
            frames = array.at[self._places(block)].get(mode="clip")
            return jnp.where(self.valid(block), frames, jnp.zeros((), frames.dtype))

        return jax.tree.map(read, sequences)

    def write(self, sequences: Any, block: Array, blocks: Any) -> Any:
        def write(array: Array, frames: Array) -> Array:
            return array.at[self._places(block)].set(frames, mode="drop")

        return jax.tree.map(write, sequences, blocks)

    def enter(self, states: Tree, block: Array) -> Tree:
        """From the `[features, batch]` states, those of a block's columns."""
        columns = self.sequences[block]
        return jax.tree.map(lambda each: each.at[:, columns].get(mode="fill", fill_value=0), states)

    def leave(self, states: Tree, block: Array, changed: Tree) -> Tree:
        columns = self.sequences[block]
        return jax.tree.map(
            lambda old, new: old.at[:, columns].set(new, mode="drop"), states, changed
        )

    def _places(self, block: Array) -> tuple[Array, Array]:
        slots = jnp.arange(self.plan.frames, dtype=jnp.int32)[:, None]
        return self.sequences[block][None], self.time_of(block, slots)
