"""Training, model files and decoding, through the command line."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml
from flax import nnx

import nnkit
from nnkit import InputError, formats, training
from nnkit.data import Utterance, Vocabulary
from nnkit.recognition import Recogniser
from nnkit.transducer import LSTMPredictor
from tests.helpers import assert_close, noise, run
from tests.training.helpers import word_error_rate

STORED = Path(__file__).parent / "stored/transducer_version_1.safetensors"
CONFIG = {
    "task": "transducer",
    "features": {"sample_rate": 8000},
    "tokens": "pieces",
    "model": {"stack_frames": 4, "layers": 1, "hidden_features": 48},
    "predictor": {"features": 16, "dropout": 0.2},
    "joint": {"features": 48},
    "loss": {"prune": 3},
    "augment": {"stretch": 0.15, "gain_db": 3},
    "training": {"epochs": 50, "batch_size": 16, "learning_rate": 0.015},
}


def train(folder, name, config, *options):
    (folder / f"{name}.yaml").write_text(yaml.dump(config))
    assert run("train", folder / f"{name}.yaml", "--out", folder / name, *options) == 0
    return folder / name / "model.safetensors"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The synthetic words as pieces, with a bare boundary after each transcript."""
    folder = tmp_path_factory.mktemp("pieces") / "corpus"
    assert run("synthesise", folder) == 0
    for text in folder.glob("*/text"):
        text.write_text(text.read_text().replace(" ", " ▁").replace("\n", " _\n"), "utf-8")
    return folder


@pytest.fixture(scope="module")
def model(corpus):
    return train(corpus, "pruned", CONFIG, "--data", corpus / "train")


@pytest.mark.slow
@pytest.mark.parametrize("search", ["", "--beam 4 --mbr --length-normalise"])
@pytest.mark.optimised
def test_a_transducer_transcribes_held_out_audio(corpus, model, tmp_path, capsys, search):
    nbest = tmp_path / "n best.jsonl"
    assert run("decode", model, "--data", corpus / "test", "--nbest", nbest, *search.split()) == 0
    output, report = capsys.readouterr()
    truths = re.sub("▁| _", "", (corpus / "test/text").read_text("utf-8")).splitlines()
    assert sum(map(str.__eq__, output.splitlines(), truths)) >= 90
    assert word_error_rate(report) <= 3
    assert f"/ {sum(len(line.split()) - 1 for line in truths)}," in report
    lines = [json.loads(line) for line in nbest.read_text("utf-8").splitlines()]
    assert [line["key"] for line in lines] == [truth.split()[0] for truth in truths]
    for entries in (line["hypotheses"] for line in lines):
        assert len(entries) == (4 if search else 1)
        assert sum(each["posterior"] for each in entries) == pytest.approx(1, abs=1e-5)
        assert entries[0]["seconds"] == sorted(entries[0]["seconds"])
    assert 0.5 < max(max(line["hypotheses"][0]["seconds"]) for line in lines) < 5


@pytest.mark.slow
@pytest.mark.optimised
def test_minimum_risk_training_lowers_the_expected_risk(corpus, model, capsys):
    config = {"task": "transducer", "mbr": {"beam": 4, "posterior_scale": 0.5, "rnnt_weight": 0}}
    config["training"] = {"epochs": 4, "learning_rate": 0.002}
    sets = "--data", corpus / "dev", "--valid", corpus / "dev"
    train(corpus, "mbr", config, "--init", model, *sets)
    risks = [float(each) for each in re.findall(r"risk ([\d.]+)", capsys.readouterr().err)]
    assert len(risks) == 5
    assert risks[-1] < 0.8 * risks[0]


@pytest.mark.slow
def test_a_network_can_be_the_encoder(corpus, capsys):
    g = nnkit.Builder()
    g.layer(nnkit.layers.Affine(23, 7, rngs=nnx.Rngs(0)), g.input("in", 23), tags="output")
    nnkit.save(g.build(subsampling=8), corpus / "encoder")
    config = CONFIG | {"loss": {}, "predictor": {"kind": "stateless"}, "training": {"epochs": 1}}
    path = train(corpus, "own", config, "--init", corpus / "encoder", "--data", corpus / "dev")
    recogniser = formats.load_recogniser(path)
    assert (recogniser.model.joint.encoder_features, recogniser.step_seconds) == (7, 0.08)


