"""The module among Flax's and Optax's tools, and its errors."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nnkit
from nnkit import LSTMState
from nnkit import functional as F
from tests.helpers import assert_close, noise

X = noise(0, 2, 5, 3)


def build(**options):
    return nnkit.LSTM(3, 4, **options, rngs=nnx.Rngs(0))


def test_it_learns_to_delay_its_input():
    lstm = nnkit.LSTM(1, 16, projection=4, peepholes=True, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(lstm, optax.adam(0.02), wrt=nnx.Param)

    @nnx.jit
    def step(lstm, optimiser, x):
        loss, gradients = nnx.value_and_grad(
            lambda lstm: jnp.square(lstm(x)[0][:, 2:, :1] - x[:, :-2]).mean()
        )(lstm)
        optimiser.update(lstm, gradients)
        return loss

    losses = [step(lstm, optimiser, x) for x in noise(0, 200, 16, 10, 1)]
    assert losses[0] > 0.5
    assert losses[-1] < 0.02


@pytest.mark.parametrize("options", [{"dropout": 0.5}, {"zoneout": 0.5}], ids=str)
def test_training_mode_is_random_and_inference_is_not(options):
    lstm, run = build(layers=2, **options), nnx.jit(lambda lstm: lstm(X)[0])
    assert not np.allclose(run(lstm), run(lstm))
    assert_close(lstm(X, key=jax.random.key(1)), lstm(X, key=jax.random.key(1)), 0)
    expected, _ = F.stacked_lstm(lstm.weights, X, options=lstm.options)
    assert_close(run(nnx.view(lstm, deterministic=True)), expected)
    lstm.eval()
    assert_close(run(lstm), expected)
    lstm.train()
    assert not np.allclose(run(lstm), expected)


def test_the_parameter_count_is_of_the_params():
    lstm = build(layers=2, projection=2, bidirectional=True, peepholes=True, layer_norm=True)
    assert lstm.parameter_count == sum(leaf.size for leaf in jax.tree.leaves(nnx.state(lstm)))


def test_one_bias_takes_the_sum_of_two():
    lstm, source = build(), build(recurrent_bias=True)
    lstm.set_weights(F.unpack_cudnn(F.pack_cudnn(source.weights), lstm.spec))
    assert_close(lstm(X), source(X))


def test_traced_lengths_are_clamped():
    lstm = build(bidirectional=True)
    assert_close(jax.jit(lambda n: lstm(X, n))(np.array([9, -1])), lstm(X, [5, 0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(X[0]), r"x has shape \(5, 3\), expected \(batch, time, 3\)"),
        (lambda m: m(X[..., :2]), r"x has shape \(2, 5, 2\), expected \(batch, time, 3\)"),
        (lambda m: m(X, [5, 6]), r"lengths\[1\] is 6, expected 0 to 5"),
        (lambda m: m(X, jnp.array([-1, 2])), r"lengths\[0\] is -1"),
        (lambda m: m(X, np.array([2**32 + 1, 2])), r"lengths\[0\] is 4294967297"),
        (lambda m: jax.jit(lambda x: m(x, np.array([5, 6])))(X), r"lengths\[1\] is 6"),
        (lambda m: m(X, np.ones((2, 5), bool)), r"lengths has shape \(2, 5\), expected \(2,\)"),
        (lambda m: m(X, [1.0, 0.5]), "lengths has dtype float64, expected integers"),
        (lambda m: m(X, None, m.initial_state(3)), r"state.h has .* expected \(1, 2, 4\)"),
        (lambda m: m(X, None, LSTMState(np.ones((1, 2, 4)), X)), r"state.c has shape \(2, 5, 3\)"),
        (lambda m: m(X, None, tuple(m.initial_state(2))), "state is a tuple, expected"),
        (lambda m: m.step(X), r"x has shape \(2, 5, 3\), expected \(batch, 3\)"),
        (lambda m: build(bidirectional=True).step(X[:, 0]), "cannot take a single step"),
        (lambda m: m.carry(m.initial_state(2), [1]), r"reset has shape \(1,\), expected \(2,\)"),
        (lambda m: m.carry(None), "state is a NoneType, expected"),
        (lambda m: m.set_weights(build(peepholes=True).weights), "weights have peepholes=True"),
        (lambda m: m.statistics(loss=jnp.sum), "loss was given without x"),
        (lambda m: F.stacked_lstm(m.weights[0], X), "weights must be a list of layers"),
        (lambda m: F.lstm_scan(m.weights, X), "weights is a list, expected one LSTMWeights"),
        (lambda m: F.stacked_lstm(m.weights * 2, X), r"\[1\]\[0\].input_kernel .* \(16, 4\)"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(build())


@pytest.mark.parametrize(
    "option",
    [
        {"layers": 0},
        {"layers": 1.5},
        {"projection": 0},
        {"merge": "mean"},
        {"dropout": 1.0},
        {"zoneout": -0.1},
        {"cell_clip": 0.0},
        {"dtype": jnp.int32},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is .*expected"):
        build(**option)


def test_importing_nnkit_loads_no_audio_or_command_line_library():
    unwanted = {"soundfile", "kaldi_native_fbank", "typer", "pydantic", "matplotlib", "torch"}
    code = f"import sys, nnkit; print(sorted({unwanted} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_parameters_hook_is_heeded():
    lstm = nnkit.LSTM(3, 4, rngs=nnx.Rngs(0))
    bias = lstm.weights[0][0].bias
    lstm.cells[0].bias = nnx.Param(bias, on_get_value=lambda _, value: 2 * value)
    np.testing.assert_array_equal(lstm.weights[0][0].bias, 2 * bias)


@pytest.mark.parametrize("kind", ["GRU", "RNN"])
@pytest.mark.optimised
def test_another_kind_of_torch_layer_is_named(torch, kind):
    """A width of 4 gives a whole number of rows for each of an LSTM's gates."""
    with pytest.raises(ValueError, match=f"is of a torch.nn.{kind}"):
        nnkit.LSTM.from_torch(getattr(torch.nn, kind)(3, 4).state_dict())
