"""The forward pass."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from nnkit._core.xla import step_barrier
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

    def kernel(matmul: Matmul) -> Array:
        if not _fused(loop, matmul):
            return matmul.kernel
        bias = [] if matmul.bias is None else [matmul.bias[:, None]]
        assert matmul.input_kernel is not None
        return jnp.hstack([matmul.input_kernel, matmul.kernel, *bias])

    return [kernel(matmul).astype(matmul.dtype) for matmul in loop.inputs.matmuls]


def forward_block(
    loop: Loop,
    kernels: list[Array],
    block: Array,
    state: Any,
    tape: Tape | None,
    offset: Array | int,
) -> tuple[Any, list[Float[Array, "frames width output"]], Tape | None]:
    """Runs one block, and records its steps on `tape` from `offset` on."""
    matmuls = loop.inputs.matmuls
    frames = loop.timeline.read(loop.inputs.frames, block)
    outer = [_outer_part(loop, matmul, block) for matmul in matmuls]

    def step(state: Any, slot: Array) -> tuple[Any, list]:
        results: list[Any] = [None] * len(matmuls)

        def multiply(index: int, h: Array) -> Array:
            matmul, kernel, x = matmuls[index], kernels[index], flipped(get(outer[index], slot))
            if _fused(loop, matmul):
                result = matmul.dot(kernel, matmul.operand(x, h, axis=0))
            else:
                result = matmul.dot(kernel, h)
                if x is not None:
                    result += x
                elif matmul.bias is not None:
                    result += matmul.bias[:, None]
            results[index] = result
            return result

        context = loop.context(block, slot, flipped(get(frames, slot)), multiply, step_barrier)
        new_state, ys = loop.recurrence.step(loop.inputs.constants, state, context)
        return new_state, [flipped(ys), None if tape is None else Tape(results, state)]

    outputs = [loop.block(features) for features in loop.recurrence.out_features]
    state, (outputs, tape) = loop.sweep(block, step, state, [outputs, tape], [0, offset])
    return state, outputs, tape


def _fused(loop: Loop, matmul: Matmul) -> bool:
    return matmul.x is not None and not loop.recurrence.plan.hoist


def _outer_part(loop: Loop, matmul: Matmul, block: Array) -> Array | None:
    """A block of the matmul's `x` or, if that is not fused, of its share of the result."""
    x = loop.timeline.read(matmul.x, block)
    if matmul.input_kernel is None or _fused(loop, matmul):
        return x
    part = matmul.dot(rows(x), matmul.input_kernel.T)
    if matmul.bias is not None:
        part += matmul.bias[None]
    return part.reshape(*x.shape[:2], -1)
