"""Networks that were made in nnkit, run by Kaldi."""

import os

import jax.numpy as jnp
import numpy as np
import pytest

from nnkit import formats
from nnkit import layers as L
from tests.graph.examples import X, around, builder, elman
from tests.graph.random_graphs import random_network
from tests.kaldi.helpers import assert_kaldi_agrees, features


def check(kaldi, tmp_path, net):
    formats.save_kaldi(net, tmp_path / "model")
    assert_kaldi_agrees(kaldi, tmp_path, net, tmp_path / "model", features(3, 1, 11))


@pytest.mark.parametrize(
    "options",
    [
        {"layers": 2, "bidirectional": True, "dropout": 0.2, "recurrent_bias": True},
        {"projection": 2, "peepholes": True, "cell_clip": 0.1, "zoneout": 0.2, "bias": False},
        {"bidirectional": True, "merge": "sum", "stride": 2},
    ],
)
def test_an_lstm_stack(kaldi, tmp_path, options):
    check(kaldi, tmp_path, around(L.LSTM, hidden_features=4, **options))


def test_a_factorised_network(kaldi, tmp_path):
    net, report = elman().insert("x", "lstm", L.LSTM, hidden_features=3).factorise(rank=2)
    assert report.saved
    check(kaldi, tmp_path, net)


def test_expressions_that_no_descriptor_allows(kaldi, tmp_path):
    g, x = builder()
    g["sum"] = g.normalised(x) + 0.5 * g.past("sum", 2, fill=1)
    mixed = 2 * x + 3 * x + x[:1] * g.parameter("p", np.arange(3.0)) * x - g.future(x)
    g.layer(L.Tanh, g.append(g.append(mixed, "sum")[1:][:-1], -g.append(x, 1.5)), tags="output")
    check(kaldi, tmp_path, g.build().precompute([(X, None)]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("NNKIT_GRAPHS", 4))))
def test_random_graphs(kaldi, tmp_path, seed):
    net = random_network(seed, causal=seed % 2 == 0, style="kaldi").replace("v", np.arange(3.0))
    check(kaldi, tmp_path, net)


def test_what_kaldi_cannot_express_is_refused_by_name(tmp_path):
    g, x = builder()
    g.append(g.offset(x, -1), g.past(x, name="old"), tags="output")
    refused = {
        r"'y' \(Cosine\), 'z' \(sin\)": around(L.Cosine).insert("y", "z", jnp.sin),
        "'y' has layer_norm": around(L.LSTM, hidden_features=2, layer_norm=True),
        "would read padding where 'old'": g.build(),
    }
    for message, net in refused.items():
        with pytest.raises(ValueError, match=message):
            formats.save_kaldi(net, tmp_path / "model")
    assert not list(tmp_path.iterdir())
