"""Each rule does the job that it is there for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nnkit
from benchmarks import convergence
from nnkit import layers as L
from tests.components.helpers import Chain
from tests.helpers import noise


def train(model, update, loss, batches):
    optimiser = nnx.Optimizer(model, update, wrt=nnx.Param)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    def run(carry, batch):
        model, optimiser = carry
        value, grads, stats = nnkit.value_and_grad(loss)(model, batch)
        optimiser.update(model, grads)
        nnkit.apply_stats(model, stats)
        return carry, value

    return run((model, optimiser), jnp.asarray(batches))[1]


@pytest.mark.parametrize("repair", [True, False])
@pytest.mark.parametrize(("activation", "bias"), [(L.ReLU, -8), (L.Sigmoid, 25), (L.Tanh, -12)])
def test_dead_and_saturated_units_recover_only_with_self_repair(activation, bias, repair):
    rngs = nnx.Rngs(0)
    model = Chain(
        L.Affine(4, 16, bias_mean=bias, bias_stddev=0.0, rngs=rngs),
        activation(16, self_repair_scale=0.09 * repair),
        L.Affine(16, 1, rngs=rngs),
    )
    batches = noise(0, 8000, 64, 4)
    losses = train(
        model, optax.sgd(8e-4), lambda m, x: jnp.square(m(x) - x[:, :1]).sum() / 2, batches
    )
    slopes = jax.grad(lambda z: model.layers[1](z).sum())(model.layers[0](batches[0])).mean(axis=0)
    error = losses[-50:].mean() / 32
    if repair:
        assert slopes.min() > 0.02
        assert error < 0.05
    else:
        assert slopes.max() < 1e-3
        assert error > 0.9


@pytest.mark.parametrize("clip", [True, False])
def test_an_exploding_recurrence_trains_only_with_clipping(clip):
    """A linear recurrence that starts by growing 20% a frame learns to be a delay line."""
    model = Chain(
        L.Affine.from_matrix(np.column_stack([1.2 * np.eye(3), np.ones(3), np.zeros(3)])),
        L.ClipGradient(3, threshold=1.0, by_norm=True) if clip else L.NoOp(3),
    )

    def loss(model, x):
        _, states = jax.lax.scan(
            lambda h, x: (model(jnp.hstack([h, x])),) * 2, jnp.zeros((8, 3)), x
        )
        return jnp.square(states[2:] - jnp.concatenate([x[2:], x[1:-1], x[:-2]], axis=2)).sum() / 2

    losses = train(model, optax.sgd(5e-5), loss, noise(0, 3000, 25, 8, 1))
    assert losses[0] > 1e5
    assert losses[-1] < 0.1 if clip else np.isnan(losses[-1])


@pytest.mark.optimised
@pytest.mark.slow
def test_natural_gradient_beats_sgd_on_real_speech(shared, kaldi, tmp_path):
    data = convergence.load(shared / "kaldi/fsdd_hybrid/train", kaldi, tmp_path)
    results = [convergence.losses(data, natural, width=64, steps=200) for natural in (False, True)]
    for by_rate in results:
        assert 0 < np.argmin(by_rate) < len(by_rate) - 1, "the best rate is not bracketed"
    assert min(results[1]) < 0.9 * min(results[0])
