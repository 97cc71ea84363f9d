"""Comparing a random graph with the naive interpreter."""

import jax
import numpy as np
import pytest
from flax import nnx

from tests.graph.interpreter import Interpreter
from tests.graph.random_graphs import WIDTH, random_network
from tests.helpers import assert_close

OUTPUTS = ["y", "inner"]


def weights_of(net):
    return {name: np.asarray(each[...]) for name, each in net.parameters_of().items()}


def sequences(rng, lengths):
    return [{"x": rng.normal(size=(n, WIDTH)), "v": rng.normal(size=WIDTH)} for n in lengths]


def interpret(net, data, subsampling, weights=None):
    weights = weights or weights_of(net)
    return [Interpreter(net, weights, each, OUTPUTS, subsampling).run() for each in data]


def padded(matrices, time):
    return np.stack(
        [np.pad(x, ((0, time - len(x)), (0, 0)), constant_values=np.nan) for x in matrices]
    )


def assert_rows(outputs, lengths, expected):
    for row, wanted in enumerate(expected):
        assert lengths[row] == len(wanted["y"])
        for name in OUTPUTS:
            assert_close(outputs[name][row, : lengths[row]], wanted[name], 1e-10)
            assert not np.asarray(outputs[name])[row, lengths[row] :].any()


def check_values_and_gradients(seed):
    net, rng, subsampling = random_network(seed), np.random.default_rng(seed), 1 + seed % 3
    lengths = np.array([*rng.integers(1, 13, size=2 + seed % 2 * 3), 0])
    data = sequences(rng, lengths)
    inputs = {"x": padded([d["x"] for d in data], 13), "v": np.stack([d["v"] for d in data])}

    def loss(net, inputs):
        result = net(inputs, lengths, OUTPUTS, subsampling=subsampling)
        return sum((result.outputs[name] ** 2).sum() for name in OUTPUTS), result

    (d_net, d_inputs), result = jax.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(net, inputs)
    assert_rows(result.outputs, result.lengths, interpret(net, data, subsampling))

    def slope(d_weights, d_data):
        def naive(step):
            weights = {n: w + step * d_weights.get(n, 0) for n, w in weights_of(net).items()}
            moved = [
                {n: each[n] + step * d.get(n, 0) for n in each}
                for each, d in zip(data, d_data, strict=True)
            ]
            return sum(
                (y**2).sum()
                for ys in interpret(net, moved, subsampling, weights)
                for y in ys.values()
            )

        return (naive(1e-6) - naive(-1e-6)) / 2e-6

    gradients = nnx.clone(net)
    nnx.update(gradients, d_net)
    for name, gradient in weights_of(gradients).items():
        direction = rng.normal(size=gradient.shape)
        expected = slope({name: direction}, [{}] * len(data))
        assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-6, abs=1e-6), name
    directions = sequences(rng, lengths)
    d_x = np.nan_to_num(padded([d["x"] for d in directions], 13))
    found = np.vdot(d_inputs["x"], d_x) + np.vdot(d_inputs["v"], [d["v"] for d in directions])
    assert found == pytest.approx(slope({}, directions), rel=1e-6)
