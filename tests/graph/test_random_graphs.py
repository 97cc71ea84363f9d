"""Random graphs beside a naive interpreter. NNKIT_GRAPHS sets how many of each kind."""

import os

import jax
import numpy as np
import pytest
from flax import nnx

from tests.graph.interpreter import Interpreter
from tests.graph.random_graphs import WIDTH, random_network
from tests.helpers import assert_close

QUICK = 7
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK))
    for seed in range(int(os.environ.get("NNKIT_GRAPHS", 16)))
]
OUTPUTS = ["y", "inner"]
pytestmark = pytest.mark.usefixtures("float64")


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


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(seed):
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


@pytest.mark.parametrize("seed", SEEDS)
def test_packed_sequences(seed):
    net, rng, subsampling = random_network(1000 + seed), np.random.default_rng(seed), 1 + seed % 3
    lengths = rng.integers(0, 8, size=(2, 3))
    rows = [sequences(rng, row) for row in lengths]
    inputs = {
        "x": padded([np.concatenate([each["x"] for each in row]) for row in rows], 21),
        "v": np.array([[each["v"] for each in row] for row in rows]),
    }
    result = net(inputs, lengths, OUTPUTS, subsampling=subsampling)
    apart = [interpret(net, row, subsampling) for row in rows]
    joined = [{n: np.concatenate([each[n] for each in row]) for n in OUTPUTS} for row in apart]
    assert np.array_equal(result.lengths, -(-lengths // subsampling))
    assert_rows(result.outputs, result.lengths.sum(axis=1), joined)


@pytest.mark.parametrize("seed", [*SEEDS[:28], 28, *SEEDS[29:]])
def test_streams(seed):
    """Each row has three sequences in turn, cut at random, with some chunks empty.

    Graph 28 reads an optional frame that subsampling drops if it is the last.
    """
    net, rng = random_network(2000 + seed, causal=True), np.random.default_rng(seed)
    options, chunk = {"outputs": OUTPUTS, "subsampling": 1 + seed % 3}, 2 + seed % 4
    rows = [sequences(rng, rng.integers(1, 14, size=3)) for _ in range(2)]
    plans = []
    for row in rows:
        plans.append([])
        for each in row:
            rest = each["x"]
            while len(rest):
                size = rng.integers(chunk + 1)
                part, rest = rest[:size], rest[size:]
                plans[-1].append((part, each["v"], False))
            last = plans[-1].pop() if rng.random() < 0.7 else (rest, each["v"], False)
            plans[-1].append((*last[:2], True))
    idle = np.zeros((0, WIDTH)), np.zeros(WIDTH), False
    state, found = None, [[] for _ in rows]
    for step in range(max(map(len, plans))):
        xs, vs, final = zip(
            *(plan[step] if step < len(plan) else idle for plan in plans), strict=True
        )
        inputs, lengths = {"x": padded(xs, chunk), "v": np.stack(vs)}, np.array([*map(len, xs)])
        state = net.initial_state(inputs, **options) if state is None else state
        outputs, counts, state = run_chunk(
            net, inputs, lengths, state, np.array(final), options["subsampling"]
        )
        for row, count in enumerate(counts):
            found[row].append({name: np.asarray(outputs[name])[row, :count] for name in OUTPUTS})
    for parts, row in zip(found, rows, strict=True):
        expected = interpret(net, row, options["subsampling"])
        for name in OUTPUTS:
            joined = (np.concatenate([each[name] for each in side]) for side in (parts, expected))
            assert_close(*joined, 1e-10)


@jax.jit(static_argnums=5)
def run_chunk(net, inputs, lengths, state, final, subsampling):
    return net(inputs, lengths, OUTPUTS, state, subsampling, final=final)
