import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

import nnkit
from nnkit import layers as L
from nnkit.graph import ops
from tests.graph.examples import BATCH, IDS, LENGTHS, X, builder, elman, out, valid
from tests.helpers import assert_close, noise


def test_expressions():
    g, x = builder()
    matrix, vector = noise(1, 2, 3), noise(2, 2)
    w, b = g.parameter("W", matrix), g.parameter("b", vector)
    g["y"] = vector * (1 - (w @ x + b) / 4) - x[1:] * x[:1] + w(-x)
    net = g.build()
    expected = vector * (1 - (X @ matrix.T + vector) / 4) - X[..., 1:] * X[..., :1] - X @ matrix.T
    assert_close(valid(out(net)), valid(expected))
    assert sorted(net.parameters_of("y")) == ["W.kernel", "b.values"]


def test_criteria():
    net = elman()
    y = valid(out(net))
    picked = np.take_along_axis(scipy.special.log_softmax(y, 1), valid(IDS)[:, None], 1)
    assert float(net.loss(BATCH, LENGTHS)) == pytest.approx(-picked.sum(), rel=1e-5)
    assert out(net, "errors").sum() == (y.argmax(1) != valid(IDS)).sum()
    squared = net.replace("loss", ops.SquaredError())
    one_hot = {"x": X, "labels": np.eye(4, dtype=np.float32)[IDS]}
    expected = np.square(y - np.eye(4)[valid(IDS)]).sum()
    assert float(squared.loss(one_hot, LENGTHS)) == pytest.approx(expected, rel=1e-5)


def test_widths_are_inferred_through_a_loop_that_has_no_layer():
    g, x = builder()
    g["h"] = g.past("h", 2) * g.past("gain") + x
    g["gain"] = g.past("gain") + 1
    g["y"] = g.append("h", "gain")
    assert [g.build().width(name) for name in ("h", "gain", "y")] == [3, 1, 4]


def test_a_users_modules_and_functions():
    g, x = builder()
    dense = nnx.Linear(6, 3, rngs=nnx.Rngs(0))
    g["h"] = g.layer(
        lambda a, b: jnp.sin(a) / b, g.layer(dense, g.append(x, g.past("h"))), x, out_features=3
    )
    g["y"] = g.layer(lambda x, lengths: x.sum(1, keepdims=True) + 0 * x, "h", sequence=True)
    net = g.build()
    for row, length in enumerate(LENGTHS):
        h, total = np.zeros(3), 0
        for frame in X[row, :length]:
            h = np.sin(np.r_[frame, h] @ np.asarray(dense.kernel[...])) / frame
            total += h
        assert_close(out(net)[row, length - 1], total, 1e-4)
    gradients = nnx.grad(lambda net: net(X, LENGTHS, "y").total("y"))(net)
    assert np.isfinite(nnkit.algebra.flatten(gradients)).all()


def test_awkward_names_and_shared_modules():
    g, x = builder()
    layer = L.Affine(3, 3, rngs=nnx.Rngs(0))
    for name in ("keys", "a.b/c d", "Y", "y"):
        x = g.layer(layer, x, name=name)
    net = g.build()
    assert list(net.components) == ["keys"]
    assert_close(valid(out(net)), layer(layer(layer(layer(valid(X))))))
    assert (net.node("KEYS").name, net.node("Y").name) == ("keys", "Y")


def test_a_new_layer_is_never_taken_for_one_that_was_replaced():
    draft = nnkit.Builder().draft
    for index in range(50):
        name = f"layer{index}"
        assert draft.op_for(name, L.Cosine(3)) == ops.Layer(name)
        draft.components[name] = None


def two_ways(g, x):
    g["h"] = x + g.past("h", name="before") + g.future("h", name="after")


def no_delay(g, x):
    g.sum(x, "b", name="a")
    g.scale("a", 2, name="b")


FAULTS = {
    "'a', 'b' has no delay": no_delay,
    "both directions: 'before' read the past, and 'after' the future": two_ways,
    "'h', 'o' has no first frame": lambda g, x: g.offset(g.sum(x, "o", name="h"), -1, name="o"),
    r"'s': needs inputs of the same width. It gets 'x' \(3\), 'z' \(2\)": (
        lambda g, x: g.sum(x, g.input("z", 2), name="s")
    ),
    r"'t': takes 4 features. It gets 'x' \(3\)": lambda g, x: g.layer(L.Tanh(4), x, name="t"),
    "'s': There is no node 'xx'; did you mean 'x'": lambda g, x: g.sum("xx", name="s"),
    "two nodes named 'x'": lambda g, x: g.sum(x, name="x"),
    "'h' cannot be inferred": lambda g, x: g.append(x, g.past("h"), name="h"),
    "'s': cannot take features 1:5": lambda g, x: g.slice(x, 1, 5, name="s"),
    "'l' reads more than one": lambda g, x: g.layer(
        L.LSTM, x + g.past("l"), hidden_features=3, name="l"
    ),
    "'a': Affine: .*out_features": lambda g, x: g.layer(L.Affine, x, name="a"),
    "'f': .*gives shape": lambda g, x: g.layer(lambda x: x.sum(-1), x, name="f"),
    "'result' is not a tag": lambda g, x: g.sum(x, tags="result"),
    "delay is 0": lambda g, x: g.past(x, 0),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_name_the_nodes(message):
    g, x = builder()
    with pytest.raises(ValueError, match=message):
        FAULTS[message](g, x), g.build()


@pytest.mark.parametrize("looped", [False, True])
def test_five_thousand_nodes(looped):
    g, x = builder()
    h = x + g.past("y") if looped else x
    for _ in range(2500):
        h = g.past(h * 0.5)
    g.sum(h, name="y", tags="output")
    net = g.build()
    assert len(net.evaluation_order("y")) > 5000
    assert [len(loop.names) > 5000 for loop in net.loops()] == [True] * looped
    assert (net.context(), net.look_ahead()) == ((0, 0), 0)
    assert len(net.rename("y", "z").summary().rows) == len(net.names)
    assert net.draw().nodes > 2500
