import jax
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import algebra
from nnkit import layers as L
from nnkit.optim import UpdateOptions
from tests.components.helpers import Chain, linear_loss, stepper
from tests.helpers import assert_close, noise

LIMITED = UpdateOptions(max_change=0.75)


def trained(seed):
    """It has a shared layer, a fixed one, and statistics."""
    shared = L.NaturalGradientAffine(30, 30, update=LIMITED, rngs=nnx.Rngs(seed))
    model = Chain(
        shared, L.ReLU(30), shared, L.FixedBias(np.ones(30)), L.ClipGradient(30, by_norm=True)
    )
    stepper(linear_loss)(model, noise(seed, 10 + seed, 30), noise(9, 10 + seed, 30))
    return model


@pytest.fixture(scope="module", params=["module", "pytree"])
def pair(request):
    if request.param == "module":
        return trained(0), trained(1)
    return [{"bias": noise(seed, 30), "kernel": [noise(seed + 2, 30, 30)]} for seed in (0, 1)]


def vector(model):
    parts = (
        (model.layers[0].bias[...], model.layers[0].kernel[...])
        if isinstance(model, Chain)
        else model.values()
    )
    return np.concatenate([np.ravel(part) for part in parts], dtype=np.float64)


def test_the_arithmetic_is_that_of_vectors(pair):
    (a, b), (u, v) = pair, map(vector, pair)
    assert algebra.count(a) == 930
    assert_close(algebra.flatten(a), u)
    assert_close(vector(algebra.restore(a, v)), v)
    assert_close(vector(algebra.scale(a, -2)), -2 * u)
    assert_close(vector(algebra.add(a, b, 0.5)), u + 0.5 * v)
    assert_close(algebra.dot(a, b), u @ v)
    assert not vector(algebra.scale(algebra.scale(a, np.nan), 0)).any()
    change = vector(algebra.perturb(a, 0.1, jax.random.key(0))) - u
    assert (change.mean(), change.std()) == pytest.approx((0, 0.1), abs=0.01)
    assert_close(vector(a), u, 0)


def test_statistics_add_clear_and_show():
    a, b = trained(0), trained(1)
    mean = algebra.scale(algebra.add(a, b), 0.5)
    assert mean.layers[0] is mean.layers[2]
    assert_close(mean.layers[3].bias[...], np.ones(30))
    table, cleared = algebra.summary(mean), algebra.summary(algebra.zero_stats(mean))
    for name in ("layers.1.repair.frames", "layers.4.counter.frames"):
        assert (table[name].mean, cleared[name].mean) == (10.5, 0)
    assert cleared["layers.0.preconditioner.inputs.steps"].mean == 1
    assert_close(table["layers.0.kernel"].stddev, mean.layers[0].kernel[...].std())
    assert nnkit.update_options(mean) == {"layers.0": LIMITED}


def test_gradients_pair_with_their_model():
    model = trained(0)
    grads = nnx.grad(lambda model: algebra.dot(model, model))(model)
    assert_close(algebra.dot(model, grads), 2 * np.square(vector(model)).sum())
    assert not vector(algebra.add(model, grads, -0.5)).any()


def test_a_result_can_be_donated_and_a_tied_weight_keeps_its_settings():
    model = Chain(
        L.Affine(3, 3, rngs=nnx.Rngs(0)), L.Affine(3, 3, update=LIMITED, rngs=nnx.Rngs(1))
    )
    model.layers[1].kernel = model.layers[0].kernel
    assert nnkit.update_options(model) == {"layers.0.kernel": LIMITED, "layers.1": LIMITED}
    for leaf in jax.tree.leaves(nnx.state(algebra.zero_stats(model))):
        leaf.delete()
    assert algebra.flatten(model).shape == (15,)


def test_a_mismatch_is_named():
    with pytest.raises(ValueError, match=r"'w' is \(2,\) in one, \(3,\) in the other"):
        algebra.add({"w": np.ones(2)}, {"w": np.ones(3)})
    with pytest.raises(ValueError, match=r"vector has shape \(3,\), expected \(2,\)"):
        algebra.restore({"w": np.ones(2)}, np.ones(3))
