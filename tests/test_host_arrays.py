"""Arrays that are made without compiling behave like any others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import formats
from nnkit._core.host import filled, on_device, zero_key
from tests.helpers import noise
from tests.kaldi.helpers import chain


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32, bool, float])
@pytest.mark.parametrize("shape", [(), 0, np.int64(5), (300, 300)])
def test_filled_is_jnp_full(shape, dtype):
    for make in filled, jax.jit(filled, static_argnums=(0, 1, 2)):
        np.testing.assert_array_equal(make(shape, 1, dtype), jnp.full(shape, 1, dtype), strict=True)


def test_an_abstract_array_is_not_allocated():
    assert jax.eval_shape(lambda: filled((1 << 20, 1 << 20), 1, jnp.float32)).size == 1 << 40


def test_a_copy_outlives_changes_to_its_source_and_can_be_donated():
    source = noise(0, 64, 64)
    copy, expected = on_device(source), source.copy()
    source[:] = 0
    second = on_device(copy)
    np.testing.assert_array_equal(jax.jit(lambda x: 2 * x, donate_argnums=0)(copy), 2 * expected)
    np.testing.assert_array_equal(second, expected)


def test_a_copy_with_a_type_is_not_weak():
    assert (on_device(jnp.full(3, 2.0), jnp.float32) * jnp.ones(3, jnp.bfloat16)).dtype == "float32"


def test_the_key_is_that_of_seed_zero():
    assert zero_key() == jax.random.key(0)


@pytest.mark.slow
def test_loading_compiles_nothing_for_a_new_shape(tmp_path, caplog):
    def saved(width):
        layers = f"NaturalGradientAffine input-dim=3 output-dim={width}", f"BatchNorm dim={width}"
        (tmp_path / "config").write_text(chain(3, *layers, f"Tanh dim={width}"))
        formats.save_kaldi(formats.read_definition(tmp_path / "config"), tmp_path / f"{width}")
        return tmp_path / f"{width}"

    first, second = saved(11), saved(13)
    weights = jax.device_get(nnkit.LSTM(3, 17, rngs=nnx.Rngs(0)).weights)
    jax.clear_caches()
    nnkit.load(first)
    with jax.log_compiles():
        nnkit.load(second)
        nnkit.LSTM.from_weights(weights)
        assert "Compiling" not in caplog.text
        jnp.zeros(13)
    assert "Compiling" in caplog.text
