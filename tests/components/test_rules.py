"""Self-repair and clipping against NumPy, with each outcome of the random draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import layers as L
from tests.components import reference
from tests.components.helpers import REPAIRING_SEED, Probe, linear_loss, stepper
from tests.helpers import assert_close, noise

OFFSETS = np.float32([-9, 0, 9, -9, 0.5, 0])


def probe_loss(probe, d_y):
    return linear_loss(probe.layer, probe.x[...], d_y)


@pytest.mark.parametrize(("seed", "repairs_at_once"), [(REPAIRING_SEED, True), (5, False)])
@pytest.mark.parametrize(
    ("layer", "block"), [(L.Sigmoid, None), (L.Tanh, None), (L.ReLU, None), (L.ReLU, 3)]
)
def test_self_repair(layer, block, seed, repairs_at_once):
    probe = Probe(layer(6, self_repair_scale=0.02, block_features=block), noise(0, 40, 6))
    step, state, stored, draws = stepper(probe_loss, seed), probe.layer.repair.state, [], []
    for index in range(16):
        # The units that need repair change after the first minibatch.
        x, d_y = noise(index, 40, 6) + np.roll(OFFSETS, index > 0), noise(99 + index, 40, 6)
        probe.x.set_value(jnp.asarray(x))
        before, gradient, after = state.get_value(), step(probe, d_y)["x"], state.get_value()
        repairs = bool(after.considered > before.considered)
        stores = bool(after.sums.frames > before.sums.frames)
        y, slopes = reference.activation(layer.kind, x.astype(np.float64))
        known = stored or [(y, slopes, d_y**2)]
        term = reference.repair_term(layer.kind, y, np.mean(known, (0, 2))[1], 0.02, block)
        assert index or term.any()
        assert_close(gradient, -(-d_y * slopes + repairs * term))
        stored += [(y, slopes, d_y**2)] if stores else []
        draws.append((repairs, stores))
    assert draws[0] == (repairs_at_once, True)
    assert len(set(draws[1:])) == 4
    summary, means = probe.layer.repair.summary(), np.mean(stored, (0, 2))
    assert summary["frames"] == 40 * len(stored)
    assert_close(
        [summary["mean_value"], summary["mean_slope"], summary["derivative_rms"] ** 2], list(means)
    )
    assert summary["repaired_proportion"] > 0 or not repairs_at_once


def test_the_draws_are_fair_and_independent_without_apply_stats():
    model = nnx.Sequential(*(L.ReLU(1, self_repair_scale=0.01) for _ in range(2)))

    @nnx.jit
    def step(model):
        _, _, stats = nnkit.value_and_grad(lambda model: model(-jnp.ones((1, 1))).sum())(model)
        return jnp.array([[state.repaired, state.sums.frames] for state in stats.values()]).ravel()

    events = np.diff([step(model) for _ in range(600)], axis=0)
    np.testing.assert_allclose(events.mean(axis=0), 0.5, atol=0.07)
    np.testing.assert_allclose(np.corrcoef(events.T), np.eye(4), atol=0.15)


def test_old_statistics_are_dropped_and_bad_ones_never_kept():
    layer, step, half = L.Tanh(1), stepper(lambda layer, x: layer(x).sum()), 2**19

    def after_storing(value):
        """Only a random half of minibatches are stored, so it tries several."""
        frames = layer.repair.summary()["frames"]
        for _ in range(12):
            step(layer, jnp.full((half, 1), 50 * value))
            if (summary := layer.repair.summary())["frames"] != frames:
                break
        return summary["frames"].item(), summary["mean_value"].item()

    seen = [after_storing(value) for value in (1.0, np.nan, 1.0, -1.0)]
    assert seen == [(half, 1), (half, 1), (2 * half, 1), (half, -1)]


def test_clipping_by_norm_with_its_repair():
    layer = L.ClipGradient(5, threshold=2.0, by_norm=True, repair_target=0.5, repair_scale=0.7)
    probe, step, clipped, repaired = Probe(layer, noise(0, 30, 5)), stepper(probe_loss), 0, 0
    for index in range(6):
        d_y, proportion = noise(1 + index, 30, 5), clipped / max(30 * index, 1)
        gradient = step(probe, d_y)["x"]
        repairs = bool(layer.counter.summary()["repaired_minibatches"] > repaired)
        expected, count = reference.clip_by_norm(
            noise(0, 30, 5), -d_y.astype(np.float64), 2.0, proportion, repairs, 0.5, 0.7
        )
        assert_close(gradient, -expected)
        clipped, repaired = clipped + count, repaired + repairs
    assert 0 < clipped < 180
    assert 0 < repaired < 5
    assert_close(list(layer.counter.summary().values()), [180, clipped / 180, repaired])


@pytest.mark.parametrize(("threshold", "by_norm"), [(0.5, False), (0.0, False), (0.0, True)])
def test_elementwise_and_blocking_clips_count_nothing(threshold, by_norm):
    probe = Probe(L.ClipGradient(5, threshold=threshold, by_norm=by_norm), noise(0, 30, 5))
    step, d_y = stepper(probe_loss), noise(1, 30, 5)
    for _ in range(4):
        assert_close(step(probe, d_y)["x"], np.clip(d_y, -threshold, threshold))
    assert not any(probe.layer.counter.summary().values())


def test_a_derivative_whose_square_overflows_is_still_clipped():
    clip = L.ClipGradient(2, threshold=5.0, by_norm=True)
    gradient = jax.grad(lambda x: (clip(x) * jnp.array([3e25, 4e25])).sum())(jnp.ones(2))
    assert_close(gradient, np.array([3, 4]))


def test_plain_gradients_clip_and_scale_but_never_repair():
    x, d_y = noise(0, 30, 6) + OFFSETS, noise(1, 30, 6)

    def plain(layer):
        stepper(linear_loss)(layer, x, d_y)
        return jax.grad(lambda x: linear_loss(layer, x, d_y))(x)

    assert_close(plain(L.ReLU(6, self_repair_scale=0.05)), d_y * (x > 0))
    assert_close(plain(L.NoOp(6, backprop_scale=-0.3)), -0.3 * d_y)
    clipped, _ = reference.clip_by_norm(x, d_y, 1.0, 0, False)
    assert_close(plain(L.ClipGradient(6, threshold=1.0, by_norm=True)), clipped)
