"""A long utterance is computed a bounded part at a time, with the same result."""

import tracemalloc

import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import formats, inference
from nnkit import layers as L
from nnkit.inference import batches, runner, streaming
from tests.graph.examples import around
from tests.helpers import assert_close, noise
from tests.kaldi.helpers import (
    archive,
    assert_kaldi_agrees,
    chain,
    compute,
    features,
    write_archive,
)

HOUR = 360_000


@pytest.fixture
def steps(monkeypatch):
    """Those of the streams, which are so short here that 41 frames are long."""
    monkeypatch.setattr(runner, "LONGEST_UNSTREAMED", 40)
    monkeypatch.setattr(streaming, "STEP_FRAMES", 16)
    found, step = [], streaming._step
    monkeypatch.setattr(streaming, "_step", lambda *each: found.append(each) or step(*each))
    return found


def assert_as_whole(network, lengths, subsampling):
    output, x = network.topology.main_output[0], noise(0, 3, max(lengths), network.width("input"))
    vectors = noise(1, 3, network.width("ivector")) if "ivector" in network.names else [None] * 3
    utterances = [inference.Utterance(str(n), x[n, : lengths[n]], vectors[n]) for n in range(3)]
    found = dict(inference.compute(network, utterances, subsampling=subsampling))
    inputs = {"input": x} | ({} if vectors[0] is None else {"ivector": vectors})
    whole = network(inputs, np.array(lengths), [output], subsampling=subsampling)
    assert list(found) == ["0", "1", "2"]
    for row, frames in enumerate(found.values()):
        assert_close(frames, np.asarray(whole.outputs[output])[row, : whole.lengths[row]], 1e-4)


@pytest.mark.parametrize(
    "recipe",
    ["fast_lstmp", "tdnn_stats_sad", pytest.param("tdnn_attention", marks=pytest.mark.slow)],
)
def test_a_recipes_model(shared, steps, recipe):
    network = nnkit.load(shared / "kaldi/recipes" / recipe / "model.raw")
    assert_as_whole(network, [131, 9, 64], 3 if "ivector" in network.names else 1)
    assert steps


@pytest.mark.parametrize("bidirectional", [False, True])
def test_an_lstm_node(steps, bidirectional):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    h = g.layer(nnkit.LSTM, g.input("input", 3), hidden_features=4, bidirectional=bidirectional)
    g.layer(L.Tanh, g.append(h, g.future(h, 2)), tags="output")
    assert_as_whole(g.build(), [48, 40, 41], 2)
    assert bool(steps) != bidirectional


def test_a_recurrence_beside_kaldi(kaldi, steps, tmp_path):
    inputs = "Offset({}, -2), Offset({}, 3), IfDefined(Offset({}, 5)), IfDefined(Offset(c1, -3))"
    layers = f"Affine input-dim=13 output-dim=4 <Append({inputs})", "Tanh dim=4"
    (tmp_path / "config").write_text(chain(3, *layers))
    formats.save_kaldi(network := formats.read_definition(tmp_path / "config"), tmp_path / "model")
    assert_kaldi_agrees(kaldi, tmp_path, network, tmp_path / "model", features(3, 100, 7, 48))
    assert len(steps) == 7 + 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"frames_per_chunk": 10 * HOUR},
        {"frames_per_chunk": 1000, "extra_left": 10_000},
    ],
)
def test_no_layer_sees_much_of_an_hour(options):
    sizes = set()
    network = around(lambda x: sizes.add(x.size // 3) or 2 * x)
    frames = np.arange(3 * HOUR, dtype=np.float32).reshape(HOUR, 3)
    ((_, found),) = inference.compute(
        network, [("hour", frames)], chunking=inference.Chunking(**options)
    )
    assert np.array_equal(found, 2 * frames)
    assert max(sizes) <= 10_000


def test_an_xvector_reads_only_what_it_pools():
    sizes = set()
    network = around(lambda x: sizes.add(x.size // 3) or 2 * x)
    ((_, found),) = inference.compute_xvectors(network, [("hour", frames := noise(0, HOUR, 3))])
    assert_close(found, 2 * frames[0])
    assert max(sizes) <= 100


def test_chunks_are_cut_only_as_they_are_needed(monkeypatch):
    """All of them, with their context, would be 43 GB."""
    cut, chunks = [], runner.chunks
    monkeypatch.setattr(runner, "chunks", lambda *x: (cut.append(0) or y for y in chunks(*x)))
    frames = np.zeros((HOUR, 3), np.float32)
    chunking = inference.Chunking(frames_per_chunk=1, extra_left=10_000)
    with pytest.raises(nnkit.InputError, match="output for utterance hour"):
        next(inference.compute(around(lambda x: 1 / x), [("hour", frames)], chunking=chunking))
    assert 0 < len(cut) * 10_000 <= 2 * batches.MOST_READ_AHEAD_FRAMES


@pytest.mark.parametrize("form", ["ark", "ark,t"])
def test_blocks_are_written_as_one_matrix(steps, tmp_path, form):
    nnkit.save(around(L.Tanh), tmp_path / "model")
    data = features(3, 50, 7, 41)
    compute(tmp_path / "model", write_archive(tmp_path / "in", data), f"{form}:{tmp_path}/out")
    assert_close(archive(tmp_path / "out"), {key: np.tanh(x) for key, x in data.items()})
    assert len(steps) == 4 + 3


def test_the_command_never_holds_a_long_output(tmp_path):
    (tmp_path / "config").write_text(chain(3, "Affine input-dim=3 output-dim=500"))
    nnkit.save(formats.read_definition(tmp_path / "config"), tmp_path / "model")
    table = write_archive(tmp_path / "in", features(3, HOUR))
    tracemalloc.start()
    try:
        compute(tmp_path / "model", table, "ark:/dev/null")
        assert tracemalloc.get_traced_memory()[1] < HOUR * 500 * 4 / 10
    finally:
        tracemalloc.stop()
