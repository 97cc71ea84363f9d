"""What PyTorch lacks, against the equations in NumPy and finite differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import functional as F
from tests.helpers import assert_close, noise
from tests.lstm import reference
from tests.lstm.reference import random_stack, random_state

CASES = {
    "kaldi": ({"peepholes": True, "projection": 5, "bidirectional": True, "merge": "sum"}, {}),
    "layer norm": ({"layer_norm": True, "peepholes": True, "projection": 3}, {}),
    "layer norm without bias": ({"layer_norm": True, "bias": False, "layers": 2}, {}),
    "zoneout": ({"projection": 3, "bidirectional": True}, {"zoneout": 0.3}),
    "remat": ({"peepholes": True, "bidirectional": True}, {"remat": True, "zoneout": 0.2}),
}


def inputs(spec, batch, time, dtype=np.float32):
    lengths = np.random.default_rng(0).integers(0, time, batch)
    lengths[0] = time - 1
    x = noise(0, batch, time, spec.in_features, dtype=dtype)
    return (random_stack(spec, dtype=dtype), x, random_state(spec, batch, dtype=dtype)), lengths


def projected(result):
    """A scalar that depends on every output and state."""
    leaves = jax.tree.leaves(result)
    return sum((leaf * noise(seed, *leaf.shape)).sum() for seed, leaf in enumerate(leaves))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("case", "batch", "time"),
    [*((case, 9, 40) for case in CASES), ("layer norm", 3, 6), ("zoneout", 3, 6)],
)
def test_values_and_finite_differences(case, batch, time):
    sizes, settings = CASES[case]
    spec, options = F.LSTMSpec(4, 5, **sizes), F.LSTMOptions(**settings)
    point, lengths = inputs(spec, batch, time, np.float64)

    def run(point, key=None):
        stack, x, state = point
        return F.stacked_lstm(
            stack, x, lengths, state, merge=spec.merge, dropout=0.2, key=key, options=options
        )

    stack, x, state = point
    expected = reference.run(stack, x, lengths, state, spec.merge, zoneout=options.zoneout)
    assert_close(run(point), expected, 1e-11)

    # One case keeps zoneout's average; the others train with random masks.
    key = None if case == "zoneout" and batch == 3 else jax.random.key(1)
    loss = jax.jit(lambda point: projected(run(point, key)))
    leaves, structure = jax.tree.flatten(point)
    for index, gradient in enumerate(jax.tree.leaves(jax.grad(loss)(point))):
        step = 1e-6 * noise(index, *gradient.shape, dtype=np.float64)
        above, below = (
            loss(structure.unflatten([*leaves[:index], moved, *leaves[index + 1 :]]))
            for moved in (leaves[index] + step, leaves[index] - step)
        )
        assert np.vdot(gradient, step) == pytest.approx(float(above - below) / 2, rel=1e-6)


@pytest.mark.usefixtures("float64")
def test_the_cell_clip_bounds_values_and_passes_gradients():
    spec = F.LSTMSpec(4, 5, peepholes=True)
    (stack, x, state), lengths = inputs(spec, 3, 6, np.float64)
    options = F.LSTMOptions(cell_clip=0.2)
    result = F.stacked_lstm(stack, x, lengths, state, options=options)
    assert_close(result, reference.run(stack, x, lengths, state, clip=0.2), 1e-11)

    def final_cell(c, clip):
        options = F.LSTMOptions(cell_clip=clip)
        return F.stacked_lstm(stack, x[:, :1], None, state._replace(c=c), options=options)[1].c

    assert (np.abs(final_cell(state.c, 0.2)) == 0.2).mean() > 0.5
    clipped, free = (jax.grad(lambda c, k=k: final_cell(c, k).sum())(state.c) for k in (0.2, None))
    assert_close(clipped, free, 1e-12)


@pytest.mark.parametrize(
    ("batch", "time", "padded"),
    [(5, 131, True), (3, 350, False)],
    ids=["a padded batch, with one product a step", "a narrow batch, with inputs by the block"],
)
def test_several_blocks_match_plain_autodiff(batch, time, padded):
    spec = F.LSTMSpec(4, 6, projection=3, bidirectional=True, peepholes=True)
    point, lengths = inputs(spec, batch, time)

    def run(custom_vjp):
        def loss(point):
            stack, x, state = point
            options = F.LSTMOptions(zoneout=0.2, cell_clip=0.5, custom_vjp=custom_vjp)
            given = lengths if padded else None
            result = F.stacked_lstm(stack, x, given, state, key=jax.random.key(0), options=options)
            return projected(result), result

        return jax.jit(jax.grad(loss, has_aux=True))(point)

    assert_close(run(True), run(False))


@pytest.mark.usefixtures("float64")
def test_the_plain_loop_has_forward_and_second_derivatives():
    (stack, x, _), lengths = inputs(F.LSTMSpec(3, 4, projection=2), 2, 5, np.float64)

    def loss(x, custom_vjp=False):
        options = F.LSTMOptions(custom_vjp=custom_vjp, remat=True)
        return projected(F.stacked_lstm(stack, x, lengths, options=options))

    direction = noise(5, *x.shape, dtype=np.float64)
    _, curvature = jax.jvp(jax.grad(loss), (x,), (direction,))
    above, below = (jax.grad(loss)(x + step * direction, True) for step in (1e-6, -1e-6))
    assert_close(curvature, (above - below) / 2e-6, 1e-6)


def test_zoneout_holds_units_at_its_rate():
    lstm = nnkit.LSTM(3, 50, zoneout=0.3, rngs=nnx.Rngs(0))
    y, _ = lstm(noise(0, 8, 80, 3))
    held = np.asarray(y[:, 1:] == y[:, :-1])
    assert held.mean() == pytest.approx(0.3, abs=0.015)
    for axis in range(3):
        assert (held & np.roll(held, 1, axis)).mean() == pytest.approx(0.09, abs=0.015)


def test_dropout_is_between_layers_and_at_its_rate():
    # The second layer passes a small input straight through, so it shows the mask.
    first = random_stack(F.LSTMSpec(3, 40))[0]
    kernel = np.concatenate([np.zeros((80, 40)), np.eye(40) * 1e-3, np.zeros((40, 40))])
    bias = np.repeat([30.0, -30.0, 0.0, 30.0], 40)
    stack = [first, [F.LSTMWeights(kernel, np.zeros((160, 40)), bias)]]
    x = noise(0, 8, 50, 3)
    whole, state = F.stacked_lstm(stack, x)
    y, dropped_state = F.stacked_lstm(stack, x, dropout=0.25, key=jax.random.key(0))
    dropped = np.abs(y) < np.abs(whole) / 2
    assert dropped.mean() == pytest.approx(0.25, abs=0.015)
    assert_close(y, np.where(dropped, 0, whole / 0.75))
    assert_close(dropped_state.h[0], state.h[0])


def test_remat_needs_a_fraction_of_the_memory():
    def memory(remat):
        lstm = nnkit.LSTM(8, 64, projection=8, remat=remat, rngs=nnx.Rngs(0))
        gradient = jax.jit(jax.grad(lambda lstm, x: lstm(x)[0].sum()))
        x = jax.ShapeDtypeStruct((8, 4000, 8), np.float32)
        return gradient.lower(lstm, x).compile().memory_analysis().temp_size_in_bytes

    assert memory(True) < memory(False) / 8


@pytest.mark.parametrize(("batch", "time"), [(1, 30), (16, 40)])
def test_bfloat16_stays_close_to_float32(batch, time):
    spec = F.LSTMSpec(8, 16, projection=8, peepholes=True)
    point, lengths = inputs(spec, batch, time)

    def run(dtype):
        def loss(point):
            stack, x, state = point
            y, state = F.stacked_lstm(stack, x, lengths, state, options=F.LSTMOptions(dtype=dtype))
            return projected((y.astype(np.float32), state)), (y, state)

        return jax.grad(loss, has_aux=True)(point)

    gradients, (y, state) = run(jnp.bfloat16)
    assert y.dtype == jnp.bfloat16
    assert {leaf.dtype for leaf in jax.tree.leaves((gradients, state))} == {np.dtype("float32")}
    assert_close((gradients, (y, state)), run(jnp.float32), 0.05)


def test_bfloat16_weights_and_inputs_set_the_default_type():
    lstm = nnkit.LSTM(3, 4, peepholes=True, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x = jnp.asarray(noise(0, 2, 5, 3), jnp.bfloat16)
    gradients = nnx.grad(lambda lstm: lstm(x)[0].sum())(lstm)
    assert {leaf.dtype for leaf in jax.tree.leaves((gradients, lstm(x)[0]))} == {x.dtype}
    assert lstm(x.astype(np.float32))[0].dtype == np.float32
