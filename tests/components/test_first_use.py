"""What someone meets in a first loop of their own."""

import importlib

import jax
import numpy as np
import pytest
import threadpoolctl
import yaml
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


def test_a_table_shows_an_lstms_state_and_yaml_is_left_alone():
    lstm, plain = nnkit.LSTM(2, 3, rngs=nnx.Rngs(0)), {"force_terminal": False, "width": 200}
    state = lstm.initial_state(1)
    table = nnx.tabulate(lstm, np.ones((1, 4, 2)), state=state, console_kwargs=plain)
    assert table.count("float32[1,1,3]") == 4
    assert not any("nnkit" in str(kind) for kind in yaml.SafeDumper.yaml_multi_representers)
    paths = jax.tree.leaves_with_path(nnkit.LSTMState("first", "second"))
    assert yaml.safe_dump([path[0].name for path, _ in paths]) == "- h\n- c\n"


def test_natural_gradient_leaves_the_threads_of_lapack_alone():
    importlib.import_module("scipy.linalg")
    layer = L.NaturalGradientAffine(4, 3, rngs=nnx.Rngs(0))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        nnx.jit(nnkit.value_and_grad(lambda layer: layer(np.ones((5, 4))).sum())).lower(layer)
        assert threadpoolctl.threadpool_info() == before
