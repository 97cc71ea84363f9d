"""A plain call sees every change to the components, and a compiled one sees none."""

import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import layers
from tests.graph.examples import BATCH, LENGTHS, elman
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
    before, step = network(X).outputs["y"], network.compile()
    change(own := network.layer("y"))
    assert not np.allclose(own(X), before)
    assert_close(network(X).outputs["y"], own(X))
    chex.assert_trees_all_equal(step(X).outputs["y"], before)


def test_modes_and_statistics():
    network = around(nnx.Sequential(layers.BatchNorm(4), nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    network.train()
    assert not np.array_equal(network(X).outputs["y"], network(X).outputs["y"])
    assert network.layer("y").layers[0].count[...] == pytest.approx(12, rel=1e-2)
    network.eval()
    assert_close(network(X).outputs["y"], network.layer("y")(X))


class NoPytree(nnx.Module, pytree=False):
    def __init__(self):
        self.scale = nnx.Param(jnp.float32(2))

    def __call__(self, x):
        return x * self.scale[...]


class HoldsAFunction(nnx.Module):
    def __init__(self):
        self.scale, self.steps = nnx.Param(jnp.float32(2)), nnx.data([jnp.tanh])

    def __call__(self, x):
        return self.steps[0](x) * self.scale[...]


class Cyclic(HoldsAFunction):
    def __init__(self):
        super().__init__()
        self.itself = self


@pytest.mark.parametrize("kind", [NoPytree, HoldsAFunction, Cyclic])
def test_a_module_that_is_no_tree_of_arrays(kind):
    network = around(own := kind())
    for scale in (2, 3):
        own.scale.set_value(jnp.float32(scale))
        assert_close(network(X).outputs["y"], own(X))
        assert_close(network.compile()(X).outputs["y"], own(X))


def test_a_static_list_is_refused_since_a_change_to_it_would_be_missed():
    network = around(own := Own())
    own.settings = [1.0]
    with pytest.raises(TypeError, match="unhashable"):
        network(X)


def test_statistics_that_two_components_share_are_updated_by_both():
    g, norm = nnkit.Builder(), nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0))
    twin = nnx.clone(norm)
    first = g.layer(nnx.Sequential(norm), g.input("x", 4))
    g.layer(nnx.Sequential(norm), first + 1, tags="output")
    g.build()(X)
    twin(twin(X) + 1)
    assert_close(nnx.state(norm), nnx.state(twin))


def test_a_call_does_not_keep_the_network_alive():
    network = around(Own())
    network(X)
    alive = weakref.ref(network), weakref.ref(network.layer("y"))
    del network
    gc.collect()
    assert [each() for each in alive] == [None, None]


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ((BATCH, LENGTHS), {}),
        ((BATCH, LENGTHS, ["loss", "h"]), {"subsampling": 2}),
        ((BATCH["x"], np.array([[3, 4], [2, 0]])), {}),
        (({"h": noise(1, 2, 7, 5)},), {"lengths": LENGTHS}),
    ],
)
def test_a_compiled_call_equals_a_plain_one(arguments, options):
    network = elman()
    found, expected = (each(*arguments, **options) for each in (network.compile(), network))
    assert list(found.outputs) == list(expected.outputs)
    chex.assert_trees_all_equal(found, expected)


def test_compiled_and_plain_calls_take_turns_in_a_stream():
    network, x = elman(), BATCH["x"]
    step, state, parts = network.compile(), None, []
    for call, start in zip((step, network, step), (0, 2, 4), strict=True):
        outputs, _, state = call(x[:, start : start + 2], state=state, final=False)
        parts.append(outputs["y"])
    assert_close(np.concatenate(parts, axis=1), network(x).outputs["y"][:, :6])


def test_a_compiled_call_checks_its_arguments():
    with pytest.raises(ValueError, match="Input 'x' has shape"):
        elman().compile()(X)


