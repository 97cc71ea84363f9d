"""Whole runs, from audio files to transcripts."""

import re
import shutil

import numpy as np
import pytest
import soundfile
import yaml
from flax import nnx

import nnkit
from nnkit import InputError, training
from nnkit.data import synthesise_corpus
from nnkit.training.tasks import DEMO_CONFIG
from tests.conftest import ROOT
from tests.helpers import assert_close, run, run_examples
from tests.training.helpers import word_error_rate

DEMO = DEMO_CONFIG


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("with space") / "corpus"
    assert run("synthesise", directory) == 0
    return directory


@pytest.fixture(scope="module")
def model(corpus):
    assert run("train", DEMO, "--data", corpus / "train", "--out", corpus.parent / "out") == 0
    return corpus.parent / "out/model.safetensors"


@pytest.fixture
def data(corpus, tmp_path):
    return shutil.copytree(corpus / "dev", tmp_path / "data")


def add_utterance(data, samples, words, rate=8000):
    soundfile.write(data / "extra.wav", samples, rate)
    for name, value in (("wav.scp", data / "extra.wav"), ("text", words)):
        (data / name).write_text((data / name).read_text() + f"extra {value}\n")


@pytest.mark.parametrize("search", [[], ["--beam", 4]], ids=str)
@pytest.mark.optimised
def test_the_demo_transcribes_held_out_audio_in_order(corpus, model, capsys, search):
    assert run("decode", model, "--data", corpus / "test", *search) == 0
    output, report = capsys.readouterr()
    pairs = list(
        zip(output.splitlines(), (corpus / "test/text").read_text().splitlines(), strict=True)
    )
    assert all(ours.split()[0] == truth.split()[0] for ours, truth in pairs)
    assert sum(ours == truth for ours, truth in pairs) >= 95
    assert word_error_rate(report) <= 2


@pytest.mark.optimised
def test_decoding_needs_no_transcripts_and_takes_a_mere_click(model, data, capsys):
    add_utterance(data, np.zeros(10), "")
    (data / "text").unlink()
    assert run("decode", model, "--data", data) == 0
    output, report = capsys.readouterr()
    assert output.endswith("\nextra\n")
    assert report == ""


@pytest.mark.optimised
def test_an_existing_model_is_not_overwritten(corpus, model, capsys):
    before = model.read_bytes()
    assert run("train", DEMO, "--data", corpus / "dev", "--out", model.parent) == 1
    assert "already exists" in capsys.readouterr().err
    assert model.read_bytes() == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda d: add_utterance(d, np.zeros(9000), "ai", 16000),
            "extra: .*16000 Hz, expected 8000",
        ),
        (lambda d: add_utterance(d, np.zeros(500), "ai ai"), "extra has 4 frames, too few"),
        (lambda d: (d / "wav.scp").unlink(), "wav.scp: No such file"),
    ],
)
@pytest.mark.parametrize("role", ["--data", "--valid"])
def test_bad_data_is_named_before_training(corpus, data, tmp_path, capsys, spoil, message, role):
    spoil(data)
    sets = {"--data": corpus / "dev", "--valid": corpus / "dev", role: data}
    assert run("train", DEMO, *(f"{k}={v}" for k, v in sets.items()), "--out", tmp_path / "o") == 1
    assert re.fullmatch(f"nnkit: error: .*{message}.*\n", capsys.readouterr().err)
    # Any features that were computed are kept, but the directory is not claimed.
    assert {path.name for path in tmp_path.glob("o/*")} <= {"nnkit-resume", ".nnkit.lock"}


def test_an_unusable_output_directory_is_named_before_training(data, capsys):
    assert run("train", DEMO, "--data", data, "--out", data / "text") == 1
    assert re.fullmatch("nnkit: error: .*text: cannot hold the model.*\n", capsys.readouterr().err)


def tiny(**settings):
    """Its frames are few enough for one bucket, and so one compilation."""
    model = {"hidden_features": 4, "layers": 1, "bidirectional": False, "zoneout": 0.2}
    values = {
        "features": {"sample_rate": 8000, "frame_shift_ms": 25},
        "tokens": "words",
        "model": model,
        "augment": {"masks": 1},
    }
    return values | {"training": {"epochs": 2, **settings}}


