"""The backward pass. `d_name` is the loss's derivative with respect to `name`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nnkit._core.xla import backward_step_barrier, step_barrier, stored_transpose
from nnkit.functional.natural_gradient import AffineWatch, FisherSums, Watch, fisher_sums
from nnkit.functional.recurrence.forward import Saved, forward_block, step_kernels
from nnkit.functional.recurrence.loop import Inputs, Loop, Tape, flipped, get, repeat, rows
from nnkit.functional.recurrence.step import Matmul


class _Results(NamedTuple):
    """What a block's steps give, each as `[frames, width, features]`."""

    inner: list[Array]
    d_products: list[Array]
    d_frames: list[Array | None]


class _Steps(NamedTuple):
    """Carried from step to step."""

    d_state: Any
    d_constants: list[Any]
    results: _Results


class _Totals(NamedTuple):
    """One matmul's gradients so far. `d_weights` is of `[input_kernel kernel bias]`."""

    d_weights: Array
    d_x: Float[Array, "batch time outer"] | None
    sums: list[tuple[FisherSums, FisherSums]]


def backward(loop: Loop, saved: Saved, d_ys: list[Array], d_state: Any) -> Inputs:
    inputs, timeline, plan = loop.inputs, loop.timeline, loop.recurrence.plan
    kernels = step_kernels(loop)
    transposes = [stored_transpose(each.kernel.astype(each.dtype)) for each in inputs.matmuls]

    def run_block(done: Array, carry: tuple) -> tuple:
        steps, totals, d_frames = carry
        block = timeline.blocks - 1 - done
        tape, offset = saved.tape, block * plan.frames
        if saved.checkpoints is not None:
            state, tape, offset = get(saved.checkpoints, block), loop.empty_tape(plan.frames), 0
            *_, tape = forward_block(loop, kernels, block, state, tape, offset)
        assert tape is not None
        steps = _backward_block(loop, transposes, block, tape, offset, d_ys, steps)
        each = zip(
            inputs.matmuls, totals, steps.results.inner, steps.results.d_products, strict=True
        )
        totals = [_add_block(loop, block, *operands) for operands in each]
        return steps, totals, timeline.write(d_frames, block, steps.results.d_frames)

    frames = _floats(inputs.frames)
    # Only the last block can be short. It runs first, so its unused slots are still zero.
    results = _Results(
        [loop.block(matmul.kernel.shape[1]) for matmul in inputs.matmuls],
        [loop.block(len(matmul.kernel)) for matmul in inputs.matmuls],
        jax.tree.map(lambda each: loop.block(each.shape[-1], each.dtype), frames),
    )
    steps = _Steps(d_state, loop.zeros_like(_floats(inputs.constants)), results)
    totals = [_no_totals(loop, matmul) for matmul in inputs.matmuls]
    steps, totals, d_frames = repeat(
        timeline.blocks, run_block, (steps, totals, loop.zeros_like(frames))
    )
    d_matmuls = [_gradient(*each) for each in zip(inputs.matmuls, totals, strict=True)]
    return Inputs(d_matmuls, steps.d_constants, d_frames, steps.d_state, None, None)


