"""Frame-level training, on small tables that the tests write, and the recipes in Kaldi."""

import re

import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import nnkit
from nnkit import InputError, formats, layers, tables, training
from nnkit.training import hybrid
from nnkit.training.tasks import TASKS
from nnkit.training.tasks.kaldi.dropout import parse_schedules
from tests.conftest import ROOT
from tests.helpers import assert_close, noise, run
from tests.training.helpers import (
    FEATURES,
    IVECTORS,
    LABELS,
    LENGTHS,
    SOFTMAX,
    change,
    configure,
    feedforward_network,
    fit,
    rows,
    weights,
    write_data,
)


def recurrent_network():
    """It looks three frames ahead, and takes an i-vector."""
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    ivector, x = g.input("ivector", 2, per_sequence=True), g.input("input", 3)
    joined = g.append(g.offset(x, -1), g.offset(x, 1), ivector, g.if_defined(g.offset("h", -1)))
    g["h"] = g.layer(layers.Tanh, g.layer(layers.Affine, joined, out_features=6))
    logits = g.layer(layers.Affine, "h", out_features=4)
    g.offset(g.layer(layers.LogSoftmax, logits), 2, name="output", tags="output")
    return g.build()


def test_the_command_takes_nnet1s_steps_on_normalised_features(folder, capsys):
    rates, model = [0.02, 0.01], {"definition": "net.proto", "normalise": True}
    settings = {"epochs": 2, "optimiser": "nnet1", "momentum": 0.5, "learning_rate": rates}
    configure(folder, model=model, training=settings)
    assert run("train", folder / "c.yaml", "--data", folder, "--out", folder / "out") == 0

    x, labels = np.concatenate([*FEATURES.values()]), np.concatenate([*LABELS.values()])
    x = np.column_stack([(x - x.mean(0)) / x.std(0), np.ones(len(x))])
    start = weights(formats.read_definition(folder / "net.proto", 0))
    matrix, buffer = np.column_stack([start["affine1.kernel"], start["affine1.bias"]]), 0
    for rate in rates:
        log_probs = log_softmax(x @ matrix.T, axis=1)
        buffer = 0.5 * buffer + (np.exp(log_probs) - np.eye(5)[labels]).T @ x
        matrix = matrix - rate * buffer * [1, 1, 1, 0.1]
    trained = nnkit.load(folder / "out/model.safetensors")
    assert_close(weights(trained), [matrix[:, 3], matrix[:, :3]])
    posteriors = trained(FEATURES["a"][None]).outputs["output"][0]
    assert_close(np.log(posteriors), log_softmax(x[:11] @ matrix.T, axis=1))
    loss, right = -log_probs[range(len(x)), labels].mean(), (log_probs.argmax(1) == labels).mean()
    assert re.search(f"2/2  loss {loss:.4f} .* accuracy {right:.2%}", capsys.readouterr().err)

    counts = np.array([(labels == pdf).sum() + 0.5 for pdf in range(5)])
    assert_close(np.array(trained.metadata["kaldi"]["priors"]), counts / counts.sum())
    assert [*map(float, (folder / "out/pdf.counts").read_text().split()[1:-1])] == [*counts]


def test_gradclip_bounds_only_its_own_component(folder):
    lstm = "<LstmProjected> <InputDim> 3 <OutputDim> 3 <CellDim> 4 <ParamRange> 1 <GradClip> 0.01"
    (folder / "net.proto").write_text(lstm + SOFTMAX)
    start, end, _ = fit(
        folder, model={"definition": "net.proto"}, optimiser="nnet1", learning_rate=1
    )
    largest = {name: np.abs(step).max() for name, step in change(start, end).items()}
    assert max(v for name, v in largest.items() if "lstm" in name) == pytest.approx(0.01, rel=1e-3)
    assert largest["affine2.kernel"] > 0.1


@pytest.mark.slow
def test_streams_with_long_chunks_make_the_update_of_whole_utterances(folder):
    start, whole, _ = fit(folder, recurrent_network(), learning_rate=0.05)
    _, streamed, _ = fit(folder, recurrent_network(), learning_rate=0.05, chunk_frames=11)
    assert_close(change(start, streamed), change(start, whole), 1e-4)
    assert all(step.any() for step in change(start, whole).values())


@pytest.mark.parametrize("subsampling", [1, 3])
def test_short_chunks_score_each_frame_against_its_own_label(folder, subsampling):
    network, settings = recurrent_network(), {"batch_size": 3, "chunk_frames": 2}
    model = {"subsampling": subsampling}
    *_, scores = fit(folder, network, folder, model, learning_rate=1e-12, **settings)
    inputs = {"input": np.zeros((4, 11, 3)), "ivector": np.stack([*IVECTORS.values()])}
    for row, frames in zip(inputs["input"], FEATURES.values(), strict=True):
        row[: len(frames)] = frames
    outputs = np.asarray(network(inputs, [*LENGTHS.values()]).outputs["output"])
    pairs = [
        (outputs[row, time], labels[time])
        for row, labels in enumerate(LABELS.values())
        for time in range(0, len(labels), subsampling)
    ]
    expected = np.mean([(-frame[label], frame.argmax() == label) for frame, label in pairs], axis=0)
    assert scores.training == pytest.approx(tuple(expected), rel=1e-5)
    assert scores.validation == pytest.approx(tuple(expected), rel=1e-5)