def test_new_weights_and_compiling_again_trace_nothing():
    traces = []
    network = around(nnx.Sequential(Own(), lambda x: traces.append(x.shape) or x))
    network(X)
    assert X.shape in traces
    traces.clear()
    for value in (1, 2):
        network.layer("y").layers[0].weights[0].set_value(jnp.float32(value))
        chex.assert_trees_all_equal(network.compile()(X), network(X))
    assert not traces


@pytest.mark.parametrize("copy_weights", [True, False])
def test_a_compiled_call_keeps_its_weights_and_mode(copy_weights):
    network = around(nnx.Sequential(Own(), nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    network.eval()
    before, step = network(X), network.compile(copy_weights=copy_weights)
    network.train()
    nnx.update(network, jax.tree.map(jnp.negative, nnx.state(network, nnx.Param)))
    chex.assert_trees_all_equal(step(X), before)


def test_a_compiled_call_outlives_the_donation_of_its_network():
    network = elman()
    before, step = network(BATCH), network.compile()
    weights = nnx.state(network, nnx.Param)
    jax.jit(lambda weights: jax.tree.map(jnp.negative, weights), donate_argnums=0)(weights)
    assert all(each.is_deleted() for each in jax.tree.leaves(weights))
    chex.assert_trees_all_equal(step(BATCH), before)


def test_weights_that_are_numpy_arrays_are_copied_too():
    network = around(layers.Affine(4, 2, rngs=nnx.Rngs(0)))
    nnx.update(network, jax.tree.map(np.array, nnx.state(network, nnx.Param)))
    before = np.array(network(X).outputs["y"])
    copies = network.compile(), network.with_metadata(note="edited")
    network.layer("y").kernel[...] = np.zeros((2, 4), np.float32)
    assert not np.allclose(network(X).outputs["y"], before)
    for each in copies:
        np.testing.assert_array_equal(each(X).outputs["y"], before)


def test_compiling_keeps_the_call_of_a_subclass():
    class Scaled(nnkit.Network):
        def __call__(self, x, gain):
            return super().__call__(gain * x)

    plain = around(Own())
    step = Scaled(plain.topology, plain.components, rngs=plain.rngs).compile()
    expected = plain(3 * X)
    plain.layer("y").scale = 5.0
    chex.assert_trees_all_equal(step(X, gain=3), expected)


def test_a_compiled_call_inside_jit_and_grad_leaves_no_tracer_behind():
    network = around(nnx.Sequential(Own(), nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    step, key = network.compile(), jax.random.key(1)

    def slope(call):
        return jax.jit(jax.grad(lambda x: call(x, key=key).total("y")))(X)

    with jax.checking_leaks():
        assert_close(slope(step), slope(network))
    chex.assert_trees_all_equal(step(X, key=key), network(X, key=key))


def test_a_trace_draws_as_the_call_does_where_a_module_draws_in_inference_mode():
    class AlwaysDrops(nnx.Module):
        def __init__(self):
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.dropout(x, deterministic=False)

    network = around(AlwaysDrops())
    network.eval()
    assert_close(network.trace("y", X)["y"].values, network(X).outputs["y"])


def test_compiled_dropout_draws_afresh_unless_it_has_a_key():
    network = around(layers.InvertedDropout(4, 0.5))
    step, key = network.compile(), jax.random.key(1)
    draws = [each(X).outputs["y"].tobytes() for each in (step, step, network, network.compile())]
    assert len(set(draws)) == 4
    chex.assert_trees_all_equal(step(X, key=key), network(X, key=key))


def test_a_compiled_call_gathers_statistics_of_its_own():
    network = around(layers.BatchNorm(4, blend_time_constant=5))
    step, twin, before = network.compile(), nnx.clone(network), nnx.clone(network.layer("y"))
    found = [step(x).outputs["y"] for x in (X, X + 1, X)]
    chex.assert_trees_all_equal(found, [twin(x).outputs["y"] for x in (X, X + 1, X)])
    assert not np.allclose(found[0], found[2])
    chex.assert_trees_all_equal(nnx.state(network.layer("y")), nnx.state(before))
