"""What the forward and backward passes share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit.functional.lstm.cell import CellVectors, Frame, LSTMOptions, draw_zoneout
from nnkit.functional.lstm.tuned.timeline import Timeline

Tree = TypeVar("Tree")


class Kernels(NamedTuple):
    """The weights as the loop uses them. `bias` is here if it can join the gates' product."""

    input: Float[Array, "gates features"]
    bias: Float[Array, " gates"] | None
    recurrent: Float[Array, "gates output"]
    projection: Float[Array, "output hidden"] | None
    vectors: CellVectors


class Tape(NamedTuple):
    """What the backward pass needs from each step. The rest is cheaper to recompute."""

    products: Float[Array, "*steps gates width"]
    old_cell: Float[Array, "*steps hidden width"]


@dataclass(frozen=True)
class Loop:
    """One pass's constants.

    Attributes:
        anchor: The input that the pass waits for: `x`, or the outputs' derivative.
    """

    kernels: Kernels
    x: Float[Array, "batch time features"]
    key: PRNGKeyArray | None
    timeline: Timeline
    options: LSTMOptions
    anchor: Float[Array, "batch time _"]

    def zeros(self, *shape: int) -> Array:
        # Given constant zeros, XLA fills every loop's buffers at the start of the program, and by
        # copying one another. A zero that it has to compute from this loop's inputs prevents both.
        magnitude = jnp.abs(self.anchor[0, 0, 0] + self.kernels.recurrent[0, 0])
        return jnp.broadcast_to((magnitude < -magnitude).astype(self.x.dtype), shape)

    def empty_tape(self, steps: int) -> Tape:
        gates, width = len(self.kernels.recurrent), self.timeline.plan.width
        return Tape(self.zeros(steps, gates, width), self.zeros(steps, gates // 4, width))

    def gate_inputs(self, x: Array, h: Array, axis: int) -> Array:
        """`[x; h; 1]` along `axis`, the 1 being the bias's input."""
        ones = jnp.ones_like(lax.slice_in_dim(h, 0, 1, axis=axis))
        return jnp.concatenate([x, h] if self.kernels.bias is None else [x, h, ones], axis)

    def frame(self, block: Array, slot: Array) -> Frame:
        timeline = self.timeline
        time = timeline.time_of(block, slot)
        gates, outputs = self.kernels.recurrent.shape
        zoned_out = draw_zoneout(self.key, time, outputs + gates // 4, timeline.batch, self.options)
        if zoned_out is not None:
            zoned_out = jnp.pad(zoned_out, ((0, 0), (0, timeline.plan.width - timeline.batch)))
        return Frame(time < timeline.lengths if timeline.padded else None, zoned_out)


def repeat(count: Array, body: Callable[[Array, Tree], Tree], carry: Tree) -> Tree:
    return lax.fori_loop(jnp.int32(0), count, body, carry)


def get(stacks: Tree, index: Array) -> Tree:
    read = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda stack: read(stack, index), stacks)


def put(stacks: Tree, index: Array, values: Tree) -> Tree:
    write = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    return jax.tree.map(lambda stack, value: write(stack, value, index), stacks, values)


def rows(block: Float[Array, "frames width features"]) -> Float[Array, "rows features"]:
    return block.reshape(-1, block.shape[-1])
