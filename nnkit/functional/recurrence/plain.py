"""The same loop as a plain scan, for forward-mode and higher derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from nnkit.functional.natural_gradient import watch_affine
from nnkit.functional.recurrence.loop import Inputs
from nnkit.functional.recurrence.step import Matmul, Recurrence, StepContext


def plain_scan(recurrence: Recurrence, inputs: Inputs) -> tuple[list[Array], Any]:
    plan = recurrence.plan
    lengths = jnp.full(plan.batch, plan.time) if inputs.lengths is None else inputs.lengths
    lengths = jnp.pad(lengths, (0, plan.width - plan.batch))

    def step(state: Any, scanned: tuple) -> tuple:
        time, sequences = scanned
        valid = time < lengths

        def masked(columns: Array) -> Array:
            return jnp.where(valid[None], columns, jnp.zeros((), columns.dtype))

        frames, outer = jax.tree.map(lambda rows: masked(plan.columns(rows)), sequences)

        def multiply(index: int, h: Array) -> Array:
            x, counted = outer[index]
            return _multiply(inputs.matmuls[index], x, h, valid if counted is None else counted[0])

        state, ys = recurrence.step(
            inputs.constants, state, StepContext(frames, time, valid, multiply)
        )
        return state, [plan.rows(masked(y)) for y in ys]

    sequences = inputs.frames, [(matmul.x, matmul.counted) for matmul in inputs.matmuls]
    scanned = jnp.arange(plan.time), jax.tree.map(lambda each: each.swapaxes(0, 1), sequences)
    state, ys = lax.scan(step, inputs.state, scanned, reverse=bool(inputs.reverse))
    return [y.swapaxes(0, 1) for y in ys], state


def _multiply(matmul: Matmul, x: Array | None, h: Array, counted: Array) -> Array:
    kernel = matmul.kernel
    if x is not None and matmul.input_kernel is not None:
        kernel, h = jnp.hstack([matmul.input_kernel, kernel]), jnp.vstack([x, h])
    result = matmul.dot(kernel, h)
    if matmul.bias is not None:
        result += matmul.bias[:, None]
    for watch, (start, stop) in zip(matmul.watches, matmul.watched_rows, strict=True):
        result = result.at[start:stop].set(
            watch_affine(h.T, result[start:stop].T, counted, watch).T
        )
    return result