def _backward_block(
    loop: Loop,
    transposes: list[Array],
    block: Array,
    tape: Tape,
    offset: Array | int,
    d_ys: list[Array],
    steps: _Steps,
) -> _Steps:
    matmuls, plan = loop.inputs.matmuls, loop.recurrence.plan
    frames, d_outputs = loop.timeline.read((loop.inputs.frames, d_ys), block)

    def step(carry: tuple, slot: Array) -> tuple[tuple, list]:
        d_state, d_earlier = carry

        def replay(constants: list, frames: list, taped: Tape) -> tuple[tuple, list]:
            inner: list[Any] = [None] * len(matmuls)

            def multiply(index: int, h: Array) -> Any:
                inner[index] = h
                dot = matmuls[index].dot
                return _replayed(dot, transposes[index], h, taped.products[index])

            context = loop.context(block, slot, frames, multiply, backward_step_barrier)
            return loop.recurrence.step(constants, taped.old_state, context), inner

        point = loop.inputs.constants, flipped(get(frames, slot)), get(tape, offset + slot)
        _, pull_back, inner = jax.vjp(replay, *point, has_aux=True)
        d_constants, d_frames, d_taped = pull_back((d_state, flipped(get(d_outputs, slot))))
        d_constants = jax.tree.map(jnp.add, d_earlier, _floats(d_constants))
        carry = d_taped.old_state, step_barrier(d_constants, plan.unroll)
        return carry, [flipped(_Results(inner, d_taped.products, _floats(d_frames)))]

    first = loop.timeline.enter(steps.d_state, block), steps.d_constants
    (d_state, d_constants), (results,) = loop.sweep(block, step, first, [steps.results], [0], True)
    return _Steps(loop.timeline.leave(steps.d_state, block, d_state), d_constants, results)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _replayed(dot: Callable, transpose: Array, h: Array, result: Array) -> Array:
    """A product whose `result` is on the tape."""
    return result


_replayed.defvjp(
    lambda dot, transpose, h, result: (result, transpose),
    lambda dot, transpose, d_result: (None, dot(transpose, d_result), d_result),
)


def _no_totals(loop: Loop, matmul: Matmul) -> _Totals:
    shape = len(matmul.kernel), matmul.operand_width(loop.recurrence.plan.alignment)
    return _Totals(
        loop.zeros(*(shape[::-1] if _expands(matmul) else shape)),
        loop.zeros_like(matmul.x),
        [(watch.inputs.sink, watch.outputs.sink) for watch in matmul.watches],
    )


def _add_block(
    loop: Loop, block: Array, matmul: Matmul, totals: _Totals, inner: Array, d_block: Array
) -> _Totals:
    timeline = loop.timeline
    x, counted = timeline.read((matmul.x, matmul.counted), block)
    operand = rows(matmul.operand(x, inner, axis=2, alignment=timeline.plan.alignment))
    d_rows = rows(d_block)
    narrow, wide = (operand, d_rows) if _expands(matmul) else (d_rows, operand)
    d_x = totals.d_x
    if matmul.input_kernel is not None:
        d_frames = matmul.dot(d_rows, matmul.input_kernel).reshape(x.shape)
        d_x = timeline.write(d_x, block, d_frames)
    valid = (timeline.valid(block) if counted is None else counted).ravel()
    sums = [
        (
            fisher_sums(operand[:, : watch.inputs.basis.shape[1]], valid, watch.inputs),
            fisher_sums(d_rows[:, start:stop], valid, watch.outputs),
        )
        for watch, (start, stop) in zip(matmul.watches, matmul.watched_rows, strict=True)
    ]
    return _Totals(
        totals.d_weights + matmul.dot(stored_transpose(narrow), wide),
        d_x,
        jax.tree.map(jnp.add, totals.sums, sums),
    )


def _gradient(matmul: Matmul, totals: _Totals) -> Matmul:
    d_weights = totals.d_weights.T if _expands(matmul) else totals.d_weights
    outer = 0 if matmul.x is None else matmul.x.shape[-1]
    return replace(
        matmul,
        kernel=d_weights[:, outer : outer + matmul.kernel.shape[1]],
        bias=None if matmul.bias is None else d_weights[:, -1],
        input_kernel=d_weights[:, :outer] if outer else None,
        x=totals.d_x,
        watches=tuple(
            AffineWatch(*(Watch._make((side, None, None)) for side in sums)) for sums in totals.sums
        ),
        counted=None,
    )


def _expands(matmul: Matmul) -> bool:
    """A weight gradient needs one side transposed, so that is the narrower."""
    return len(matmul.kernel) > matmul.operand_width(1)


def _floats(leaves: list[Array]) -> Any:
    return [leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else None for leaf in leaves]
