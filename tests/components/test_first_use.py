"""What someone meets in a first loop of their own."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import layers as L

NATURAL_GRADIENT_STEP = """
import json, numpy as np, scipy.linalg, threadpoolctl, nnkit
from flax import nnx

threadpoolctl.threadpool_limits(2, "blas")
layer = nnkit.layers.NaturalGradientAffine(4, 3, rngs=nnx.Rngs(0))
nnx.jit(nnkit.value_and_grad(lambda layer: layer(np.ones((5, 4))).sum())).lower(layer)
found = threadpoolctl.threadpool_info()
print(json.dumps({each["filepath"].split("/")[-2]: each["num_threads"] for each in found}))
"""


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


@pytest.mark.parametrize(("setting", "expected"), [("", 1), ("2", 2)])
def test_natural_gradient_limits_only_jaxs_lapack_and_only_if_not_told(setting, expected):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": setting}
    output = subprocess.check_output([sys.executable, "-c", NATURAL_GRADIENT_STEP], env=environment)
    threads = json.loads(output)
    if not {"numpy.libs", "scipy.libs"} <= threads.keys():
        pytest.skip("NumPy and SciPy are not Linux wheels, with an OpenBLAS each")
    assert (threads["scipy.libs"], threads["numpy.libs"]) == (expected, 2)