@pytest.mark.parametrize("freeze", [{"freeze_hidden": True}, {"freeze": ["hid*", "norm"]}])
def test_a_new_output_layer_is_trained_and_frozen_layers_are_not(folder, freeze):
    network = feedforward_network()
    model = {"replace_output": True, "pdfs": 4} | freeze
    _, trained, _ = fit(folder, network, model=model, epochs=4, batch_size=1)
    for name in ("hidden", "norm"):
        assert_close(nnx.state(trained.layer(name)), nnx.state(network.layer(name)), 0)
    assert trained.width("output") == 4
    assert weights(trained)["logits.kernel"].all()
    assert trained.layer("hidden").update == network.layer("hidden").update
    assert trained.metadata["kaldi"].keys() == {"other", "priors"}


def test_an_output_layer_of_the_same_size_keeps_the_transition_model(folder):
    nnkit.save(feedforward_network(), folder / "start.safetensors")
    config = configure(folder, model={"replace_output": True, "pdfs": 7}, data={"hold_out": 0.25})
    network, corpus, held = hybrid.prepare(config, folder, initial=folder / "start.safetensors")
    assert network.metadata["kaldi"]["transition_model"] == "of 7 pdfs"
    assert not weights(network)["logits.kernel"].any()
    assert len(held.examples) == 1
    assert sorted(each.key for each in corpus.examples + held.examples) == [*LENGTHS]


@pytest.mark.slow
def test_a_dropout_schedule_takes_effect_without_recompiling(folder, monkeypatch):
    traces = []

    class Counted(TASKS["hybrid"]):
        def loss(self, *arguments):
            traces.append(1)
            return super().loss(*arguments)

    monkeypatch.setitem(TASKS, "hybrid", Counted)
    settings = {"epochs": 3, "learning_rate": 1e-12}
    *_, plain = fit(folder, feedforward_network(), **settings)
    unscheduled = len(traces)
    _, trained, dropped = fit(folder, feedforward_network(), dropout="drop*=0,0.9,0.25", **settings)
    assert len(traces) == 2 * unscheduled > 0
    assert abs(dropped.training.loss - plain.training.loss) > 0.01
    nnkit.save(trained, folder / "end.safetensors")
    assert nnkit.load(folder / "end.safetensors").layer("dropout").proportion == 0.25


def test_schedules(folder):
    (everything, first), (pattern, second) = parse_schedules("0,0@0.2,0.5@0.5,0 lstm*=0.1,0.3,0")
    assert (everything, pattern) == ("*", "lstm*")
    assert [*map(first, (0.1, 0.35, 0.5, 0.9))] == pytest.approx([0, 0.25, 0.5, 0.1])
    assert [*map(second, (0, 0.25, 1))] == pytest.approx([0.1, 0.2, 0])
    config = configure(folder, training={"learning_rate": 8, "final_learning_rate": 1})
    assert config.training.rates([1, 3]) == pytest.approx([8, 4, 2, 1])


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"labels": LABELS | {"c": LABELS["c"][:-1]}}, "c has 7 frames but 6 labels"),
        ({"labels": LABELS | {"b": [0, 4, 0, 0]}}, "b has pdf id 4, expected 0 to 3"),
        ({"labels": {"z": [0]}}, "no utterance has both"),
        ({"features": {"a": noise(0, 11, 5)}}, "a has 5 features; the model takes 3"),
        ({"ivectors": IVECTORS | {"d": noise(0, 3)}}, "d needs an i-vector of 2"),
    ],
)
def test_faulty_data_is_named(folder, tables, message):
    write_data(folder, **tables)
    with pytest.raises(InputError, match=message):
        fit(folder, recurrent_network())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chunk_frames": 5}, "needs a one-directional model"),
        ({"dropout": "0,0.1"}, "no dropout component matches"),
        ({"dropout": "0,0.1,0.2,0"}, "with @ on the inner ones"),
        ({"dropout": "0,0.1@0.6,0.2@0.5,0"}, "rise from 0 to 1"),
        ({"learning_rate": [1, 2]}, "has 2 rates, expected 1"),
        ({"model": {"definition": "net.proto", "freeze": ["x*"]}}, "no layer matches 'x"),
        ({"model": {}}, "No model"),
    ],
)
def test_faulty_settings_are_named(folder, settings, message):
    blstm = "<BlstmProjected> <InputDim> 3 <OutputDim> 4 <CellDim> 2"
    (folder / "net.proto").write_text(blstm)
    with pytest.raises(InputError, match=message):
        fit(folder, **{"model": {"definition": "net.proto"}} | settings)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["x"], ["a", "b"], "expected one, or one named 'output'"),
        (["x", "y"], ["a"], "one of frames"),
    ],
)
def test_a_network_with_no_clear_input_or_output_is_refused(folder, inputs, outputs, message):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    x = g.append(*(g.input(name, 3) for name in inputs))
    for name in outputs:
        g.layer(layers.Affine, x, out_features=4, name=name, tags="output")
    with pytest.raises(InputError, match=message):
        fit(folder, g.build())


