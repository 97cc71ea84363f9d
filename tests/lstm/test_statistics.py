import jax
import numpy as np
import pytest
import scipy.stats

import nnkit
from nnkit import functional as F
from tests.helpers import assert_close, noise
from tests.lstm import reference
from tests.lstm.reference import random_stack


def scipy_moments(values):
    values = np.ravel(values).astype(np.float64)
    shape = scipy.stats.skew(values), scipy.stats.kurtosis(values)
    return np.array([values.min(), values.max(), values.mean(), values.std(), *shape])


@pytest.mark.parametrize("scale", [1.0, 1e-15, 1e15])
def test_moments_match_scipy_at_any_scale(scale):
    values = np.exp(noise(0, 40, 9)) * np.float32(scale)
    kept = noise(1, 40, 1) > 0
    result = F.moments(np.where(kept, values, np.nan), kept)
    np.testing.assert_allclose(result, scipy_moments(values[kept[:, 0]]), rtol=1e-4)


def test_a_constant_has_finite_moments():
    assert_close(F.moments(np.full(7, 0.1, np.float32)), [0.1, 0.1, 0.1, 0, 0, 0])


@pytest.mark.usefixtures("float64")
@pytest.mark.slow
def test_activations_and_derivatives_match_finite_differences():
    spec = F.LSTMSpec(2, 3, projection=2, bidirectional=True, merge="sum", peepholes=True)
    stack = random_stack(spec, dtype=np.float64)
    lstm = nnkit.LSTM.from_weights(stack, merge="sum")
    x, lengths, d_y = noise(0, 2, 4, 2, dtype=np.float64), [4, 2], noise(1, 2, 4, 2)
    x[1, 2:] = np.nan
    statistics = lstm.statistics(x, lengths, loss=lambda y: (y * d_y).sum())

    def run(way, b, nudges):
        h, c, loss, frames = np.zeros(2), np.zeros(3), 0.0, []
        for t in range(lengths[b])[:: -1 if way else 1]:
            h, c, seen = reference.cell(
                stack[0][way], x[b, t], h, c, nudge=lambda name, t=t: nudges.get((name, t), 0)
            )
            loss, frames = loss + h @ d_y[b, t], [*frames, seen]
        return loss, frames

    for way, direction in enumerate(("forward", "backward")):
        frames = run(way, 0, {})[1] + run(way, 1, {})[1]
        for name, value in frames[0].items():
            derivatives = [
                (run(way, b, {(name, t): step})[0] - run(way, b, {(name, t): -step})[0]) / 2e-6
                for b in range(2)
                for t in range(lengths[b])
                for step in 1e-6 * np.eye(len(value))
            ]
            key = f"0.{direction}.{name}"
            activations = [frame[name] for frame in frames]
            assert_close(np.array(statistics.activations[key]), scipy_moments(activations), 1e-9)
            assert_close(np.array(statistics.derivatives[key]), scipy_moments(derivatives), 1e-6)

    gradient = jax.grad(lambda lstm: (lstm(x, lengths)[0] * d_y).sum())(lstm).weights[0][1]
    ours = statistics.gradients["0.backward.recurrent_kernel"]
    assert_close(np.array(ours), scipy_moments(gradient.recurrent_kernel), 1e-9)
    assert lstm.statistics(x, lengths).activations.keys() == statistics.activations.keys()
    assert f"0.backward.recurrent_kernel  min {ours.min:.6g}, max" in str(statistics)
