"""A sequence's result does not depend on how it is batched, padded or cut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnkit
from nnkit import LSTMState
from nnkit import functional as F
from tests.helpers import assert_close, noise
from tests.lstm import reference
from tests.lstm.reference import random_stack, random_state

BOTH = F.LSTMSpec(3, 6, layers=2, projection=4, bidirectional=True, peepholes=True)
FORWARD = F.LSTMSpec(3, 6, layers=2, projection=4, peepholes=True)
BATCH, TIME = 6, 70
LENGTHS = st.lists(st.integers(0, TIME), min_size=BATCH, max_size=BATCH).map(np.array)


@jax.jit
def results(stack, x, lengths, state, d_y):
    values, pull_back = jax.vjp(
        lambda *at: F.stacked_lstm(*at[:2], lengths, at[2]), stack, x, state
    )
    return values, pull_back((d_y, state))


def padded(array, lengths, fill):
    return np.where(
        np.arange(TIME)[None, :, None] < lengths[:, None, None], array, np.float32(fill)
    )


@settings(max_examples=25)
@given(LENGTHS, st.sampled_from([np.nan, np.inf, -1e30]))
def test_padding_reaches_nothing(lengths, fill):
    stack, state = random_stack(BOTH), random_state(BOTH, BATCH)
    x, d_y = noise(0, BATCH, TIME, 3), noise(1, BATCH, TIME, 8)
    dirty = results(stack, padded(x, lengths, fill), lengths, state, padded(d_y, lengths, fill))
    assert_close(dirty, results(stack, x, lengths, state, d_y), 0)
    assert_close(dirty[0], reference.run(stack, x, lengths, state))
    assert_close(dirty[1][1], padded(dirty[1][1], lengths, 0), 0)


@pytest.mark.slow
def test_alone_and_under_vmap_equal_batched():
    lengths = np.array([70, 33, 0, 1, 64, 33])
    stack, state = random_stack(BOTH), random_state(BOTH, BATCH)
    x, d_y = padded(noise(0, BATCH, TIME, 3), lengths, np.nan), noise(1, BATCH, TIME, 8)
    (y, last), (d_stack, d_x, d_state) = results(stack, x, lengths, state, d_y)

    def row(states, index):
        return jax.tree.map(lambda part: part[:, index : index + 1], states)

    alone, (_, d_alone, _) = results(stack, x[1:2, :33], None, row(state, 1), d_y[1:2, :33])
    assert_close((alone, d_alone), (y[1:2, :33], row(last, 1), d_x[1:2, :33]))

    mapped = jax.vmap(results, (None, 0, 0, 1, 0))(
        stack,
        x[:, None],
        lengths[:, None],
        jax.tree.map(lambda p: p[:, :, None], state),
        d_y[:, None],
    )
    (each_y, each_last), (each_stack, each_x, each_state) = mapped
    assert_close((each_y[:, 0], each_x[:, 0]), (y, d_x))
    unmapped = jax.tree.map(lambda part: part[:, :, 0].swapaxes(0, 1), (each_last, each_state))
    assert_close(unmapped, (last, d_state))
    assert_close(jax.tree.map(lambda each: each.sum(axis=0), each_stack), d_stack)


def test_gradient_of_a_vmap_over_models_and_lengths():
    spec = F.LSTMSpec(3, 4, bidirectional=True)
    stacks, x = [random_stack(spec, seed) for seed in range(2)], noise(0, 2, 5, 3)
    lengths = np.array([[5, 2], [1, 3]])

    def loss(stack, lengths):
        return jnp.square(F.stacked_lstm(stack, x, lengths)[0]).sum()

    def stacked(trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    together = jax.grad(lambda stacks: jax.vmap(loss)(stacks, lengths).sum())(stacked(stacks))
    assert_close(together, stacked(list(map(jax.grad(loss), stacks, lengths))))


@settings(max_examples=15)
@given(LENGTHS, st.sampled_from([7, 35]))
def test_chunks_equal_the_whole(lengths, size):
    stack, x, state = random_stack(FORWARD), noise(0, BATCH, TIME, 3), None
    parts = []
    for start in range(0, TIME, size):
        chunk_lengths = np.clip(lengths - start, 0, size)
        y, state = F.stacked_lstm(stack, x[:, start : start + size], chunk_lengths, state)
        parts.append(y)
    assert_close((np.concatenate(parts, axis=1), state), F.stacked_lstm(stack, x, lengths))


def test_gradients_flow_through_a_scan_over_chunks():
    lstm, x = nnkit.LSTM.from_weights(random_stack(FORWARD)), noise(0, 2, 12, 3)

    def chunked(lstm):
        chunks = x.reshape(2, 3, 4, 3).swapaxes(0, 1)
        _, y = jax.lax.scan(
            lambda s, chunk: lstm(chunk, None, s)[::-1], lstm.initial_state(2), chunks
        )
        return jnp.square(y).sum()

    assert_close(jax.grad(chunked)(lstm), jax.grad(lambda lstm: jnp.square(lstm(x)[0]).sum())(lstm))


def test_steps_equal_the_whole():
    spec = F.LSTMSpec(3, 6, layers=2, projection=4, peepholes=True, layer_norm=True)
    lstm = nnkit.LSTM.from_weights(random_stack(spec), zoneout=0.2, dropout=0.5, cell_clip=0.4)
    lstm.eval()
    x, state, outputs = noise(0, 2, 9, 3), None, []
    for time in range(9):
        y, state = lstm.step(x[:, time], state)
        outputs.append(y)
    assert_close((np.stack(outputs, axis=1), state), lstm(x))


def test_cell_scan_and_bidirectional_are_the_stack_s_parts():
    spec = F.LSTMSpec(3, 6, projection=4, bidirectional=True)
    (layer,), state = random_stack(spec), random_state(spec, 2)
    x, lengths = noise(0, 2, 5, 3), np.array([5, 3])
    y, last = reference.run([layer], x, lengths, state)
    assert_close(F.bidirectional_lstm(*layer, x, lengths, state), (y, last))
    for row, half in enumerate(np.split(y, 2, axis=-1)):
        first = LSTMState(state.h[row], state.c[row])
        result = F.lstm_scan(layer[row], x, lengths, first, reverse=bool(row))
        assert_close(result, (half, last.h[row], last.c[row]))
    output, _ = F.lstm_cell(layer[0], x[:, 0], LSTMState(state.h[0], state.c[0]))
    assert_close(output, y[:, 0, :4])


@pytest.mark.parametrize(("batch", "time"), [(2, 4), (2, 0), (0, 4)])
def test_no_frames_returns_the_initial_state(batch, time):
    state, x = random_state(BOTH, batch), np.full((batch, time, 3), np.nan, np.float32)
    (y, last), (d_stack, _, d_state) = results(
        random_stack(BOTH), x, np.zeros(batch, int), state, noise(0, batch, time, 8)
    )
    assert_close((y, last, d_state), (np.zeros((batch, time, 8)), state, state), 0)
    assert not any(leaf.any() for leaf in jax.tree.leaves(d_stack))


def test_a_nan_in_one_sequence_stays_there():
    stack, x = random_stack(BOTH), noise(0, BATCH, TIME, 3)
    clean, _ = F.stacked_lstm(stack, x)
    x[0, 0, 0] = np.nan
    y, _ = F.stacked_lstm(stack, x)
    assert np.isnan(y[0]).any()
    assert_close(y[1:], clean[1:], 0)


def test_streams_carry_the_forward_state_and_reset():
    spec = F.LSTMSpec(3, 6, projection=4, bidirectional=True)
    lstm, x = nnkit.LSTM.from_weights(random_stack(spec)), noise(0, 2, 10, 3)
    _, state = lstm(x[:, :5])
    y, _ = lstm(x[:, 5:], state=lstm.carry(state, reset=[0, 1]))
    whole, fresh = lstm(x)[0][:, 5:], lstm(x[:, 5:])[0]
    # On the last chunk, a backward direction that starts from zero sees what it would in the whole.
    assert_close((y[0], y[1]), (whole[0], fresh[1]))
    assert np.abs(whole[0] - fresh[0]).max() > 0.01


def test_the_program_does_not_grow_with_the_time_axis():
    def size(time):
        x = jax.ShapeDtypeStruct((8, time, 3), np.float32)
        gradient = jax.grad(lambda stack, x: F.stacked_lstm(stack, x)[0].sum())
        return jax.jit(gradient).lower(random_stack(FORWARD), x).as_text().count("\n")

    assert size(256) == size(12800)


@pytest.mark.parametrize("how", ["explicit axes", "shard_map"])
def test_a_batch_that_is_spread_over_devices(how):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    rows, stack = jax.P("data"), random_stack(FORWARD)
    x, lengths = noise(0, 4, 9, 3), np.array([9, 2, 0, 5])

    def run(stack, x, lengths):
        y, state = F.stacked_lstm(stack, x, lengths)
        return y + F.stacked_lstm_step(stack, x[:, 0], state)[0][:, None]

    def gradients(run, *batch):
        return jax.jit(jax.grad(lambda *at: jnp.square(run(*at)).sum(), (0, 1)))(stack, *batch)

    expected = gradients(run, x, lengths)
    if how == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=(jax.P(), rows, rows), out_specs=rows)
    with jax.set_mesh(mesh):
        assert_close(gradients(run, *jax.device_put((x, lengths), rows)), expected)
