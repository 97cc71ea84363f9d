from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nnkit
from nnkit import layers as L
from nnkit.graph import ops
from tests.graph.examples import BATCH, LENGTHS, X, around, builder, elman, out, valid
from tests.helpers import assert_close, noise


@pytest.fixture(scope="module")
def net():
    return elman()


def test_queries(net):
    assert net.find("*o*") == ["old", "joined", "loss", "errors"]
    assert net.find("*ab") == net.find("a*a") == net.find("?*") == []
    assert net.find(kind=L.Affine) == net.find(kind="Affine") == ["a", "y"]
    assert net.find(kind=ops.Criterion, where=lambda n: "criterion" in n.tags) == ["loss"]
    assert net.find(kind=L.Affine, below="h") == ["a"]
    assert (net.parents("h"), net.roots()) == (["old", "y"], ["y", "loss", "errors"])
    assert (net.inputs_of("y"), net.inputs_of("loss")) == (["x"], ["x", "labels"])
    assert sorted(net.parameters_of("h")) == ["a.bias", "a.kernel"]
    assert net.evaluation_order("y") == ["x", "old", "joined", "a", "h", "y"]


def test_an_edit_leaves_the_original_and_retraces(net):
    before, run = out(net), nnx.jit(lambda net: net(X, LENGTHS).outputs)
    doubled = net.insert("y", "z", ops.Scale(2))
    assert (doubled.tagged("output"), doubled.node("loss").inputs) == (["z"], ("labels", "z"))
    assert_close([run(net)["y"], run(doubled)["z"]], [before, 2 * before])
    assert doubled.delete("z").topology == net.topology
    doubled.layer("a").kernel[...] *= 0
    assert np.array_equal(out(net), before)


def test_rename_and_replace(net):
    renamed = net.rename("a", "b")
    assert (renamed.node("h").inputs, renamed.node("b").component) == (("b",), "b")
    assert_close(out(renamed), out(net), 0)
    wider = net.prune("y").replace("y", L.Affine, out_features=9)
    assert (out(wider).shape, list(wider.components)) == ((2, 7, 9), ["a", "h", "y"])
    leaf = net.replace("labels", np.array([0.0, 1, 0, 0]))
    assert_close(
        out(leaf, "loss", {"x": X}), out(net, "loss", {"x": X, "labels": np.ones((2, 7), int)})
    )


def test_adding_a_feature_and_copying_inputs(net):
    net = net.add_feature("extra", 5).add("mixed", ops.Sum(), ["h", "extra"])
    net = net.copy_node("y", "z").connect("z", "mixed")
    inputs = {"x": X, "extra": np.zeros((2, 7, 5), np.float32)}
    assert_close(out(net, "z", inputs), out(net))
    assert net.copy_inputs("z", "y").inputs_of("y") == ["x", "extra"]
    assert net.layer("z") is not net.layer("y")
    shared = net.copy_node("y", "w", share=True)
    assert shared.layer("w") is shared.layer("y")


def test_copying_a_subtree_between_networks(net):
    other = elman(1)
    both = net.copy_subtree("y", "other.", source=other)
    assert len(both.loops()) == 2
    assert_close([out(both, "other.y"), out(both)], [out(other), out(net)])
    head = net.copy_subtree("y", "other.", source=other, inputs={"h": "h"})
    assert_close(out(head, "other.y"), out(other, inputs={"h": out(net, "h")}))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda n: n.delete("joined"), "'joined' cannot be deleted: 'a' would need it"),
        (lambda n: n.delete("old"), "has no delay"),
        (lambda n: n.rename("a", "h"), "two nodes named 'h'"),
        (lambda n: n.replace("y", L.Affine, out_features=9), "'loss': needs labels"),
        (lambda n: n.retag("h", "feature"), "'h': Only an input"),
        (lambda n: n.set_dropout(0.1), "No dropout node"),
        (lambda n: n.factorise("h", rank=1), "No affine or LSTM node matches 'h'"),
        (lambda n: n.reload_parameters(n.prune("h")), "'y.bias' is .4,. here, and missing"),
    ],
)
def test_faulty_edits(net, edit, message):
    with pytest.raises(ValueError, match=message):
        edit(net)


