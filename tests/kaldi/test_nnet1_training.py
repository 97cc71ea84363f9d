"""nnet1's limits on training, beside live Kaldi, and the 2015 prototypes."""

import json

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import nnkit
from nnkit import formats, layers
from nnkit.formats.nnet1.flattening import flatten
from nnkit.functional import pack_kaldi
from nnkit.training import hybrid
from tests.helpers import assert_close, kaldi_arrays, noise
from tests.kaldi.helpers import assert_kaldi_agrees, features, write_archive
from tests.kaldi.nnet1_helpers import layout, records, run, run_kaldi, utterances, written
from tests.lstm import reference
from tests.training.helpers import Scores, configure, write_data

LSTM = "<LstmProjected> <InputDim> 4 <OutputDim> 4 <CellDim> 5 <ParamRange> 1 <GradClip> 0"
AFFINE = "<AffineTransform> <InputDim> 4 <OutputDim> 4 <ParamStddev> 1"
LIMITED = {
    "DiffClip": f"{LSTM} <DiffClip> 0.03",
    "CellDiffClip": f"{LSTM} <DiffClip> 0 <CellDiffClip> 0.1",
    "both": f"{LSTM} <DiffClip> 0.03 <CellDiffClip> 0.2",
    "recurrent": "<RecurrentComponent> <InputDim> 4 <OutputDim> 4 <ParamScale> 1 <DiffClip> 2.5",
    "MaxNorm": f"{AFFINE} <MaxNorm> 1.5",
    "convolution": "<ConvolutionalComponent> <InputDim> 4 <OutputDim> 4 <PatchDim> 2 "
    "<PatchStep> 2 <PatchStride> 4 <ParamStddev> 2 <MaxNorm> 1",
    "biases alone": f"{AFFINE} <LearnRateCoef> 0 <BiasLearnRateCoef> 0.5",
}


@pytest.mark.parametrize("case", LIMITED)
def test_an_update_is_kaldis(kaldi, tmp_path, case):
    text = f"{AFFINE}\n{LIMITED[case]}\n{AFFINE}\n<Softmax> <InputDim> 4 <OutputDim> 4\n"
    before, theirs, ours = (tmp_path / name for name in ("before", "theirs", "ours"))
    formats.save_kaldi(formats.read_definition(written(tmp_path / "proto", text), 1), before)
    frames = {key: noise(n, 12, 4) for n, key in enumerate("ab")}
    labels = {key: np.random.default_rng(n).integers(4, size=12) for n, key in enumerate("ab")}
    write_data(tmp_path, frames, labels)
    kaldi("ali-to-post", f"ark:{tmp_path}/ali.ark", f"ark:{tmp_path}/post")
    # Kaldi loses one utterance of its input.
    table = write_archive(tmp_path / "padded", frames | {"lost": noise(0, 1, 4)})
    options = "--use-gpu=no", "--num-streams=2", "--learn-rate=0.05", "--verbose=2"
    log = kaldi(
        "nnet-train-multistream-perutt", *options, table, f"ark:{tmp_path}/post", before, theirs
    )
    assert "[ 12 12 ]" in log

    settings = {"epochs": 1, "optimiser": "nnet1", "learning_rate": 0.05, "max_change": 0}
    config = configure(tmp_path, training=settings)
    formats.save_kaldi(hybrid.train(config, *hybrid.prepare(config, tmp_path, None, before)), ours)
    assert layout(records(ours)) == layout(records(theirs))
    start, found, expected = map(kaldi_arrays, (before, ours, theirs))
    assert_close([*map(np.subtract, found, start)], [*map(np.subtract, expected, start)], 1e-3)


@pytest.mark.parametrize("batch", [2, 24])
def test_both_loops_clip_alike_with_padding_and_two_directions(batch):
    def gradients(**options):
        sizes = {"projection": 3, "peepholes": True, "bidirectional": True, "init_scale": 1.0}
        lstm = nnkit.LSTM(4, 5, **sizes, **options, rngs=nnx.Rngs(0))
        x, lengths = noise(0, batch, 64, 4), np.linspace(5, 64, batch).astype(int)
        return nnx.grad(lambda lstm: (lstm(x, lengths)[0] * noise(1, batch, 64, 6)).sum())(lstm)

    clips = {"diff_clip": 0.05, "cell_diff_clip": 0.3}
    tuned = gradients(**clips)
    assert_close(tuned, gradients(**clips, custom_vjp=False), 1e-4)
    # A bias's gradient is the sum of its gate's derivatives.
    assert np.abs(tuned["cells"][1]["bias"][...]).max() <= 0.05 * batch * 64


