"""Natural gradient against the paper's dense statement in float64."""

import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import functional as F
from nnkit import layers as L
from tests.components import reference
from tests.components.helpers import correlated, linear_loss, stepper
from tests.components.reference import NaturalGradient
from tests.helpers import assert_close, noise

R = {"rngs": nnx.Rngs(0)}
TOLERANCE = 1e-4


def test_a_new_estimate_is_orthonormal_and_takes_one_spare_copy_to_make():
    tracemalloc.start()
    try:
        basis = F.init_fisher(20_000, F.FisherOptions(80)).basis
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * basis.nbytes
    assert_close(np.float64(basis) @ np.float64(basis).T, np.eye(80))


def joined(grads):
    return np.column_stack([grads[name] for name in ("kernel", "bias") if name in grads])


@pytest.mark.parametrize(
    ("features", "outputs", "rows", "history"),
    [(12, 9, 50, 2000.0), (12, 9, 50, 10.0), (60, 200, 300, 500.0), (2, 1, 20, 2000.0)],
    ids=["usual", "forgetting capped", "full ranks", "one output"],
)
def test_an_affine_over_its_start_up_and_update_period(features, outputs, rows, history):
    settings = L.NaturalGradient(num_samples_history=history)
    layer, step = L.Affine(features, outputs, natural_gradient=settings, **R), stepper(linear_loss)
    sides = (
        NaturalGradient(features + 1, min(20, (features + 1) // 2), history=history),
        NaturalGradient(outputs, min(80, (outputs + 1) // 2), history=history),
    )
    for index in range(20):
        x, d_y = correlated(index, rows, features), correlated(50 + index, rows, outputs)
        assert_close(
            joined(step(layer, x, d_y)), reference.affine_gradient(*sides, x, d_y), TOLERANCE
        )


@pytest.mark.parametrize(
    ("build", "sides"),
    [
        (lambda: L.NaturalGradientPerElementScale(12), {"scales": (12, 8, 10)}),
        (lambda: L.PerElementOffset(12, block_features=6), {"offsets": (6, 20, 4)}),
        (lambda: L.ScaleAndOffset(12), {"scales": (12, 20, 4), "offsets": (12, 20, 4)}),
        (lambda: L.ConstantFunction(12, 12), {"output": (12, 40, 1)}),
    ],
)
def test_vectors(build, sides):
    layer, step = build(), stepper(linear_loss)
    sides = {name: NaturalGradient(*settings) for name, settings in sides.items()}
    for index in range(16):
        x, d_y = correlated(index, 60, 12), correlated(50 + index, 60, 12)
        grads = step(layer, x, d_y)
        for name, side in sides.items():
            rows = (d_y * x if name == "scales" else d_y).reshape(-1, len(grads[name]))
            assert_close(grads[name], side(rows).sum(axis=0), TOLERANCE)


def test_a_repeated_affine_preconditions_its_summed_gradient():
    layer, side = L.NaturalGradientRepeatedAffine(16, 40, 2, **R), NaturalGradient(9, 4)
    step = stepper(linear_loss)
    for index in range(16):
        x, d_y = correlated(index, 30, 16), correlated(50 + index, 30, 40)
        plain = reference.affine_gradient(np.copy, np.copy, x.reshape(-1, 8), d_y.reshape(-1, 20))
        assert_close(joined(step(layer, x, d_y)), side(plain), TOLERANCE)


def test_freezing_keeps_the_estimate_and_can_be_undone():
    layer, step = L.Linear(8, 6, **R), stepper(linear_loss)
    sides = NaturalGradient(8, 4), NaturalGradient(6, 3)
    for index, frozen in enumerate([True, True, False, False, True, True]):
        layer = nnkit.algebra.freeze_natural_gradient(layer, frozen)
        sides[0].frozen = sides[1].frozen = frozen
        x, d_y = correlated(index, 900, 8)[:, ::-1] * 3**index, correlated(50 + index, 900, 6)
        expected = reference.affine_gradient(*sides, x, d_y, bias=False)
        assert_close(joined(step(layer, x, d_y)), expected, TOLERANCE)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: 0 * x,
        lambda x: x[:2],
        lambda x: x[:1].repeat(50, 0),
        lambda x: 1e12 * x,
        lambda x: 1e-12 * x,
    ],
    ids=["zeros", "fewer rows than the rank", "rank one", "huge", "tiny"],
)
def test_degenerate_rows_keep_their_norm_and_an_orthonormal_basis(spoil):
    options = F.FisherOptions(5)
    fisher, advance = F.init_fisher(10, options), jax.jit(F.advance_fisher, static_argnums=2)
    for index in range(12):
        rows = correlated(index, 50, 10)
        rows = jnp.asarray(spoil(rows) if index // 4 != 1 else rows)
        passes = 0
        while F.needs_warm_up(fisher, sums := F.fisher_sums(rows, None, F.watch(fisher, options))):
            fisher, passes = advance(fisher, sums, options), passes + 1
        assert passes == (0 if index else 1 if len(rows) == 2 else 3)
        result = F.precondition(rows, fisher, sums, options)
        assert np.linalg.norm(np.float64(result)) == pytest.approx(
            np.linalg.norm(np.float64(rows)), 1e-3, 0
        )
        fisher = advance(fisher, sums, options)
        assert_close(fisher.basis @ fisher.basis.T, np.eye(5))


@pytest.mark.parametrize("fault", ["nan", "padding"])
def test_a_minibatch_with_nothing_usable_changes_nothing(fault):
    layer, step = L.NaturalGradientAffine(6, 4, **R), stepper(linear_loss)
    x, d_y, everything = correlated(0, 20, 6), correlated(1, 20, 4), np.ones(20, bool)
    for _ in range(2):
        before = nnx.state(nnx.clone(layer))
        step(layer, x * np.nan, d_y * np.nan, everything & (fault == "nan"))
        chex.assert_trees_all_equal(nnx.state(layer), before)
        step(layer, x, d_y, everything)


@pytest.mark.parametrize("how", ["tuned", "remat", "plain", "steps"])
@pytest.mark.slow
def test_the_lstm_is_two_affine_components_over_all_its_frames(how):
    """Against the same recurrence built from layers, whose natural gradient is tested above."""
    options = {"remat": how == "remat", "custom_vjp": how != "plain"}
    lstm = nnkit.LSTM(
        5, 6, projection=4, recurrent_bias=True, natural_gradient=True, **options, **R
    )
    w = lstm.weights[0][0]
    gates = np.column_stack([w.input_kernel, w.recurrent_kernel, w.total_bias])
    parts = nnx.Sequential(
        L.NaturalGradientAffine.from_matrix(gates), L.Linear.from_matrix(w.projection)
    )
    lengths = np.array([70, 3, 0, 41, 66, 12, 70, 55, 9]) if how != "steps" else np.full(9, 70)
    mask = np.arange(70) < lengths[:, None]

    def from_parts(parts, x, d_y):
        def frame(state, inputs):
            x, valid = inputs
            i, f, g, o = jnp.split(parts.layers[0](jnp.hstack([x, state[0]]), valid), 4, axis=1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = parts.layers[1](jax.nn.sigmoid(o) * jnp.tanh(c), valid)
            return (h, c), h

        _, y = jax.lax.scan(
            frame, (jnp.zeros((9, 4)), jnp.zeros((9, 6))), (x.swapaxes(0, 1), mask.T)
        )
        return (y.swapaxes(0, 1) * d_y).sum()

    def from_lstm(lstm, x, d_y):
        if how != "steps":
            return (lstm(x, lengths)[0] * d_y).sum()
        _, y = jax.lax.scan(
            lambda s, x: lstm.step(x, s)[::-1], lstm.initial_state(9), x.swapaxes(0, 1)
        )
        return (y.swapaxes(0, 1) * d_y).sum()

    ours, theirs = stepper(from_lstm), stepper(from_parts)
    for index in range(3):
        x = np.where(mask[..., None], correlated(index, 630, 5).reshape(9, 70, 5), np.nan)
        d_y = noise(9 + index, 9, 70, 4)
        grads, expected = ours(lstm, x, d_y)["cells"][0], theirs(parts, x, d_y)["layers"]
        for bias in ("bias", "recurrent_bias"):
            gates = np.column_stack([grads["input_kernel"], grads["recurrent_kernel"], grads[bias]])
            assert_close(gates, joined(expected[0]), TOLERANCE)
        assert_close(grads["projection"], expected[1]["kernel"], TOLERANCE)


@pytest.mark.usefixtures("float64")
@pytest.mark.slow
def test_a_full_lstm_preconditions_its_matrices_alike_in_both_loops():
    x, lengths = noise(0, 4, 30, 3, dtype=np.float64), np.array([30, 7, 22, 0])

    def loss(lstm):
        return jnp.sin(3 * lstm(x, lengths)[0]).sum()

    def build(**options):
        sizes = {"bidirectional": True, "peepholes": True, "layer_norm": True}
        return nnkit.LSTM(
            3, 16, **sizes, **options, param_dtype=float, natural_gradient=True, rngs=nnx.Rngs(0)
        )

    tuned, plain = (stepper(loss)(build(custom_vjp=each))["cells"] for each in (True, False))
    assert_close(tuned, plain, 1e-8)
    true = nnx.to_pure_dict(nnx.grad(loss)(build()))["cells"]
    for row in range(2):
        assert_close(
            [tuned[row][n] for n in ("bias", "peepholes")],
            [true[row][n] for n in ("bias", "peepholes")],
        )
        assert not np.allclose(tuned[row]["input_kernel"], true[row]["input_kernel"], rtol=0.1)
