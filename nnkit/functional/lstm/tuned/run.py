"""Joins the two passes with `jax.custom_vjp`."""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit.functional.lstm.cell import (
    CellVectors,
    CellWatch,
    LSTMOptions,
    LSTMState,
    transposed,
)
from nnkit.functional.lstm.stack import Direction
from nnkit.functional.lstm.tuned.backward import backward
from nnkit.functional.lstm.tuned.forward import Forward, forward
from nnkit.functional.lstm.tuned.loop import Kernels, Loop
from nnkit.functional.lstm.tuned.plan import Plan, plan_loop
from nnkit.functional.lstm.tuned.timeline import Timeline


def run_tuned(
    direction: Direction, lengths: Int[Array, " batch"] | None, options: LSTMOptions
) -> tuple[Float[Array, "batch time output"], LSTMState]:
    """Runs one direction over a non-empty batch. Its `x` and `state` are in `options.sum_dtype`."""
    _, reverse, weights, x, state, key, watch = direction
    batch, time, _ = x.shape
    plan = plan_loop(batch, time, options.remat)
    weights = jax.tree.map(lambda weight: weight.astype(options.sum_dtype), weights)
    bias, vectors = None, CellVectors.of(weights, plan.width, options)
    if weights.norm_scales is None:
        # As one more column of the kernel, the bias and its gradient come with the products.
        bias, vectors = weights.total_bias, vectors._replace(bias=None)
    kernels = Kernels(
        weights.input_kernel, bias, weights.recurrent_kernel, weights.projection, vectors
    )
    state = jax.tree.map(lambda part: jnp.pad(part.T, ((0, 0), (0, plan.width - batch))), state)
    result = _run(_Static(plan, reverse, options), _Inputs(kernels, x, state, watch, lengths, key))
    y, state = cast(tuple[Array, LSTMState], result)
    return y, jax.tree.map(lambda part: part[:batch], transposed(state))


class _Static(NamedTuple):
    plan: Plan
    reverse: bool
    options: LSTMOptions


class _Inputs(NamedTuple):
    kernels: Kernels
    x: Array
    state: LSTMState
    watch: CellWatch | None
    lengths: Array | None
    key: PRNGKeyArray | None


def _loop(static: _Static, inputs: _Inputs, anchor: Array) -> Loop:
    batch, time, _ = inputs.x.shape
    timeline = Timeline.of(static.plan, batch, time, inputs.lengths, static.reverse)
    return Loop(inputs.kernels, inputs.x, inputs.key, timeline, static.options, anchor)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(static: _Static, inputs: _Inputs) -> tuple[Array, LSTMState]:
    result = forward(_loop(static, inputs, inputs.x), inputs.state, saving=False)
    return result.y, result.state


def _run_forward(static: _Static, inputs: _Inputs) -> tuple[tuple, tuple[_Inputs, Forward]]:
    result = forward(_loop(static, inputs, inputs.x), inputs.state, saving=True)
    return (result.y, result.state), (inputs, result)


def _run_backward(
    static: _Static, residuals: tuple[_Inputs, Forward], cotangents: tuple[Array, LSTMState]
) -> tuple[_Inputs]:
    (inputs, result), (d_y, d_state) = residuals, cotangents
    gradients = backward(
        _loop(static, inputs, d_y), inputs.state, result, d_y, d_state, inputs.watch
    )
    return (_Inputs(*gradients, lengths=None, key=None),)


_run.defvjp(_run_forward, _run_backward)
