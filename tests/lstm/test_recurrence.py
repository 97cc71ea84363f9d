"""The tuned loop, apart from the LSTM: no plan changes a result."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnkit.functional.recurrence import Matmul, Plan, Recurrence, recur
from tests.helpers import assert_close, noise

BATCH, TIME, LENGTHS = 5, 23, np.int32([22, 14, 0, 6, 7])


def step(constants, state, context):
    """It uses two products, a constant, a frame, the time, and its state outside a product."""
    hidden = jnp.tanh(context.multiply(0, state) * constants + jnp.sin(context.time))
    new = context.multiply(1, hidden) * context.frames + 0.5 * context.barrier(state)
    new = new if context.valid is None else jnp.where(context.valid[None], new, state)
    return new, [new, hidden]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("change", "padded"),
    [
        ({"hoist": False, "frames": 4, "blocks": 6}, True),
        ({"hoist": True, "frames": 4, "blocks": 6}, False),
        ({"width": 5, "frames": 1, "blocks": 23}, True),
        ({"width": 5, "frames": 7, "blocks": 4, "exact_steps": False}, True),
        ({"width": 5, "frames": 7, "blocks": 4, "exact_steps": False}, False),
        ({"width": 5, "frames": 6, "blocks": 4, "exact_steps": False, "unroll": 3}, True),
        ({"width": 5, "frames": 23, "blocks": 1, "exact_steps": False, "unroll": 2}, False),
    ],
    ids=str,
)
def test_every_plan_matches_plain_autodiff(change, padded, reverse):
    plan = replace(Plan(BATCH, TIME, TIME, 1, width=8, hoist=True, exact_steps=True), **change)
    first = Matmul(noise(0, 6, 3), noise(1, 6), noise(2, 6, 4), noise(3, BATCH, TIME, 4), dtype="f")
    matmuls = [first, Matmul(0.3 * noise(4, 3, 6), dtype="f")]
    point = matmuls, 0.5 * noise(5, 6, 1), noise(6, BATCH, TIME, 3), noise(7, BATCH, 3)
    seeds = [noise(8, BATCH, TIME, 3), noise(9, BATCH, TIME, 6)], noise(10, BATCH, 3)

    @jax.jit(static_argnums=1)
    def results(point, custom_vjp):
        recurrence = Recurrence(step, plan, (3, 6), jnp.float32, custom_vjp=custom_vjp)

        def run(matmuls, constants, frames, state):
            rest = plan.columns(state), LENGTHS if padded else None, reverse
            ys, state = recur(recurrence, matmuls, constants, frames, *rest)
            return ys, plan.rows(state)

        values, pull_back = jax.vjp(run, *point)
        return values, pull_back(seeds)

    assert_close(results(point, True), results(point, False))
