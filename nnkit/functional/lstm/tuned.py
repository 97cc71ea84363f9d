"""One direction of the LSTM, on the tuned loop."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit.functional.lstm.cell import (
    CellVectors,
    LSTMOptions,
    LSTMState,
    StepMasks,
    advance,
    draw_zoneout,
)
from nnkit.functional.lstm.stack import Direction
from nnkit.functional.natural_gradient import AffineWatch
from nnkit.functional.recurrence import Matmul, Recurrence, StepContext, plan_loop, recur


def run_tuned(
    direction: Direction, lengths: Int[Array, " batch"] | None, options: LSTMOptions
) -> tuple[Float[Array, "batch time output"], LSTMState]:
    """Runs one direction over a non-empty batch. Its `x` and `state` are in `options.sum_dtype`."""
    _, reverse, weights, x, state, key, watch = direction
    # Zoneout draws for one time of the whole batch.
    may_pack = lengths is not None and (key is None or not options.zoneout)
    plan = plan_loop(len(x), x.shape[1], options.remat, may_pack)
    weights = jax.tree.map(lambda weight: weight.astype(options.sum_dtype), weights)
    bias, vectors = None, CellVectors.of(weights, plan.width, options)
    if weights.norm_scales is None:
        # As one more column of the kernel, the bias and its gradient come with the products.
        bias, vectors = weights.total_bias, vectors._replace(bias=None)

    def matmul(kernel: Array, watch: AffineWatch | None) -> Matmul:
        plain = Matmul(kernel, dtype=options.dtype, precision=options.precision)
        if watch is None:
            return plain
        return replace(plain, watches=(watch,), watched_rows=((0, len(kernel)),))

    gates = matmul(weights.recurrent_kernel, watch and watch.gates)
    matmuls = [replace(gates, bias=bias, input_kernel=weights.input_kernel, x=x)]
    if projected := weights.projection is not None:
        matmuls.append(matmul(weights.projection, watch and watch.projection))

    def step(
        constants: tuple[CellVectors, PRNGKeyArray | None], state: LSTMState, context: StepContext
    ) -> tuple[LSTMState, list[Array]]:
        vectors, key = constants
        held = draw_zoneout(key, context.time, len(state.h) + len(state.c), plan.batch, options)
        if held is not None:
            held = jnp.pad(held, ((0, 0), (0, plan.width - plan.batch)))
        project = partial(context.multiply, 1) if projected else None
        gates, masks = context.multiply(0, state.h), StepMasks(context.valid, held)
        state = advance(vectors, project, gates, context.barrier(state), masks, options)
        return state, [state.h]

    widths = (weights.out_features,)
    recurrence = Recurrence(step, plan, widths, options.sum_dtype, options.remat)
    state = jax.tree.map(plan.columns, state)
    (y,), state = recur(recurrence, matmuls, (vectors, key), (), state, lengths, reverse)
    return y, jax.tree.map(plan.rows, state)
