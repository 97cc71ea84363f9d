"""Utterances that are packed into rows give what they give alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnkit
from nnkit import formats, inference
from nnkit._core.sizes import round_up
from nnkit.inference import batches
from nnkit.inference.packing import Packer
from nnkit.inference.shapes import Shapes
from tests.helpers import assert_close, noise
from tests.kaldi.helpers import (
    archive,
    assert_tables_close,
    chain,
    compute,
    features,
    write_archive,
)
from tests.kaldi.test_recipes import every_recipe

LENGTHS = 31, 2, 150, 1, 40, 17, 3, 52, 9, 26, 5, 44


@pytest.fixture
def shapes(monkeypatch):
    """Those that were run, with rows so short that a few utterances fill several batches."""
    monkeypatch.setattr(batches, "PACKED_TIME", 32)
    monkeypatch.setattr(batches, "PACKED_LOOP_ROWS", 2)
    monkeypatch.setattr(Packer, "saves_work", lambda *_: True)
    found, prepared = [], batches.Batches._prepared
    monkeypatch.setattr(
        batches.Batches, "_prepared", lambda *each: found.append(each[1]) or prepared(*each)
    )
    return found


@given(st.lists(st.integers(1, 700), min_size=1, max_size=60), st.integers(0, 30), st.booleans())
def test_rows_hold_their_slots_and_the_oldest_goes_first(lengths, margin, last):
    packer = Packer(lambda length: round_up(length + margin, 3), 512, 128)
    packer = packer.fitted(lengths) if last else packer
    shape, rows = packer.fill(lengths)
    taken = [index for row in rows for index in row]
    assert 0 in taken
    assert (len(set(taken)), len(rows)) == (len(taken), shape.rows)
    for row in rows:
        assert sum(packer.slot(lengths[index]) for index in row) <= shape.time
        assert len(row) <= shape.places


def test_packing_is_chosen_only_where_it_saves_work():
    packer = Packer(lambda length: length + 70, 4096, 4096)
    assert packer.saves_work(range(100, 1000, 20))
    assert not packer.saves_work([300] * 40)
    assert not packer.saves_work([100, 900])


def test_short_jobs_share_their_shapes():
    def shape(length):
        shapes = Shapes(2500, 128)
        shapes.see(length)
        assert shapes.choose(length, True).time < length + max(length / 2, 64)
        return shapes.choose(length, True)

    assert len({*map(shape, range(1, 2000))}) <= 10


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
    data = features(3, *LENGTHS)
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
    assert len(shapes) > 1
    assert all(shape.places for shape in shapes)


@every_recipe
def test_a_recipes_model(shared, shapes, recipe):
    (path,) = (shared / "kaldi/recipes" / recipe).glob("*.raw")
    network, lengths = nnkit.load(path), np.array([70, 9, 33])
    output = network.topology.main_output[0]
    x = noise(0, 3, 70, network.width("input"))
    vectors = noise(1, 3, network.width("ivector")) if "ivector" in network.names else [None] * 3
    utterances = [inference.Utterance(str(n), x[n, : lengths[n]], vectors[n]) for n in range(3)]
    found = [frames for _, frames in inference.compute(network, utterances)]
    inputs = {"input": x} | ({} if vectors[0] is None else {"ivector": vectors})
    padded = network(inputs, lengths, [output]).outputs[output]
    assert_close(np.concatenate(found), padded[np.arange(70)[None] < lengths[:, None]], 1e-4)
    assert shapes[0].places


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
