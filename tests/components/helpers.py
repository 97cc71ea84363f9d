import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax.numpy as jnp
import numpy as np
from flax import nnx

import nnkit
from tests.helpers import noise

# With this seed, each of a model's first eight rules may repair on its first minibatch.
REPAIRING_SEED = 1282
repairing_value_and_grad = partial(nnkit.value_and_grad, seed=REPAIRING_SEED)


class Chain(nnx.Module):
    def __init__(self, *layers):
        self.layers = nnx.List(layers)

    def __call__(self, x, mask=None):
        for layer in self.layers:
            x = layer(x, mask)
        return x


class Probe(nnx.Module):
    """A layer whose input is a parameter, so that its derivative is among the gradients."""

    def __init__(self, layer, x):
        self.layer, self.x = layer, nnx.Param(jnp.asarray(x))


def in_new_process(function, *arguments):
    """For what happens once in a process, or lasts as long as it does."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nnkit.graph", "pytest"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def stepper(loss, seed=REPAIRING_SEED):
    """A jitted call that applies the stats and returns the gradients."""

    @nnx.jit
    def step(model, *batch):
        _, grads, stats = nnkit.value_and_grad(loss, seed=seed)(model, *batch)
        nnkit.apply_stats(model, stats)
        return nnx.to_pure_dict(grads)

    return step


def linear_loss(layer, x, d_y, mask=None):
    return (layer(x, mask) * d_y).sum()


def correlated(seed, rows, width):
    """Rows with a spread of variances and a mean, as natural gradient meets them."""
    mixing = noise(width, width, width) * np.geomspace(1, 0.05, width, dtype=np.float32)[:, None]
    return noise(seed, rows, width) @ mixing + np.float32(0.5)
