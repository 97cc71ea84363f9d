"""A call remembers how it took the components apart, and still sees every change to them."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import layers
from tests.helpers import assert_close, noise

X = noise(0, 2, 3, 4)


class Own(nnx.Module):
    def __init__(self):
        self.scale, self.offset = 2.0, nnx.data(jnp.ones(()))
        self.weights = nnx.data([nnx.Param(jnp.float32(3))])
        self.named = nnx.data({"a": nnx.Param(jnp.float32(1))})
        self.inner = nnx.Sequential(layers.Tanh(4))

    def __call__(self, x):
        total = sum(each[...] for each in (*self.weights, *self.named.values()))
        return self.inner(x) * self.scale * total + self.offset


def around(module):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    g.layer(module, g.input("x", 4), name="y", tags="output")
    return g.build()


@pytest.mark.parametrize(
    "change",
    [
        lambda own: setattr(own, "scale", 5.0),
        lambda own: setattr(own, "offset", jnp.zeros(())),
        lambda own: own.weights[0].set_value(jnp.float32(7)),
        lambda own: own.weights.append(nnx.Param(jnp.float32(1))),
        lambda own: own.weights.__setitem__(0, nnx.Param(jnp.float32(9))),
        lambda own: own.named.update(b=nnx.Param(jnp.float32(4))),
        lambda own: own.inner.layers.__setitem__(0, layers.Sigmoid(4)),
    ],
)
def test_a_change_in_place_is_seen(change):
    network = around(Own())
    before = network(X).outputs["y"]
    change(own := network.layer("y"))
    assert not np.allclose(own(X), before)
    assert_close(network(X).outputs["y"], own(X))


def test_modes_and_statistics():
    network = around(nnx.Sequential(layers.BatchNorm(4), nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    network.train()
    assert not np.array_equal(network(X).outputs["y"], network(X).outputs["y"])
    assert network.layer("y").layers[0].count[...] == pytest.approx(12, rel=1e-2)
    network.eval()
    assert_close(network(X).outputs["y"], network.layer("y")(X))


def test_an_unchanged_network_is_split_once_and_is_not_kept_alive(monkeypatch):
    network = around(Own())
    network(X)
    monkeypatch.setattr(nnx, "split", None)
    network(X)
    alive = weakref.ref(network), weakref.ref(network.layer("y"))
    del network
    gc.collect()
    assert [each() for each in alive] == [None, None]
