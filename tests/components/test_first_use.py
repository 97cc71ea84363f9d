"""What someone meets in a first loop of their own."""

import importlib

import jax
import numpy as np
import pytest
import threadpoolctl
from flax import nnx

import nnkit
from nnkit import layers as L


def test_an_lstms_state_is_not_taken_for_frames_or_a_mask():
    lstm, tanh, x = nnkit.LSTM(2, 3, rngs=nnx.Rngs(0)), L.Tanh(3), np.ones((1, 4, 2))
    for model in (nnx.Sequential(lstm, tanh), lambda x: tanh(lstm(x))):
        with pytest.raises(ValueError, match="Tanh got an LSTM's state"):
            model(x)


@pytest.mark.parametrize("kind", [L.LSTM, L.Affine, L.Dropout])
def test_a_seed_or_a_key_is_not_taken_for_rngs(kind):
    for rngs in (0, jax.random.key(0)):
        with pytest.raises(ValueError, match=r"expected nnx\.Rngs"):
            kind(2, 1, rngs=rngs)


def test_natural_gradient_leaves_the_threads_of_lapack_alone():
    importlib.import_module("scipy.linalg")
    layer = L.NaturalGradientAffine(4, 3, rngs=nnx.Rngs(0))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        nnx.jit(nnkit.value_and_grad(lambda layer: layer(np.ones((5, 4))).sum())).lower(layer)
        assert threadpoolctl.threadpool_info() == before
