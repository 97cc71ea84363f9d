"""The pure functions give one result eagerly and under `jit`, from host or device arrays."""

import chex
import numpy as np
from flax import nnx

import nnkit
from nnkit.ctc import ctc_loss
from tests.helpers import assert_close, noise

LENGTHS, LABELS, COUNTS = np.array([6, 4]), np.array([[1, 2], [3, 0]]), np.array([2, 1])
every_variant = chex.variants(
    with_jit=True, without_jit=True, with_device=True, without_device=True
)


class TestPaddedBatches(chex.TestCase):
    """A batch's short row, whose padding is NaN, gives what it does alone."""

    def padded(self, *shape):
        x = noise(0, 2, 6, *shape)
        x[1, 4:] = np.nan
        return x

    @every_variant
    def test_ctc_loss(self):
        x = self.padded(4)
        found = self.variant(ctc_loss)(x, LENGTHS, LABELS, COUNTS)
        assert_close(found[1:], ctc_loss(x[1:, :4], None, [[3]], None))

    @every_variant
    def test_rnnt_loss(self):
        x = self.padded(3, 4)
        found = self.variant(nnkit.rnnt_loss)(x, LABELS, LENGTHS, COUNTS)
        assert_close(found[1:], nnkit.rnnt_loss(x[1:, :4, :2], [[3]], [4], [1]))

    @every_variant
    def test_lstm(self):
        x, lstm = self.padded(3), nnkit.LSTM(3, 2, bidirectional=True, rngs=nnx.Rngs(0))
        found, _ = self.variant(lambda x, lengths: lstm(x, lengths))(x, LENGTHS)
        assert_close(found[1:, :4], lstm(x[1:, :4])[0])
