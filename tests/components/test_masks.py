"""Kaldi's random masks, by the properties that define them."""

import jax
import numpy as np
import pytest

from nnkit import layers as L

KEY, ONES = jax.random.key(0), np.ones((400, 6, 8), np.float32)


def drawn(layer, x=ONES):
    return np.asarray(jax.jit(lambda x: layer(x, key=KEY))(x))


def test_general_dropout_shares_a_mask_over_time_and_blocks():
    y = drawn(L.GeneralDropout(8, 0.25, block_features=4, time_period=3))
    assert np.array_equal(y, np.tile(y[:, [0, 0, 0, 3, 3, 3], :4], 2))
    assert not np.array_equal(y[:, 0], y[:, 3])
    assert np.unique(y) == pytest.approx([0, 4 / 3])
    assert y.mean() == pytest.approx(1, abs=0.04)
    y = drawn(L.GeneralDropout(8, 0.25, continuous=True))
    assert (y == y[:, :1]).all()
    assert (y.min(), y.max()) == pytest.approx((0.5, 1.5), abs=0.01)


@pytest.mark.parametrize("regions", [1, 2])
def test_a_band_is_up_to_its_share_wide(regions):
    y = drawn(L.GeneralDropout(8, specaugment_max_proportion=0.5, specaugment_max_regions=regions))[
        :, 0
    ]
    assert set(8 - y.sum(axis=1)) == {0, 1, 2, 3, 4}
    assert (y > np.roll(y, 1, axis=1)).sum(axis=1).max() == regions


def test_a_gate_mask_never_drops_the_input_and_forget_gates_together():
    y = drawn(L.DropoutMask(8, 3, 0.4))
    assert y.mean(axis=(0, 1)) == pytest.approx([0.6] * 3, abs=0.03)
    assert y[..., :2].any(axis=-1).all()


def test_a_time_mask_zeroes_short_runs():
    kept = drawn(L.SpecAugmentTimeMask(1, 0.2, max_frames=20), np.ones((100, 2000, 1)))[..., 0]
    assert 1 - kept.mean() == pytest.approx(0.2, abs=0.02)
    gaps = np.concatenate([np.diff(np.flatnonzero(row)) - 1 for row in kept])
    assert set(gaps) == set(range(21))