def test_learning_rate_multipliers(net):
    def update(net):
        gradients = nnx.grad(lambda net: net.loss(BATCH, LENGTHS))(net)
        scale = nnkit.optim.with_update_options(optax.identity(), nnkit.update_options(net))
        return gradients["components"], scale.update(gradients, scale.init(gradients))[0][
            "components"
        ]

    plain, scaled = update(net.set_learning_rate_multiplier(0.5, below="h"))
    assert_close(scaled, {"a": jax.tree.map(lambda x: x / 2, plain["a"]), "y": plain["y"]})
    frozen, _ = update(net.set_learning_rate_multiplier(0, below="h"))
    assert_close(frozen, {"a": jax.tree.map(np.zeros_like, plain["a"]), "y": plain["y"]})


def test_dropout_rates_and_the_mode_of_new_layers():
    net = around(L.Dropout, proportion=0.0)
    net.eval()
    net = net.insert("y", "z", L.Dropout, proportion=0.0).set_dropout(0.5).set_dropout(0.2, "z")
    assert_close(valid(out(net, "z")), 0.4 * valid(X))


def test_reinitialising_and_reloading(net):
    fresh = net.reinitialise("y", rngs=nnx.Rngs(5))
    assert_close(out(fresh, "h"), out(net, "h"), 0)
    assert not np.allclose(out(fresh), out(net))
    assert_close(out(fresh.reload_parameters(net)), out(net), 0)
    assert not out(net.reinitialise(rngs=nnx.Rngs(0), initializer=nnx.initializers.zeros)).any()


@pytest.mark.parametrize(
    ("options", "rank"), [({"energy": 0.9}, 2), ({"rank": 1, "align": 3}, 3), ({"rank": 9}, None)]
)
def test_factorising(options, rank):
    left, right = (np.linalg.qr(noise(size, size, 4))[0] for size in (16, 12))
    values = np.array([4, 3, 1, 0.5])
    g, _ = builder()
    matrix, wide = np.c_[left * values @ right.T, noise(0, 16)], {"wide": noise(1, 2, 7, 12)}
    shared = g.component("w", L.NaturalGradientAffine.from_matrix(matrix))
    g["y"] = shared(g.input("wide", 12)) + shared("wide")
    net = g.build()
    small, report = net.factorise(**options)
    (entry,) = report
    assert entry.rank == rank
    assert report.saved == nnkit.algebra.count(net) - nnkit.algebra.count(small)
    assert entry.error == pytest.approx(
        np.linalg.norm(values[rank or 4 :]) / np.linalg.norm(values)
    )
    kernel = (left * values)[:, :rank] @ right.T[:rank]
    assert_close(
        valid(out(small, inputs=wide)), 2 * (valid(wide["wide"]) @ kernel.T + matrix[:, -1])
    )


class Squashed(L.Tdnn):
    def on_frames(self, frames, mask):
        return jnp.tanh(super().on_frames(frames, mask))


class Square(L.Affine):
    def __init__(self, features: int, *, rngs: nnx.Rngs):
        super().__init__(features, features, rngs=rngs)


@pytest.mark.parametrize("make", [partial(Squashed, 12, 16, [0, 1]), partial(Square, 12)])
def test_factorising_keeps_a_subclass_that_its_factors_could_not_be(make):
    g, wide = nnkit.Builder(), {"wide": noise(1, 2, 7, 12)}
    g.layer(make(rngs=nnx.Rngs(0)), g.input("wide", 12), name="y")
    same, (entry,) = (net := g.build()).factorise(rank=1)
    assert entry.rank is None
    assert_close(out(same, inputs=wide), out(net, inputs=wide), 0)


def test_new_layers_and_networks_have_weights_of_their_own(net):
    net = net.insert("y", "b", L.Affine, out_features=4).insert("b", "c", L.Affine, out_features=4)
    assert not np.allclose(net.layer("b").kernel[...], net.layer("c").kernel[...])
    g = nnkit.Builder(net)
    assert g.build().layer("b") is not g.build().layer("b")
    net.layer("c").kernel = net.layer("b").kernel
    small, report = net.factorise(rank=1)
    assert report.saved == nnkit.algebra.count(net) - nnkit.algebra.count(small) > 0