@pytest.mark.slow
def test_progress_and_validation_with_unknown_tokens(corpus, data, tmp_path, capsys, caplog):
    add_utterance(data, np.zeros(4000), "xyz")
    config = tmp_path / "config.yaml"
    config.write_text(
        yaml.dump(tiny() | {"data": {"train": str(corpus / "dev"), "valid": str(data)}})
    )
    assert run("train", config, "--out", tmp_path) == 0
    line = r"epoch 2/2  loss [\d.]+  [\d,]+ frames/s  valid loss \d\d?\.\d+  WER [\d.]+%"
    assert re.search(line, capsys.readouterr().err)
    assert "1 transcripts have tokens that no training transcript has" in caplog.text


@pytest.mark.slow
def test_a_seed_fixes_the_model_and_divergence_stops_the_run(data):
    def train(**settings):
        config = training.Config.parse(tiny(**settings), "test")
        return nnx.state(
            training.train(config, *training.load_corpora(config, data)).model, nnx.Param
        )

    first = train()
    assert_close(train(), first, 0)
    with pytest.raises(InputError, match="diverged in epoch"):
        train(learning_rate=1e30, epochs=1, batch_size=64)


@pytest.mark.slow
def test_the_synthetic_corpus_follows_its_seed_and_overwrites_nothing(corpus, tmp_path):
    synthesise_corpus(tmp_path / "again")
    for name in ("test/text", "wav/synthetic7_test_099.wav"):
        assert (tmp_path / "again" / name).read_bytes() == (corpus / name).read_bytes()
    with pytest.raises(InputError, match="already exists"):
        synthesise_corpus(tmp_path)


@pytest.mark.slow
@pytest.mark.optimised
def test_it_learns_real_speech(shared, tmp_path, capsys, monkeypatch):
    """A short run of the demo's model; `configs/digits.yaml` takes minutes."""
    monkeypatch.chdir(ROOT)
    # Over six seeds these give 0% to 1.1%. At the demo's own rate it is 1% to 7%, by rounding.
    settings = "training.learning_rate=0.004", "augment.trim_frames=5", "augment.gain_db=4.5"
    options = [f"--set={each}" for each in settings]
    assert run("train", DEMO, *options, "--data", shared / "fsdd/train", "--out", tmp_path) == 0
    assert run("decode", tmp_path / "model.safetensors", "--data", shared / "fsdd/dev") == 0
    assert word_error_rate(capsys.readouterr().err) <= 6


@pytest.mark.slow
@pytest.mark.optimised
def test_factorising_and_fine_tuning(corpus, model, tmp_path, capsys):
    small, config = tmp_path / "small", tmp_path / "tune.yaml"
    config.write_text("training: {epochs: 3, batch_size: 16}")
    assert run("factorise", model, small, "--rank", 12) == 0
    network = nnkit.load(small).insert("lstm", "norm", nnkit.layers.BatchNorm)
    nnkit.save(network.set_learning_rate_multiplier(0, "lstm"), small)
    assert run("train", config, "--init", small, "--data", corpus / "train", "--out", tmp_path) == 0
    tuned = nnkit.load(tmp_path / "model.safetensors")
    assert_close(tuned.parameters_of("lstm"), network.parameters_of("lstm"), 0)
    assert not np.allclose(tuned.layer("logits").kernel[...], network.layer("logits").kernel[...])
    assert tuned.layer("norm").count[...] > 1000
    assert tuned.layer("output").repair.summary()["frames"] > 0
    capsys.readouterr()
    assert run("decode", tmp_path / "model.safetensors", "--data", corpus / "test") == 0
    assert "WER" in capsys.readouterr().err


@pytest.mark.slow
def test_the_training_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_examples("docs/training.md")["words"]) == 1
    assert nnkit.formats.load_recogniser("exp/best.safetensors").vocabulary.size == 9
