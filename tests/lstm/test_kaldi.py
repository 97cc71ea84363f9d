"""The 2015 BLSTM, against Kaldi itself and its stored results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from flax import nnx

import nnkit
from nnkit import functional as F
from tests.helpers import assert_close, kaldi_arrays, kaldi_text, noise, pad


def from_arrays(arrays, merge="concat"):
    """Seven arrays a direction, in the order of a model file and of the parameter vector."""
    (gates, features), projection = arrays[0].shape, len(arrays[6])
    spec = F.LSTMSpec(features, gates // 4, 1, projection, len(arrays) == 14, merge, peepholes=True)
    stack = F.unpack_kaldi(flat(arrays), spec)
    return nnkit.LSTM.from_weights(stack, merge=merge, cell_clip=50.0)


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays])


@pytest.mark.parametrize("merge", ["sum", "concat"])
@pytest.mark.optimised
def test_the_2015_models(shared, merge):
    folder = shared / "kaldi/nnet1" / f"legacy_blstm_streams_{merge}"
    arrays = kaldi_arrays(folder / "model.nnet")
    lstm = from_arrays(arrays, merge)
    y, _ = lstm(*pad(kaldi_arrays(folder / "feats.ark")))
    assert_close(y, pad(kaldi_arrays(folder / "expected.ark"), 0)[0])
    assert_close(F.pack_kaldi(lstm.weights), flat(arrays), 0)


@pytest.mark.optimised
def test_parameter_count_and_weight_moments_are_nnet_info_s(shared):
    folder = shared / "kaldi/nnet1/legacy_blstm_streams_concat"
    lstm, info = from_arrays(kaldi_arrays(folder / "model.nnet")), (folder / "info.txt").read_text()
    assert f"number-of-parameters {lstm.parameter_count / 1e6} millions" in info
    rows = [re.findall(r"[a-z] (-?\d[\d.e-]*)", row) for row in re.findall(r"\( min.*\)", info)]
    names = ["input_kernel", "recurrent_kernel", "bias"]
    names += ["input_peephole", "forget_peephole", "output_peephole", "projection"]
    table = lstm.statistics().weights
    ours = [table[f"0.{way}.{name}"] for way in ("forward", "backward") for name in names]
    np.testing.assert_allclose(np.array(ours), np.array(rows, float), atol=2e-5)


def cross_entropy_gradient(folder):
    *arrays, kernel, bias = kaldi_arrays(folder / "before.nnet")
    alignments = [line.split()[1:] for line in (folder / "ali.txt").read_text().splitlines()]
    x, lengths = pad([each for each in kaldi_arrays(folder / "feats.ark") if len(each) > 1])
    targets = pad([np.eye(len(bias))[list(map(int, ids))] for ids in alignments if ids], 0)[0]

    def loss(lstm):
        logits = lstm(x, lengths)[0] @ kernel.T + bias[None, None]
        return -(targets * jax.nn.log_softmax(logits)).sum()

    return flat(arrays), F.pack_kaldi(jax.grad(loss)(from_arrays(arrays)).weights)


@pytest.mark.optimised
def test_the_blstm_gradient_is_the_true_one_and_not_kaldi_s(shared):
    folder = shared / "kaldi/one_step/nnet1_blstm"
    before, gradient = cross_entropy_gradient(folder)
    assert_close(gradient, flat(kaldi_arrays(folder / "true_gradient.ark")[:14]))
    kaldis = (before - flat(kaldi_arrays(folder / "after.nnet")[:14])) / 0.01
    (forward, backward), (kaldis_forward, kaldis_backward) = (
        np.split(gradient, 2),
        np.split(kaldis, 2),
    )
    assert_close(forward, kaldis_forward, 1e-4)
    assert np.linalg.norm(backward - kaldis_backward) > 0.02 * np.linalg.norm(backward)


@pytest.mark.optimised
def test_one_update_is_kaldi_s(shared):
    folder = shared / "kaldi/one_step/nnet1_lstm"
    before, gradient = cross_entropy_gradient(folder)
    optimiser = nnkit.optim.clipped_momentum(0.01)
    update, _ = optimiser.update(gradient, optimiser.init(before))
    assert_close(update, flat(kaldi_arrays(folder / "after.nnet")[:7]) - before, 1e-4)


@pytest.mark.optimised
def test_kaldi_runs_our_weights_to_the_same_outputs_past_the_cell_clip(kaldi, tmp_path):
    lstm = nnkit.LSTM.kaldi_blstm(3, 5, 4, merge="concat", init_scale=0.03, rngs=nnx.Rngs(0))
    for cell in lstm.cells:
        cell.bias[...] += np.repeat(np.float32([8, 8, 3, 0]), 5)
    shapes = [(20, 3), (20, 4), (20,), (5,), (5,), (5,), (4, 5)] * 2
    parts = np.split(
        np.asarray(F.pack_kaldi(lstm.weights)), np.cumsum(list(map(np.prod, shapes)))[:-1]
    )
    weights = "".join(
        kaldi_text(part.reshape(shape)) for part, shape in zip(parts, shapes, strict=True)
    )
    model, features, output = (tmp_path / name for name in ("model", "features", "output"))
    model.write_text(
        f"<Nnet>\n<BLstmProjectedStreams> 8 3 <CellDim> 5 <ClipGradient> 5{weights}</Nnet>\n"
    )
    x = noise(0, 1, 90, 3)
    features.write_text(f"key {kaldi_text(x[0])}")
    kaldi("nnet-forward", model, f"ark:{features}", f"ark:{output}")
    y, state = lstm(x)
    assert (state.c == 50).all()
    assert_close(y[0], kaldi_arrays(output)[0])


def test_the_preset_starts_uniform_within_its_scale():
    lstm = nnkit.LSTM.kaldi_blstm(40, 100, 30, rngs=nnx.Rngs(0))
    vector = np.asarray(F.pack_kaldi(lstm.weights))
    assert vector.size == lstm.parameter_count == 2 * (400 * (40 + 30 + 1) + 300 + 3000)
    assert scipy.stats.kstest(vector, "uniform", (-0.02, 0.04)).pvalue > 0.01
    assert abs(np.corrcoef(*np.split(vector, 2))[0, 1]) < 0.02
    assert lstm.out_features == 30


def test_a_summing_stack_round_trips_through_its_vector():
    lstm = nnkit.LSTM.kaldi_blstm(3, 5, 2, layers=2, rngs=nnx.Rngs(0))
    assert_close(F.unpack_kaldi(F.pack_kaldi(lstm.weights), lstm.spec), lstm.weights, 0)


@pytest.mark.parametrize("clip", [0.0, 1.5])
def test_clipped_momentum_clips_the_buffer(clip):
    optimiser = optax.chain(optax.identity(), nnkit.optim.clipped_momentum(0.1, 0.9, clip))
    params, expected, buffer = {"w": jnp.zeros(20)}, np.zeros(20), np.zeros(20)
    state = optimiser.init(params)
    for gradient in noise(0, 8, 20):
        updates, state = jax.jit(optimiser.update)({"w": gradient}, state)
        params = optax.apply_updates(params, updates)
        buffer = np.clip(0.9 * buffer + gradient, -(clip or np.inf), clip or np.inf)
        expected -= 0.1 * buffer
    assert_close(params["w"], expected)


def test_clipped_momentum_takes_schedules_and_injected_settings():
    build = optax.inject_hyperparams(nnkit.optim.clipped_momentum)
    optimiser = build(lambda step: 1.0 / (1 + step), momentum=0.5, clip=1.2)
    state, updates = optimiser.init(jnp.zeros(())), []
    for _ in range(2):
        update, state = jax.jit(optimiser.update)(jnp.ones(()), state)
        updates.append(update)
    assert_close(updates, [-1.0, -0.6])


@pytest.mark.parametrize("bad", [{"momentum": 1.0}, {"clip": -1.0}])
def test_clipped_momentum_names_a_bad_setting(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} is"):
        nnkit.optim.clipped_momentum(0.1, **bad)