def test_too_many_updates_are_refused(folder):
    many = {f"u{n}": FEATURES["b"] for n in range(21)}
    write_data(folder, many, dict.fromkeys(many, LABELS["b"]))
    with pytest.raises(InputError, match="makes 21,000,000 updates, and the limit is 20,000,000"):
        fit(folder, model={"definition": "net.proto"}, epochs=1_000_000, batch_size=1)


def test_a_loss_that_is_not_finite_stops_training(folder):
    write_data(folder, {key: np.full_like(frames, 3e38) for key, frames in FEATURES.items()})
    with pytest.raises(InputError, match="diverged in epoch 1"):
        fit(folder, model={"definition": "net.proto"})


@pytest.mark.optimised
def test_kaldis_files_are_taken_in(tmp_path, shared):
    data = shared / "kaldi/fsdd_hybrid"
    model = {
        "init": str(data / "nnet1/final.nnet"),
        "feature_transform": str(data / "nnet1/feature_transform.nnet"),
        "transition_model": str(data / "gmm/final.mdl"),
    }
    network, *_ = hybrid.prepare(configure(tmp_path, model=model), data / "test")
    key, expected = next(iter(tables.read_table(f"ark:{data}/test5/nnet1_post.ark")))
    frames = nnkit.data.read_feature_table(data / "test5")[key]
    assert_close(network(frames[None]).outputs["output"][0], expected, 1e-4)
    stored = formats.load(data / "nnet3/final.mdl").metadata["kaldi"]["transition_model"]
    assert network.metadata["kaldi"]["transition_model"] == stored
    with pytest.raises(InputError, match="has 62 pdfs, but the model has 70 outputs"):
        hybrid.prepare(
            configure(tmp_path, model=model | {"replace_output": True, "pdfs": 70}), data / "test"
        )


@pytest.mark.accuracy
@pytest.mark.parametrize(("recipe", "kaldis_accuracy"), [("blstm", 0.824), ("tdnn_lstm", 0.848)])
@pytest.mark.optimised
def test_kaldi_decodes_the_recipes_models(tmp_path, kaldi, shared, recipe, kaldis_accuracy):
    data, config = shared / "kaldi/fsdd_hybrid", ROOT / f"configs/hybrid/{recipe}.yaml"
    assert run("train", config, "--data", data / "train", "--out", tmp_path) == 0
    model, counts = tmp_path / "final", tmp_path / "pdf.counts"
    assert run("convert", tmp_path / "model.safetensors", model, "--to", "kaldi") == 0
    program = ["nnet-forward", "--apply-log=true"]
    if recipe == "tdnn_lstm":
        program = ["nnet3-compute", "--use-gpu=no", "--frames-per-chunk=1000"]
    kaldi(*program, model, f"ark:{data}/test/feats.ark", f"ark:{tmp_path}/post.ark")

    log_posteriors = dict(tables.read_table(f"ark:{tmp_path}/post.ark"))
    alignments = nnkit.data.read_alignments(data / "test")
    right = np.concatenate(
        [log_posteriors[key].argmax(1) == ids for key, ids in alignments.items()]
    )
    assert right.mean() >= kaldis_accuracy

    frequencies = np.array(counts.read_text().split()[1:-1], float)
    with tables.open_table(f"ark:{tmp_path}/loglik.ark") as table:
        for key, frames in log_posteriors.items():
            table.write(key, frames - np.log(frequencies / frequencies.sum())[None])
    kaldi(
        "latgen-faster-mapped",
        *("--acoustic-scale=0.1", "--beam=16", data / "gmm/final.mdl", data / "graph/HCLG.fst"),
        *(f"ark:{tmp_path}/loglik.ark", f"ark:{tmp_path}/lat.ark", f"ark,t:{tmp_path}/hyp.int"),
    )
    words = {number: word for word, number in rows(data / "graph/words.txt")}
    decoded = {key: [words[each] for each in ids] for key, *ids in rows(tmp_path / "hyp.int")}
    pairs = [(reference, decoded[key]) for key, *reference in rows(data / "test/text")]
    assert training.word_errors(*zip(*pairs, strict=True)).rate <= 0.01
