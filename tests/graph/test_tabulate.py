"""Flax's own ways of showing a model work, and leave its classes working."""

import re

import jax
import numpy as np
import pytest
import treescope
from flax import nnx

import nnkit
from nnkit import layers as L
from nnkit.transducer import Joint, LSTMPredictor, Transducer
from tests.graph.examples import BATCH, LENGTHS, X, around, elman
from tests.helpers import assert_close


def table(model, *arguments, **options):
    plain = {"force_terminal": False, "width": 300}
    return nnx.tabulate(model, *arguments, console_kwargs=plain, **options)


def lstm():
    return nnkit.LSTM(3, 4, natural_gradient=True, rngs=nnx.Rngs(0))


def network():
    net = elman().insert("h", "lstm", L.LSTM, before="y", hidden_features=5)
    net = net.insert("x", "tdnn", L.Tdnn, out_features=3, time_offsets=[-1, 0])
    return net.insert("lstm", "dropout", L.InvertedDropout, rate=0.0)


def transducer():
    rngs = nnx.Rngs(0)
    joint = Joint(4, 5, encoder_features=4, predictor_features=4, rngs=rngs)
    return Transducer(around(L.LSTM, hidden_features=4), LSTMPredictor(5, 4, rngs=rngs), joint)


@pytest.mark.parametrize(
    ("make", "method", "arguments"),
    [
        (lstm, "__call__", (X, LENGTHS)),
        (lstm, "step", (X[:, 0], nnkit.functional.LSTMState(*np.ones((2, 1, 2, 4), np.float32)))),
        (network, "__call__", (X, LENGTHS)),
        (elman, "loss", (BATCH, LENGTHS)),
        (transducer, "loss", (X, LENGTHS, np.array([[1, 2], [3, 0]]), np.array([2, 1]))),
    ],
)
def test_tabulate_counts_the_parameters_and_changes_nothing(make, method, arguments):
    model = make()
    before = getattr(model, method)(*arguments)
    text = table(model, *arguments, method=method)
    assert re.search(rf"Total +│.* {nnkit.algebra.count(model):,} \(", text)
    assert_close(getattr(make(), method)(*arguments), before, 0)
    for shown in (repr(model), treescope.render_to_html(model, compressed=False)):
        assert type(model).__name__ in shown


def test_tabulate_reaches_every_kind_of_layer():
    model = nnx.Sequential(
        L.Splice(3, [-1, 0]),
        L.TimeHeightConvolution(1, 1, 6, 6, [(0, 0), (1, 1)], rngs=nnx.Rngs(0)),
        L.Composite(L.ScaleAndOffset(6), L.ReLU(6, self_repair_scale=1e-5)),
        L.GeneralDropout(6, 0.1, rngs=nnx.Rngs(0)),
        L.BackpropTruncation(6),
        L.BatchNorm(6),
        L.OutputGruNonlinearity(2, rngs=nnx.Rngs(0)),
    )
    text = table(model, X)
    assert all(type(layer).__name__ in text for layer in model.layers)


def test_a_states_fields_keep_their_names():
    state = lstm().initial_state(1)
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)] == [
        ".h",
        ".c",
    ]