@pytest.mark.slow
def test_a_wired_lstm_is_clipped_like_the_lstm(tmp_path):
    line = LIMITED["both"].replace("<GradClip> 0", "<GradClip> 0.5")
    network = formats.read_definition(written(tmp_path / "proto", f"{line}\n{AFFINE}"))
    # The wiring clips the output gate's derivative before it reaches the cell, and Kaldi after.
    network.layer("lstm1").cells[0].peepholes[...] *= 0
    write_data(tmp_path, {"a": noise(0, 60, 4)}, {"a": np.arange(60) // 40})
    settings = {"epochs": 1, "optimiser": "nnet1", "learning_rate": 0.05, "max_change": 0}
    config, x, outputs = configure(tmp_path, training=settings), utterances(4), []
    for each in network, network.expand_lstm():
        nnkit.save(each, tmp_path / "start")
        outputs += [
            run(
                hybrid.train(config, *hybrid.prepare(config, tmp_path, None, tmp_path / "start")), x
            )
        ]
    assert_close(*outputs, 1e-4)


def test_the_factors_of_a_matrix_are_not_held_to_its_max_norm(tmp_path):
    network = formats.read_definition(written(tmp_path / "proto", LIMITED["MaxNorm"]))
    small, report = network.factorise(rank=1)
    assert report.saved
    assert [each.settings.get("MaxNorm", 0) for each in flatten(small)] == [0, 0]


def test_a_file_of_0_4_0_gives_its_settings_to_the_layers(tmp_path):
    """That release had them only in the metadata."""
    lines = [LIMITED[case] for case in ("both", "recurrent", "MaxNorm")]
    network = formats.read_definition(written(tmp_path / "proto", "\n".join(lines)))
    path = tmp_path / "model.safetensors"
    nnkit.save(network, path)
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["nnkit"])
    kept = header["metadata"]["kaldi"]["components"]
    kept["lstm1"] |= {"DiffClip": 0.03, "CellDiffClip": 0.2}
    kept["recurrent2.affine"]["DiffClip"], kept["affine3"]["MaxNorm"] = 2.5, 1.5
    for component in header["components"]:
        layer = component["layer"]
        layer["type"] = layer["type"].removeprefix("Clipped")
        for settings in layer, *component["updates"].values():
            for name in "diff_clip", "cell_diff_clip", "max_norm":
                settings.pop(name, None)
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(path), path, {"nnkit": json.dumps(header)}
    )
    loaded = nnkit.load(path)
    assert layout(flatten(loaded)) == layout(flatten(network))
    assert loaded.metadata == network.metadata


@pytest.mark.optimised
def test_a_clipped_recurrence_is_written_as_nnet3(kaldi, tmp_path):
    network = formats.read_definition(written(tmp_path / "proto", LIMITED["recurrent"]))
    formats.save_kaldi(network.with_metadata(kaldi={}), tmp_path / "model", binary=False)
    assert "<ClippingThreshold> 2.5" in (tmp_path / "model").read_text()
    assert_kaldi_agrees(kaldi, tmp_path, network, tmp_path / "model", features(4, 6))


@pytest.mark.parametrize(("options", "scale"), [("", 0.02), ("<ParamScale> 0.5", 0.5)])
@pytest.mark.optimised
def test_the_2015_prototype_builds_the_2015_layer(kaldi, tmp_path, options, scale):
    line = f"<BLstmProjectedStreams> <InputDim> 4 <OutputDim> 7 <CellDim> 9 {options}"
    network = formats.read_definition(written(tmp_path / "proto", line))
    lstm, x = network.layer("output"), utterances(4)
    assert (lstm.spec.projection, lstm.options.diff_clip) == (7, None)
    assert 0.98 * scale < np.abs(pack_kaldi(lstm.weights)).max() <= scale
    expected, _ = reference.run(lstm.weights, x[0][None], [7], lstm.initial_state(1), "sum")
    assert_close(run(network, x)[0], expected[0], 1e-4)
    formats.save_kaldi(network, tmp_path / "model")
    assert records(tmp_path / "model")[0].settings["GradClip"] == 0
    assert_close(run_kaldi(kaldi, tmp_path / "model", x), run(network, x), 1e-4)


def test_the_old_marker_with_later_tokens_builds_todays_layer(tmp_path):
    line = "<BLstmProjectedStreams> <InputDim> 4 <OutputDim> 6 <CellDim> 9 <ParamRange> 0.1"
    lstm = formats.read_definition(written(tmp_path / "proto", line)).layer("output")
    assert isinstance(lstm, layers.LSTM)
    assert (lstm.spec.projection, lstm.spec.merge, lstm.options.diff_clip) == (3, "concat", 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.optimised
def test_the_defaults_train_a_blstm_at_a_rate_that_can_make_it_chaotic(tmp_path, shared, seed):
    """With no limit on its steps, seed 0 gives 11%. Kaldi gives 15% to 41%, by batch order."""
    data, scores = shared / "kaldi/fsdd_hybrid", Scores()
    config = configure(
        tmp_path,
        seed=seed,
        model={"feature_transform": str(data / "nnet1/feature_transform.nnet")},
        training={"epochs": 1, "batch_size": 10, "optimiser": "nnet1", "momentum": 0.9}
        | {"learning_rate": 4e-4},
    )
    prepared = hybrid.prepare(config, data / "train", None, data / "nnet1/init.nnet")
    hybrid.train(config, *prepared, scores)
    assert scores.training.accuracy > 0.36
