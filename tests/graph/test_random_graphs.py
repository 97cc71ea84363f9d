"""Random graphs beside a naive interpreter. NNKIT_GRAPHS sets how many of each kind."""

import os

import jax
import numpy as np
import pytest

from tests.graph.helpers import (
    OUTPUTS,
    assert_rows,
    check_values_and_gradients,
    interpret,
    padded,
    sequences,
)
from tests.graph.random_graphs import WIDTH, random_network
from tests.helpers import assert_close

QUICK = 7
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK))
    for seed in range(int(os.environ.get("NNKIT_GRAPHS", 16)))
]
pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(seed):
    check_values_and_gradients(seed)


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
