"""The forward pass."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from nnkit.functional.recurrence.loop import Loop, Tape, flipped, get, put, repeat, rows
from nnkit.functional.recurrence.step import Matmul


class Saved(NamedTuple):
    """For a backward pass: the tape or, under remat, each block's first state."""

    tape: Tape | None = None
    checkpoints: Any = None


def forward(loop: Loop, saving: bool) -> tuple[list[Array], Any, Saved]:
    recurrence, timeline, plan = loop.recurrence, loop.timeline, loop.recurrence.plan
    kernels = step_kernels(loop)

    def run_block(block: Array, carry: tuple) -> tuple:
        ys, states, (tape, checkpoints) = carry
        state = timeline.enter(states, block)
        if checkpoints is not None:
            checkpoints = put(checkpoints, block, state)
        state, outputs, tape = forward_block(loop, kernels, block, state, tape, block * plan.frames)
        states = timeline.leave(states, block, state)
        return timeline.write(ys, block, outputs), states, Saved(tape, checkpoints)

    saved = Saved()
    if saving and recurrence.remat:
        saved = Saved(checkpoints=loop.empty_states(plan.blocks))
    elif saving:
        saved = Saved(tape=loop.empty_tape(plan.blocks * plan.frames))
    ys = [loop.zeros(plan.batch, plan.time, features) for features in recurrence.out_features]
    return repeat(timeline.blocks, run_block, (ys, loop.inputs.state, saved))


def step_kernels(loop: Loop) -> list[Array]:
    """The left side of each of a step's products, in its operands' type."""

    def kernel(product: Matmul) -> Array:
        if not _fused(loop, product):
            return product.kernel
        bias = [] if product.bias is None else [product.bias[:, None]]
        assert product.input_kernel is not None
        return jnp.hstack([product.input_kernel, product.kernel, *bias])

    return [kernel(product).astype(product.dtype) for product in loop.inputs.products]


def forward_block(
    loop: Loop,
    kernels: list[Array],
    block: Array,
    state: Any,
    tape: Tape | None,
    offset: Array | int,
) -> tuple[Any, list[Float[Array, "frames width output"]], Tape | None]:
    """Runs one block, and records its steps on `tape` from `offset` on."""
    products = loop.inputs.products
    frames = loop.timeline.read(loop.inputs.frames, block)
    outer = [_outer_part(loop, product, block) for product in products]

    def step(state: Any, slot: Array) -> tuple[Any, list]:
        results: list[Any] = [None] * len(products)

        def multiply(index: int, h: Array) -> Array:
            product, kernel, x = products[index], kernels[index], flipped(get(outer[index], slot))
            if _fused(loop, product):
                result = product.matmul(kernel, product.operand(x, h, axis=0))
            else:
                result = product.matmul(kernel, h)
                if x is not None:
                    result += x
                elif product.bias is not None:
                    result += product.bias[:, None]
            results[index] = result
            return result

        moment = loop.moment(block, slot, flipped(get(frames, slot)), multiply)
        new_state, ys = loop.recurrence.step(loop.inputs.constants, state, moment)
        return new_state, [flipped(ys), None if tape is None else Tape(results, state)]

    outputs = [loop.block(features) for features in loop.recurrence.out_features]
    state, (outputs, tape) = loop.sweep(block, step, state, [outputs, tape], [0, offset])
    return state, outputs, tape


def _fused(loop: Loop, product: Matmul) -> bool:
    return product.x is not None and not loop.recurrence.plan.hoist


def _outer_part(loop: Loop, product: Matmul, block: Array) -> Array | None:
    """A block of the product's `x` or, if that is not fused, of its share of the result."""
    x = loop.timeline.read(product.x, block)
    if product.input_kernel is None or _fused(loop, product):
        return x
    part = product.matmul(rows(x), product.input_kernel.T)
    if product.bias is not None:
        part += product.bias[None]
    return part.reshape(*x.shape[:2], -1)
