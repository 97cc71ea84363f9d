"""Utterances that are packed into rows give what they give alone."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import nnkit
from nnkit import formats, inference
from tests.helpers import assert_close, noise
from tests.kaldi.helpers import (
    archive,
    assert_tables_close,
    chain,
    compute,
    every_recipe,
    features,
    write_archive,
)

LENGTHS = 31, 2, 150, 1, 40, 17, 3, 52, 9, 26, 5, 44


@pytest.fixture
def shapes(caplog):
    """Gives the kind, rows and frames of each shape of batch that has been run."""
    caplog.set_level("DEBUG", "nnkit.inference")
    pattern = r"New (\w+) shape: (\d+) x (\d+) frames"
    return lambda: [(kind, int(n), int(time)) for kind, n, time in re.findall(pattern, caplog.text)]


@pytest.fixture(scope="module")
def neighbours():
    """Its output is the frames 35 before and 35 after, or else the first and the last."""
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    x = g.input("input", 1)
    g.append(g.offset(x, -35), g.offset(x, 35), tags="output")
    return g.build()


def assert_each_is_alone(neighbours, lengths):
    frames = np.split(np.arange(sum(lengths), dtype=np.float32)[:, None], np.cumsum(lengths)[:-1])
    outputs = inference.compute(neighbours, [(str(n), x) for n, x in enumerate(frames)])
    for x, (_, found) in zip(frames, outputs, strict=True):
        times = np.arange(len(x))[:, None] + [-35, 35]
        np.testing.assert_array_equal(found, x[:, 0].take(times, mode="clip"))


@pytest.mark.parametrize(
    ("lengths", "kind"),
    [
        (range(100, 1000, 20), "packed"),
        # Longer than a row, among more than are read ahead.
        ([5000, *range(1, 700), 9000], "packed"),
        # More than a row takes, though their frames would fit.
        ([700, *[1] * 3000], "packed"),
        ([300] * 40, "padded"),
        ([100, 900], "padded"),
    ],
)
def test_packing_is_chosen_only_where_it_saves_work(neighbours, shapes, lengths, kind):
    assert_each_is_alone(neighbours, lengths)
    assert {each for each, _, _ in shapes()} == {kind}


@settings(max_examples=5, deadline=None)
@given(st.lists(st.integers(1, 700), min_size=10, max_size=60))
@pytest.mark.slow
def test_any_lengths_fit_their_rows(neighbours, lengths):
    assert_each_is_alone(neighbours, lengths)


def test_short_jobs_share_their_shapes(neighbours, shapes):
    lengths = range(1, 2000, 41)
    for length in lengths:
        assert_each_is_alone(neighbours, [length])
    for length, (_, _, time) in zip(lengths, shapes(), strict=True):
        assert length <= time < length + max(length / 2, 64)
    assert len({*shapes()}) <= 10


@pytest.mark.parametrize("subsampling", [1, 3])
@pytest.mark.parametrize("feedback", ["Offset(input, 2)", "IfDefined(Offset(c2, -3))"])
@pytest.mark.optimised
def test_beside_kaldi(kaldi, shapes, tmp_path, monkeypatch, feedback, subsampling):
    monkeypatch.chdir(tmp_path)
    inputs = f"{{}}, ReplaceIndex(ivector, t, 0), {feedback}"
    layers = "Tdnn input-dim=3 output-dim=2 time-offsets=-2,0,1", "Tanh dim=3"
    layers = layers[0], f"Affine input-dim=6 output-dim=3 <Append({inputs})", layers[1]
    (tmp_path / "config").write_text(chain(3, *layers, ivector=1))
    formats.save_kaldi(formats.read_definition("config"), "model")
    data = features(3, *LENGTHS * 90)
    vectors = write_archive("v", {key: noise(n, 1) for n, key in enumerate(data)}, "vector")
    flags = "--use-gpu=no", f"--ivectors={vectors}", f"--frame-subsampling-factor={subsampling}"
    kaldi(
        "nnet3-compute",
        *flags,
        "--frames-per-chunk=300",
        "model",
        write_archive("in", data),
        "ark:k",
    )
    compute(*flags, "model", "ark:in", "ark:ours")
    assert_tables_close("ours", "k")
    ((kind, rows, time),) = shapes()
    assert kind == "packed"
    assert rows * time < sum(map(len, data.values()))


@every_recipe
def test_a_recipes_model(shared, shapes, recipe):
    (path,) = (shared / "kaldi/recipes" / recipe).glob("*.raw")
    network, lengths = nnkit.load(path), np.array([400, 9, 70])
    output = network.topology.main_output[0]
    x = noise(0, 3, 400, network.width("input"))
    vectors = noise(1, 3, network.width("ivector")) if "ivector" in network.names else [None] * 3
    utterances = [inference.Utterance(str(n), x[n, : lengths[n]], vectors[n]) for n in range(3)]
    # Enough short ones that packing saves work.
    order = [1, 0, *[2, 1] * (110 if network.loops() else 30)]
    found = [frames for _, frames in inference.compute(network, [utterances[n] for n in order])]
    inputs = {"input": x} | ({} if vectors[0] is None else {"ivector": vectors})
    padded = network(inputs, lengths, [output]).outputs[output]
    expected = [np.asarray(padded)[n, : lengths[n]] for n in order]
    assert_close(np.concatenate(found), np.concatenate(expected), 1e-4)
    assert {kind for kind, _, _ in shapes()} == {"packed"}


def test_bfloat16_is_near_and_leaves_the_model_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = "Tdnn input-dim=8 output-dim=6 time-offsets=-1,1", "Affine input-dim=6 output-dim=5"
    (tmp_path / "config").write_text(chain(8, *layers))
    network, data = formats.read_definition("config"), features(8, 20, 7)
    formats.save_kaldi(network, "model")
    narrow = dict(inference.compute(network, data.items(), dtype=jnp.bfloat16))
    exact = dict(inference.compute(network, data.items()))
    assert 1e-4 < max(abs(narrow[key] - exact[key]).max() for key in data) < 0.1
    assert {leaf.dtype.name for leaf in jax.tree.leaves(network.layer("c0").kernel)} == {"float32"}
    compute("--dtype=bfloat16", "model", write_archive("in", data), "ark:out")
    assert_close(archive("out"), narrow, 0)
