"""The loop as an accelerator runs it: unrolled, and with both directions at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import functional as F
from nnkit._core.xla import on_accelerator
from nnkit.functional.recurrence import plan
from tests.graph.helpers import check_values_and_gradients
from tests.helpers import assert_close, noise
from tests.lstm.reference import random_stack, random_state


@pytest.fixture
def accelerator(monkeypatch):
    """Programs are traced as for a GPU, and run on whatever device there is."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize(
    ("sizes", "settings", "time", "lengths"),
    [
        ({"projection": 3, "peepholes": True}, {"zoneout": 0.2}, 15, [10, 0, 3]),
        ({"layer_norm": True}, {"remat": True}, 11, None),
        ({"bias": False}, {}, 8, None),
        ({"projection": 3}, {"remat": True}, 67, [66, 0, 20]),  # Two blocks.
    ],
)
def test_the_lstm_matches_plain_autodiff(sizes, settings, time, lengths):
    spec = F.LSTMSpec(4, 6, bidirectional=True, **sizes)
    point = random_stack(spec), noise(0, 3, time, 4), random_state(spec, 3)
    seeds = noise(1, 3, time, spec.out_features), random_state(spec, 3, seed=2)

    @jax.jit(static_argnums=1)
    def results(point, custom_vjp):
        options = F.LSTMOptions(custom_vjp=custom_vjp, **settings)

        def run(stack, x, state):
            return F.stacked_lstm(stack, x, lengths, state, key=jax.random.key(0), options=options)

        values, pull_back = jax.vjp(run, *point)
        return values, pull_back(seeds)

    assert_close(results(point, True), results(point, False))


@pytest.mark.usefixtures("accelerator")
@pytest.mark.slow
def test_each_direction_keeps_its_own_natural_gradient():
    def gradients(custom_vjp):
        settings = {"natural_gradient": True, "custom_vjp": custom_vjp, "rngs": nnx.Rngs(0)}
        lstm = nnkit.LSTM(4, 6, bidirectional=True, **settings)
        x, lengths = noise(0, 8, 11, 4), np.arange(4, 12)
        step = nnkit.value_and_grad(lambda lstm: jnp.sin(lstm(x, lengths)[0] + 1).sum())
        return nnx.jit(step)(lstm)[:2]

    assert_close(gradients(True), gradients(False), 1e-4)


@pytest.mark.usefixtures("accelerator", "float64")
def test_a_network_matches_the_interpreter():
    check_values_and_gradients(seed=0)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("batch", [1, 200, 1000, 100_000])
def test_blocks_cover_the_time_axis_with_under_a_step_a_group_to_spare(batch, remat):
    for time in range(1, 1100):
        chosen = plan.accelerator_plan(batch, time, remat)
        assert chosen.frames % chosen.unroll == 0
        steps = chosen.blocks * chosen.frames
        assert 0 <= steps - time < steps / chosen.unroll


def test_a_cpu_that_is_chosen_beside_a_gpu_gets_the_cpu_s_plan(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert on_accelerator()
    with jax.default_device(jax.devices("cpu")[0]):
        assert not on_accelerator()
