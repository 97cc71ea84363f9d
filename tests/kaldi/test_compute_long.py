"""A long utterance is computed a bounded part at a time, with the same result."""

import re
import tracemalloc

import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import formats, inference
from nnkit import layers as L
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
# The manual's limit, and a length over it that is a whole number of a stream's steps.
LONGEST_WHOLE, FIVE_STEPS = 10_000, 5 * 2048


@pytest.fixture
def streamed(caplog):
    """Gives the lengths of the utterances that have run as streams."""
    caplog.set_level("DEBUG", "nnkit.inference")
    return lambda: [*map(int, re.findall(r"Streaming (\d+) frames", caplog.text))]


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
def test_a_recipes_model(shared, streamed, recipe):
    network = nnkit.load(shared / "kaldi/recipes" / recipe / "model.raw")
    assert_as_whole(
        network, [FIVE_STEPS + 3, 9, FIVE_STEPS], 3 if "ivector" in network.names else 1
    )
    assert streamed() == [FIVE_STEPS + 3, FIVE_STEPS]


@pytest.mark.parametrize("bidirectional", [False, True])
def test_an_lstm_node(streamed, bidirectional):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    h = g.layer(nnkit.LSTM, g.input("input", 3), hidden_features=4, bidirectional=bidirectional)
    g.layer(L.Tanh, g.append(h, g.future(h, 2)), tags="output")
    assert_as_whole(g.build(), [FIVE_STEPS, LONGEST_WHOLE, LONGEST_WHOLE + 1], 2)
    assert streamed() == ([] if bidirectional else [FIVE_STEPS, LONGEST_WHOLE + 1])


def test_a_recurrence_beside_kaldi(kaldi, streamed, tmp_path):
    inputs = "Offset({}, -2), Offset({}, 3), IfDefined(Offset({}, 5)), IfDefined(Offset(c1, -3))"
    layers = f"Affine input-dim=13 output-dim=4 <Append({inputs})", "Tanh dim=4"
    (tmp_path / "config").write_text(chain(3, *layers))
    formats.save_kaldi(network := formats.read_definition(tmp_path / "config"), tmp_path / "model")
    data, whole = features(3, LONGEST_WHOLE + 1, 7), "--frames-per-chunk=10001"
    assert_kaldi_agrees(kaldi, tmp_path, network, tmp_path / "model", data, whole)
    assert streamed() == [LONGEST_WHOLE + 1]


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


def test_chunks_are_cut_only_as_they_are_needed():
    """All of them, with their context, would be 43 GB."""
    network, frames = around(lambda x: 1 / x), np.zeros((HOUR, 3), np.float32)
    chunking = inference.Chunking(frames_per_chunk=1, extra_left=10_000)
    tracemalloc.start()
    try:
        with pytest.raises(nnkit.InputError, match="output for utterance hour"):
            next(inference.compute(network, [("hour", frames)], chunking=chunking))
        # The output's matrix is as large as the input, and 100,000 frames are read ahead.
        assert tracemalloc.get_traced_memory()[1] < 3 * frames.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["ark", "ark,t"])
def test_blocks_are_written_as_one_matrix(streamed, tmp_path, form):
    nnkit.save(around(L.Tanh), tmp_path / "model")
    data = features(3, FIVE_STEPS, 7, LONGEST_WHOLE + 1)
    compute(tmp_path / "model", write_archive(tmp_path / "in", data), f"{form}:{tmp_path}/out")
    assert_close(archive(tmp_path / "out"), {key: np.tanh(x) for key, x in data.items()})
    assert streamed() == [FIVE_STEPS, LONGEST_WHOLE + 1]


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
