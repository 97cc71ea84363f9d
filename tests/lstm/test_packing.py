"""Sequences that are packed into a narrow loop give what they give side by side."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nnkit
from nnkit import functional as F
from nnkit.functional.recurrence import plan
from nnkit.functional.recurrence.packing import PackedTimeline
from tests.helpers import assert_close, noise
from tests.lstm import reference

BATCH, TIME = 25, 67
SPEC = F.LSTMSpec(3, 6, projection=4, bidirectional=True, peepholes=True)
SPREAD = np.random.default_rng(0).integers(0, TIME + 1, BATCH)
LENGTHS = st.lists(st.integers(0, TIME), min_size=BATCH, max_size=BATCH).map(np.array)


@pytest.fixture(autouse=True)
def _on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        assert plan.plan_loop(BATCH, TIME, remat=False, may_pack=True).packed
        yield


@partial(jax.jit, static_argnums=0)
def results(options, x, lengths):
    def run(stack, x, state):
        return F.stacked_lstm(stack, x, lengths, state, options=options)

    state = reference.random_state(SPEC, BATCH)
    values, pull_back = jax.vjp(run, reference.random_stack(SPEC), x, state)
    return values, pull_back((noise(1, BATCH, TIME, 8), state))


def frames(lengths):
    padding = np.arange(TIME)[None, :, None] >= lengths[:, None, None]
    return np.where(padding, np.float32("nan"), noise(0, BATCH, TIME, 3))


@settings(max_examples=30)
@given(LENGTHS)
@example(np.full(BATCH, TIME))
@example(np.zeros(BATCH, int))
def test_each_frame_is_visited_once_in_order_and_in_the_fewest_blocks(lengths):
    layout = plan.packed_plan(BATCH, TIME)
    columns = jax.jit(lambda n: vars(PackedTimeline.of(layout, n, False)) | {"plan": None})(
        np.int32(lengths)
    )
    counts = -(-lengths // layout.frames)
    assert columns["blocks"] == max(counts.max(), -(-counts.sum() // layout.width)) <= layout.blocks
    sequences, starts = (
        np.asarray(columns[n])[: columns["blocks"]] for n in ("sequences", "starts")
    )
    for row, length in enumerate(lengths):
        assert (sequences == row).sum(axis=1).max(initial=0) <= 1
        assert starts[sequences == row].tolist() == list(range(0, length, layout.frames))


@pytest.mark.parametrize("remat", [False, True])
@settings(max_examples=12)
@given(LENGTHS)
@example(SPREAD)
@example(np.full(BATCH, TIME))
@example(np.zeros(BATCH, int))
@pytest.mark.slow
def test_values_match_numpy_and_gradients_match_autodiff(remat, lengths):
    x = frames(lengths)
    found = results(F.LSTMOptions(remat=remat), x, lengths)
    assert_close(found, results(F.LSTMOptions(custom_vjp=False), x, lengths))
    stack, state = reference.random_stack(SPEC), reference.random_state(SPEC, BATCH)
    assert_close(found[0], reference.run(stack, x, lengths, state))


def test_under_vmap():
    lengths = np.stack([SPREAD, SPREAD // 5])
    x = np.stack([*map(frames, lengths)])
    mapped = jax.vmap(partial(results, F.LSTMOptions()))(x, lengths)
    for index in range(2):
        alone = results(F.LSTMOptions(custom_vjp=False), x[index], lengths[index])
        assert_close(jax.tree.map(lambda each, index=index: each[index], mapped), alone)


@pytest.mark.slow
def test_natural_gradient_sees_the_same_rows():
    gradient = {"rank_in": 2, "rank_out": 2}
    options = {"natural_gradient": nnkit.layers.NaturalGradient(**gradient), "projection": 4}

    def step(custom_vjp):
        lstm = nnkit.LSTM(3, 6, custom_vjp=custom_vjp, rngs=nnx.Rngs(0), **options)
        evaluate = nnkit.value_and_grad(lambda m: (m(frames(SPREAD), SPREAD)[0] ** 2).sum())
        return nnx.jit(evaluate)(lstm)[:2]

    assert_close(step(True), step(False), 1e-4)
