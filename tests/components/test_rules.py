"""Self-repair and clipping against NumPy, with each random draw forced both ways."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import layers as L
from nnkit.layers import rules
from tests.components import reference
from tests.components.helpers import Probe, force_draws, linear_loss, stepper
from tests.helpers import assert_close, noise

OFFSETS = np.float32([-9, 0, 9, -9, 0.5, 0])


def probe_loss(probe, d_y):
    return linear_loss(probe.layer, probe.x[...], d_y)


@pytest.mark.parametrize("stores", [True, False])
@pytest.mark.parametrize("fires", [True, False])
@pytest.mark.parametrize(
    ("layer", "block"), [(L.Sigmoid, None), (L.Tanh, None), (L.ReLU, None), (L.ReLU, 3)]
)
def test_self_repair(monkeypatch, layer, block, fires, stores):
    force_draws(monkeypatch, fires, stores)
    probe = Probe(layer(6, self_repair_scale=0.02, block_features=block), noise(0, 40, 6))
    step, stored = stepper(probe_loss), []
    for index in range(4):
        # The units that need repair change after the first minibatch.
        x, d_y = noise(index, 40, 6) + np.roll(OFFSETS, index > 0), noise(9 + index, 40, 6)
        probe.x.set_value(jnp.asarray(x))
        y, slopes = reference.activation(layer.kind, x.astype(np.float64))
        known = stored or [(y, slopes, d_y**2)]
        term = reference.repair_term(layer.kind, y, np.mean(known, (0, 2))[1], 0.02, block)
        assert index or term.any()
        assert_close(step(probe, d_y)["x"], -(-d_y * slopes + fires * term))
        stored += [(y, slopes, d_y**2)] if stores or not stored else []
    summary, means = probe.layer.repair.summary(), np.mean(stored, (0, 2))
    assert summary["frames"] == 40 * len(stored)
    assert_close(
        [summary["mean_value"], summary["mean_slope"], summary["derivative_rms"] ** 2], list(means)
    )
    assert (summary["repaired_proportion"] > 0) == fires


def test_the_draws_are_fair_and_independent_without_apply_stats():
    model = nnx.Sequential(*(L.ReLU(1, self_repair_scale=0.01) for _ in range(2)))

    @nnx.jit
    def step(model):
        _, _, stats = nnkit.value_and_grad(lambda model: model(-jnp.ones((1, 1))).sum())(model)
        return jnp.array([[state.repaired, state.sums.frames] for state in stats.values()]).ravel()

    events = np.diff([step(model) for _ in range(600)], axis=0)
    np.testing.assert_allclose(events.mean(axis=0), 0.5, atol=0.07)
    np.testing.assert_allclose(np.corrcoef(events.T), np.eye(4), atol=0.15)


def test_old_statistics_are_dropped_and_bad_ones_never_kept(monkeypatch):
    force_draws(monkeypatch, fires=False)
    monkeypatch.setattr(rules, "HISTORY_FRAMES", 20)
    layer, step, seen = L.Tanh(1), stepper(lambda layer, x: layer(x).sum()), []
    for value in (1.0, np.nan, 1.0, -1.0):
        step(layer, jnp.full((10, 1), 50 * value))
        seen.append(
            [float(layer.repair.summary()[name].sum()) for name in ("frames", "mean_value")]
        )
    assert seen == [[10, 1], [10, 1], [20, 1], [10, -1]]


@pytest.mark.parametrize("fires", [True, False])
def test_clipping_by_norm_with_its_repair(monkeypatch, fires):
    force_draws(monkeypatch, fires)
    layer = L.ClipGradient(5, threshold=2.0, by_norm=True, repair_target=0.5, repair_scale=0.7)
    probe, step, clipped = Probe(layer, noise(0, 30, 5)), stepper(probe_loss), 0
    for index in range(3):
        d_y, proportion = noise(1 + index, 30, 5), clipped / max(30 * index, 1)
        expected, count = reference.clip_by_norm(
            noise(0, 30, 5), -d_y.astype(np.float64), 2.0, proportion, fires, 0.5, 0.7
        )
        assert_close(step(probe, d_y)["x"], -expected)
        clipped += count
    assert 0 < clipped < 90
    assert_close(list(layer.counter.summary().values()), [90, clipped / 90, 2 * fires])


@pytest.mark.parametrize(("threshold", "by_norm"), [(0.5, False), (0.0, False), (0.0, True)])
def test_elementwise_and_blocking_clips_count_nothing(monkeypatch, threshold, by_norm):
    force_draws(monkeypatch, fires=True)
    probe = Probe(L.ClipGradient(5, threshold=threshold, by_norm=by_norm), noise(0, 30, 5))
    step, d_y = stepper(probe_loss), noise(1, 30, 5)
    for _ in range(2):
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