def test_a_version_1_file_gives_the_outputs_it_always_did(tmp_path):
    expected = json.loads(STORED.with_suffix(".json").read_text())
    formats.save_recogniser(formats.load_recogniser(STORED), tmp_path / "again")
    for path in STORED, tmp_path / "again":
        recogniser, features = formats.load_recogniser(path), np.float32(expected["features"])
        losses = recogniser.model.pruned_loss(features[None], None, [[1, 2, 1]], None, width=2)
        assert_close(np.concatenate(losses[:2]), np.array(expected["losses"]))
        (entries,) = recogniser.search([features], 3)
        assert [list(each.tokens) for each in entries] == expected["tokens"]
    recogniser.model.train()
    assert np.isfinite(recogniser.model.loss(features[None], None, [[1]], None)).all()


def test_the_other_commands_know_a_transducer(tmp_path, capsys):
    assert run("info", STORED) == 0
    assert "joint: features 4, activation relu, rank 2" in capsys.readouterr().out
    assert run("convert", STORED, tmp_path / "out", "--to", "kaldi") == 1
    assert "holds a transducer" in capsys.readouterr().err
    assert run("decode", STORED, "--data", tmp_path, "--mbr") == 1
    assert "pass --beam" in capsys.readouterr().err
    (tmp_path / "ctc.yaml").write_text("seed: 0")
    arguments = "--init", STORED, "--data", tmp_path, "--out", tmp_path / "o"
    assert run("train", tmp_path / "ctc.yaml", *arguments) == 1
    assert "the config needs 'task: transducer'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda h, t: t.pop("joint.bias"), "'joint.bias' is missing"),
        (lambda h, t: t.pop("encoder/centred/bias"), "'centred/bias' is missing"),
        (lambda h, t: h["architecture"]["joint"].update(rank=9999), "has shape .*expected"),
        (lambda h, t: h["features"].update(mel_bins=4), "needs one input of 4"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    with safetensors.safe_open(STORED, "numpy") as file:
        header, tensors = json.loads(file.metadata()["nnkit"]), file.get_tensors()
    damage(header, tensors)
    safetensors.numpy.save_file(tensors, tmp_path / "m", {"nnkit": json.dumps(header)})
    with pytest.raises(InputError, match=f"m: .*{message}"):
        formats.load_recogniser(tmp_path / "m")


def test_a_model_that_would_come_back_changed_is_not_saved(tmp_path):
    recogniser = formats.load_recogniser(STORED)
    recogniser.model.predictor = LSTMPredictor(3, 3, cell_clip=0.1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="holds only what a config can build"):
        formats.save_recogniser(recogniser, tmp_path / "m")
    other = Vocabulary(unit="words", tokens=("a",))
    with pytest.raises(ValueError, match="The model has 3 tokens"):
        Recogniser(recogniser.features, other, recogniser.model)


@pytest.mark.parametrize("label", [0, 3])
def test_a_corpus_has_only_labels(label):
    vocabulary = Vocabulary(unit="words", tokens=("a", "b"))
    with pytest.raises(InputError, match=f"u1 has the token id {label}"):
        training.Corpus([Utterance("u1", Path())], [noise(0, 4, 2)], [[1, label]], vocabulary)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mbr: {rnnt_weight: 1}", "mbr: beam is missing"),
        ("mbr: {beam: 4}\nloss: {prune: 5}", "leave out loss.prune"),
        ("predictor: {context: 3}", "context cannot be set when kind is lstm"),
        ("joint: {feature: 3}", "did you mean 'features'"),
    ],
)
def test_a_fault_in_a_config_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(f"task: transducer\n{text}")
    with pytest.raises(InputError, match=message):
        training.read_config(tmp_path / "c.yaml")


def test_nbest_does_not_replace_a_recording(tmp_path, capsys):
    (tmp_path / "a.wav").write_bytes(b"RIFF")
    assert run("decode", STORED, "--nbest", tmp_path / "a.wav", tmp_path / "b.wav") == 1
    assert "--nbest names a file to write" in capsys.readouterr().err
    assert (tmp_path / "a.wav").read_bytes() == b"RIFF"
