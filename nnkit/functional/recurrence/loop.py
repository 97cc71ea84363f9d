"""What the forward and backward passes share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nnkit._core.xla import zero_after
from nnkit.functional.recurrence.packing import PackedTimeline
from nnkit.functional.recurrence.plan import Tree
from nnkit.functional.recurrence.step import Matmul, Recurrence, StepContext
from nnkit.functional.recurrence.timeline import Reverse, Timeline


class Inputs(NamedTuple):
    """A loop's arrays. `constants` and `frames` are flat, and may hold integers."""

    matmuls: list[Matmul]
    constants: list[Array]
    frames: list[Array]
    state: Any
    lengths: Int[Array, " batch"] | None
    reverse: Reverse | None


class Tape(NamedTuple):
    """What the backward pass needs from each step. The rest is cheaper to recompute."""

    products: list[Float[Array, "*steps out width"]]
    old_state: Any


@dataclass(frozen=True)
class Loop:
    """One pass's constants.

    Attributes:
        zero: What the pass's buffers are filled with. See `zero_after`.
    """

    recurrence: Recurrence
    inputs: Inputs
    timeline: Timeline | PackedTimeline
    zero: Array

    @classmethod
    def of(cls, recurrence: Recurrence, inputs: Inputs, awaited: Any) -> "Loop":
        """`awaited` has the arrays that this pass has to wait for."""
        kernels = [matmul.kernel for matmul in inputs.matmuls]
        zero = zero_after(awaited, kernels)
        assert inputs.reverse is not None
        kind = PackedTimeline if recurrence.plan.packed else Timeline
        timeline = kind.of(recurrence.plan, inputs.lengths, inputs.reverse)
        return cls(recurrence, inputs, timeline, zero)

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        dtype = self.recurrence.dtype if dtype is None else dtype
        return jnp.broadcast_to(self.zero.astype(dtype), shape)

    def zeros_like(self, tree: Tree, *stack: int) -> Tree:
        return jax.tree.map(lambda leaf: self.zeros(*stack, *leaf.shape, dtype=leaf.dtype), tree)

    def block(self, features: int, dtype: DTypeLike | None = None) -> Array:
        plan = self.recurrence.plan
        return self.zeros(plan.frames, plan.width, features, dtype=dtype)

    def empty_tape(self, steps: int) -> Tape:
        width = self.recurrence.plan.width
        products = [self.zeros(steps, len(each.kernel), width) for each in self.inputs.matmuls]
        return Tape(products, self.empty_states(steps))

    def empty_states(self, count: int) -> Any:
        return self.zeros_like(self.timeline.enter(self.inputs.state, jnp.int32(0)), count)

    def context(
        self, block: Array, slot: Array, frames: list[Array], multiply: Callable, barrier: Callable
    ) -> StepContext:
        time = self.timeline.time_of(block, slot)
        valid = self.timeline.active(time)
        barrier = partial(barrier, unroll=self.recurrence.plan.unroll)
        return StepContext(frames, time, valid, multiply, barrier)

    def sweep(
        self,
        block: Array,
        step: Callable[[Tree, Array], tuple[Tree, list]],
        carry: Tree,
        stacks: list,
        offsets: list[Array | int],
        reverse: bool = False,
    ) -> tuple[Tree, list]:
        """Runs `step(carry, slot)` over a block. Each result goes on a stack, after its offset."""
        count, unroll = self.timeline.steps_in(block), self.recurrence.plan.unroll

        def slot(done: Array) -> Array:
            return count - 1 - done if reverse else done

        if unroll > 1:
            # A scan stacks the results of its unrolled steps with one kernel, even under `vmap`.
            def scanned(both: tuple[Array, Tree], _: None) -> tuple[tuple[Array, Tree], list]:
                done, carry = both
                carry, results = step(carry, slot(done))
                return (done + 1, carry), results

            first = jnp.int32(0), carry
            (_, carry), results = lax.scan(scanned, first, None, int(count), reverse, unroll)
            return carry, [*map(_put_all, stacks, offsets, results)]

        def stored(done: Array, both: tuple[Tree, list]) -> tuple[Tree, list]:
            carry, results = step(both[0], slot(done))
            return carry, [*map(put, both[1], [each + slot(done) for each in offsets], results)]

        return repeat(count, stored, (carry, stacks))


def repeat(count: Array | int, body: Callable[[Array, Tree], Tree], carry: Tree) -> Tree:
    return lax.fori_loop(jnp.int32(0), count, body, carry)


def get(stacks: Tree, index: Array) -> Tree:
    read = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda stack: read(stack, index), stacks)


def put(stacks: Tree, index: Array, values: Tree) -> Tree:
    return _put_all(stacks, index, jax.tree.map(lambda value: value[None], values))


def _put_all(stacks: Tree, first: Array | int, values: Tree) -> Tree:
    def write(stack: Array, value: Array) -> Array:
        if len(value) == len(stack):
            return value
        return lax.dynamic_update_slice_in_dim(stack, value, first, 0, allow_negative_indices=False)

    return jax.tree.map(write, stacks, values)


def flipped(matrices: Tree) -> Tree:
    """Converts between a block's `[width, features]` and a step's `[features, width]`."""
    return jax.tree.map(jnp.transpose, matrices)


def rows(block: Float[Array, "frames width features"]) -> Float[Array, "rows features"]:
    return block.reshape(-1, block.shape[-1])
