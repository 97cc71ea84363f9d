"""What the workarounds for XLA's optimiser save, by the compiler's own count."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnkit import functional as F
from nnkit._core.xla import computed_once
from tests.helpers import noise
from tests.lstm.reference import random_stack

pytestmark = pytest.mark.optimised


def compiled(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*arguments).compile()


def test_a_residual_chain_s_memory_does_not_grow_with_its_depth():
    def chain(x, layers):
        for first, second in layers:
            spliced = jnp.concatenate([x[:, :-2], x[:, 2:]], axis=-1)
            x = computed_once(0.66 * x[:, 1:-1] + jax.nn.relu(spliced @ first @ second))
        return x

    x, layer = noise(0, 2, 256, 64), (noise(1, 128, 16), noise(2, 16, 64))
    shallow, deep = (compiled(chain, x, [layer] * n).memory_analysis() for n in (4, 16))
    assert deep.temp_size_in_bytes < 1.5 * shallow.temp_size_in_bytes


def test_a_value_that_is_computed_once_is_unchanged():
    x = np.float32([0.1, -0.0, np.inf, np.nan, 1e-30])
    value, tangent = jax.jvp(computed_once, (x,), (np.ones_like(x),))
    np.testing.assert_array_equal(value, x)
    np.testing.assert_array_equal(tangent, 1)


def test_an_lstm_under_vmap_does_not_copy_its_tape():
    weights, x = random_stack(F.LSTMSpec(24, 32)), noise(0, 2, 8, 200, 24)
    gradient, lengths = jax.grad(lambda *a: F.stacked_lstm(*a)[0].sum()), np.ones((2, 8), int)
    one = compiled(gradient, weights, x[0], lengths[0]).memory_analysis()
    two = compiled(jax.vmap(gradient, (None, 0, 0)), weights, x, lengths).memory_analysis()
    assert two.temp_size_in_bytes < 2.3 * one.temp_size_in_bytes
