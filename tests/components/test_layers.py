"""Values, true gradients, padding, initial weights and errors, for every layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from flax import nnx
from jax.test_util import check_grads

import nnkit
from nnkit import functional as F
from nnkit import layers as L
from tests.components.catalogue import LAYERS, R, scipy_gmm
from tests.components.helpers import Probe, linear_loss, repairing_value_and_grad
from tests.helpers import assert_close, noise


def frames(name, rows=15):
    return np.exp(noise(0, rows, 6)) if name == "Log" else noise(0, rows, 6)


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_plain_gradients(name):
    (layer, in_numpy), x = LAYERS[name], frames(name)
    expected = in_numpy(layer)(x.astype(np.float64))
    assert_close(layer(x.reshape(3, 5, 6)), expected.reshape(3, 5, layer.out_features))
    assert_close(layer(x[0]), expected[0])
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    with jax.enable_x64():
        point = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), (params, x))
        run = jax.jit(lambda params, x: nnx.merge(graph, params, rest)(x))
        check_grads(run, point, 1, ["rev"], atol=1e-7, rtol=1e-7, eps=1e-6)


@pytest.mark.parametrize("name", LAYERS)
def test_padding_changes_no_statistic_or_gradient(name):
    layer, x = LAYERS[name][0], frames(name)
    mask = np.asarray(nnkit.frame_mask(np.array([5, 0, 4]), 5))
    d_y, kept = noise(3, 15, layer.out_features), mask.ravel()

    @nnx.jit
    def run(probe, d_y, mask):
        return repairing_value_and_grad(lambda p: linear_loss(p.layer, p.x[...], d_y, mask))(probe)

    x[~kept] = np.nan
    padded, whole = (Probe(nnx.clone(layer), each) for each in (x.reshape(3, 5, 6), x[kept]))
    loss, grads, stats = run(padded, d_y.reshape(3, 5, -1), mask)
    expected_loss, expected, expected_stats = run(whole, d_y[kept], None)
    d_x = grads.pop("x")[...].reshape(15, 6)
    assert not d_x[~kept].any()
    assert_close((loss, d_x[kept], grads), (expected_loss, expected.pop("x"), expected), 1e-4)
    assert_close(without_bases(stats), without_bases(expected_stats), 1e-4)
    if name in ("Sigmoid", "Tanh", "ReLU", "Composite"):
        assert [*stats.values()][-1].repaired > 0


def without_bases(stats):
    """A basis has arbitrary signs; the gradients already depend on it."""
    return {k: s._replace(basis=None) if isinstance(s, F.Fisher) else s for k, s in stats.items()}


@pytest.mark.parametrize(
    "name", ["NaturalGradientAffine", "Composite", "ClipGradient", "ScaleAndOffset"]
)
def test_bfloat16_activations(name):
    def run(dtype):
        model = Probe(nnx.clone(LAYERS[name][0]), jnp.asarray(frames(name, 60), dtype))
        model.set_attributes(dtype=dtype, raise_if_not_found=False)
        return nnx.jit(nnkit.value_and_grad(lambda m: jnp.square(m.layer(m.x[...])).sum()))(model)[
            1
        ]

    grads = run(jnp.bfloat16)
    assert grads["x"].dtype == jnp.bfloat16
    assert_close(grads, run(jnp.float32), 0.05)


def test_derivatives_at_zero_are_zero():
    for layer in (L.Pnorm(4, 2), L.ReLU(4)):
        assert_close(jax.grad(lambda x, m=layer: m(x).sum())(jnp.zeros(4)), np.zeros(4), 0)


def test_a_product_with_a_zero_has_its_gradient():
    assert_close(
        jax.grad(lambda x: F.elementwise_product(x, 1)[0])(jnp.array([0.0, 2, 3])),
        np.array([6, 0, 0]),
    )


def test_softmax_is_floored():
    assert_close(jnp.log(L.Softmax(2)(np.array([0.0, 200.0]))), np.array([np.log(1e-20), 0]))


def test_tiny_scales_are_lifted_but_still_learn():
    def run(x, scales):
        return F.scale_and_offset(x, scales, jnp.zeros(4))

    x, scales = jnp.full(4, 2.0), jnp.array([0, -1e-6, 1e-6, 2e-4])
    lifted = np.array([1e-4, -1e-4, 1e-4, 2e-4])
    assert_close(run(x, scales), 2 * lifted)
    assert_close(jax.grad(lambda *at: run(*at).sum(), (0, 1))(x, scales), (lifted, x))


def test_hardmax_picks_one_winner_and_refuses_gradients():
    x = jnp.array([[1.0, 3, 3], [2, 0, 1]])
    assert L.Hardmax(3)(x).tolist() == [[0, 1, 0], [1, 0, 0]]
    with pytest.raises(TypeError, match="Hardmax cannot be differentiated"):
        jax.jit(jax.grad(lambda x: L.Hardmax(3)(x).sum()))(x)
    stopped = jax.grad(lambda x: (F.hardmax(jax.lax.stop_gradient(x)) * x).sum())(x)
    assert_close(stopped, F.hardmax(x))


@pytest.mark.parametrize(
    ("build", "in_training", "at_inference", "whole_frames"),
    [
        (lambda: L.Dropout(50, 0.3, **R), 1, 0.7, False),
        (lambda: L.Dropout(50, 0.3, per_frame=True, **R), 1, 0.7, True),
        (lambda: L.InvertedDropout(50, 0.3, **R), 1 / 0.7, 1, False),
    ],
)
def test_dropout(build, in_training, at_inference, whole_frames):
    layer, x, key = build(), np.ones((8000, 50), np.float32), jax.random.key(0)
    y = layer(x, key=key)
    assert (y == 0).mean() == pytest.approx(0.3, abs=0.015)
    assert_close(y, (y != 0) * in_training)
    assert bool((y == y[:, :1]).all()) == whole_frames
    # Kaldi would pass the gradient wherever the input is zero, dropped or not.
    assert_close(jax.grad(lambda x: layer(x, key=key).sum())(0 * x), y)
    assert (layer(x) != layer(x)).any()
    layer.eval()
    assert_close(layer(x), at_inference * x)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("per_frame", [(), (0, 1, 2), (1,), (0, 2)], ids=str)
def test_the_gmm_matches_scipy_with_gradients_to_all_inputs(per_frame):
    shapes = [(7, n) if index in per_frame else (n,) for index, n in enumerate((3, 15, 3))] + [
        (7, 5)
    ]
    point = tuple(noise(seed, *shape, dtype=np.float64) for seed, shape in enumerate(shapes))
    assert_close(F.gmm_log_likelihood(*point), scipy_gmm(*point), 1e-12)
    check_grads(jax.jit(F.gmm_log_likelihood), point, 1, atol=1e-6, rtol=1e-6, eps=1e-6)


def test_the_gmm_survives_far_frames_and_tight_components():
    logits, log_stddevs = np.float32([0, 1, -1]), np.float32([-4, -4, -4])
    means = 1000 + 100 * noise(0, 3 * 8)
    x = np.float32([means[:8] + 0.01, means[8:16] - 0.02, np.zeros(8)])
    expected = scipy_gmm(logits, means, log_stddevs, x)
    np.testing.assert_allclose(
        F.gmm_log_likelihood(logits, means, log_stddevs, x), expected, rtol=1e-5
    )


def test_the_gmm_layer_takes_padded_per_frame_parameters():
    layer, x, means = L.GMMLogLikelihood(5, 3, **R), noise(0, 4, 5), noise(1, 4, 15)
    mask = np.array([True, True, True, False])
    x[3] = means[3] = np.nan
    expected = scipy_gmm(np.zeros(3), means[:3], np.zeros(3), x[:3])
    assert_close(layer(x, mask, means=means)[:, 0], np.append(expected, 0))
    assert np.isfinite(
        nnkit.algebra.flatten(nnx.grad(lambda m: m(x, mask, means=means).sum())(layer))
    ).all()


def temporary_bytes(layer, rows):
    gradient = jax.jit(lambda layer, x: nnx.grad(lambda m, x: m(x).sum(), argnums=(0, 1))(layer, x))
    x = jax.ShapeDtypeStruct((rows, layer.in_features), np.float32)
    return gradient.lower(layer, x).compile().memory_analysis().temp_size_in_bytes


def test_the_shared_gmm_never_holds_all_the_differences():
    assert temporary_bytes(L.GMMLogLikelihood(128, 256, **R), 2048) < 4 * 2048 * 256 * 128 / 10


def test_composite_holds_one_chunk_s_intermediates():
    parts = L.Affine(8, 512, **R), L.Tanh(512), L.Affine(512, 8, **R)
    assert temporary_bytes(L.Composite(*parts, max_rows=256), 16384) < 4 * 16384 * 512 / 8


@pytest.mark.parametrize(
    ("layer", "fan_in", "bias_stddev"),
    [
        (L.Affine(100, 900, **R), 100, 1),
        (L.NaturalGradientAffine(100, 900, **R), 100, 1),
        (L.BlockAffine(100, 900, 4, **R), 25, 1),
        (L.RepeatedAffine(100, 900, 4, **R), 25, 0),
    ],
)
def test_initial_weights_are_kaldi_s(layer, fan_in, bias_stddev):
    assert scipy.stats.kstest(layer.kernel[...].ravel() * fan_in**0.5, "norm").pvalue > 1e-3
    assert float(layer.bias[...].std()) == pytest.approx(bias_stddev, abs=0.1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: L.Pnorm(7, 2), "out_features is 2, expected a divisor of in_features, 7"),
        (lambda: L.ElementwiseProduct(4, 4), "expected less than in_features"),
        (lambda: L.SumBlock(0, 1), "in_features is 0"),
        (lambda: L.SumGroup(sizes=[2, 0]), "size is 0"),
        (lambda: L.SumGroup(4), "either in_features and out_features, or sizes"),
        (lambda: L.Permute([0, 2, 2]), "not a permutation of 0 to 2: it lacks 1"),
        (lambda: L.Permute([0, -1]), "not a permutation"),
        (lambda: L.Permute([0.0, 1.0]), "not integers"),
        (lambda: L.Dropout(3, 1.1), r"proportion is 1.1, expected a number in \[0, 1\]"),
        (lambda: L.InvertedDropout(3, 1.0), r"rate is 1.0, expected a number in \[0, 1\)"),
        (lambda: L.Dropout(3, 0.5)(np.ones(3)), "has no rngs and got no key"),
        (lambda: L.Sigmoid(3, self_repair_scale=0.1), "self_repair_scale is 0.1"),
        (lambda: L.Tanh(3, upper_threshold=0.9), "tanh has no upper_threshold"),
        (lambda: L.Softmax(3, self_repair_scale=0.01), "softmax has no self-repair"),
        (lambda: L.ReLU(6, block_features=4), "block_features is 4"),
        (lambda: L.ReLU(6, lower_threshold=0.99), "lower_threshold is 0.99"),
        (lambda: L.ClipGradient(3, threshold=-1), "threshold is -1"),
        (lambda: L.NoOp(3, backprop_scale=np.nan), "backprop_scale is nan"),
        (lambda: L.Affine(3, 2, param_stddev=-1, **R), "param_stddev is -1"),
        (lambda: L.Linear(3, 2, natural_gradient=L.NaturalGradient(rank_in=0), **R), "rank is 0"),
        (lambda: L.Linear(3, 2, natural_gradient=F.FisherOptions(2), **R), "expected a bool or"),
        (lambda: L.BlockAffine(6, 4, 3, **R), "blocks is 3, expected a divisor of out_features"),
        (lambda: L.RepeatedAffine(5, 4, 2, **R), "repeats is 2, expected a divisor of in_features"),
        (lambda: L.FixedAffine(np.ones(3)), "expected a matrix"),
        (lambda: L.PerElementScale(3, scales=np.ones(2)), r"expected \(3,\)"),
        (lambda: L.PerElementScale(3, param_stddev=1), "pass rngs"),
        (lambda: L.PerElementOffset(3, offsets=np.ones(6)), "length of offsets is 6"),
        (lambda: L.Composite(L.Tanh(3), L.Tanh(4)), "takes 4 features, but gets 3"),
        (lambda: L.Composite(L.Dropout(3, 0.1)), "component 0 is a Dropout"),
        (lambda: L.Composite(L.Composite(L.Tanh(3))), "component 0 is a Composite"),
        (lambda: L.GMMLogLikelihood(3, 0, **R), "components is 0"),
        (lambda: F.gmm_log_likelihood(*map(jnp.ones, (2, 5, 2, (4, 3)))), r"means has .*\(6,\)"),
        (lambda: L.Tanh(3)(np.ones((2, 4))), r"Tanh: x has shape \(2, 4\), expected \(..., 3\)"),
        (lambda: L.Tanh(3)(np.ones((2, 5, 3)), [5, 2]), "nnkit.frame_mask"),
        (lambda: nnkit.optim.UpdateOptions(max_change=-1), "max_change is -1"),
    ],
)
def test_a_bad_setting_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="Linear has no option 'bias_stddev'"):
        L.Linear(3, 2, bias_stddev=1.0, **R)
