import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from nnkit import InputError, files
from nnkit.ctc import CTCModel, ModelConfig, Recogniser
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.formats import load_recogniser, save_recogniser
from tests.helpers import assert_close, noise

STORED = Path(__file__).parent / "stored"
X = noise(0, 2, 9, 3)


def small_recogniser():
    config = ModelConfig(
        hidden_features=3, projection=2, peepholes=True, layer_norm=True, dropout=0.3, zoneout=0.1
    )
    model = CTCModel(config, 3, 4, rngs=nnx.Rngs(0))
    model.fit_normalisation([2 + 3 * X[0]])
    features = FeatureConfig(kind="mfcc", cepstra=3, sample_rate=8000)
    return Recogniser(features, Vocabulary(unit="characters", tokens=(" ", "é", "1")), model)


def test_a_round_trip_keeps_everything_and_can_train_on(tmp_path):
    original = small_recogniser()
    save_recogniser(original, tmp_path / "m")
    loaded = load_recogniser(tmp_path / "m")
    assert (loaded.features, loaded.vocabulary) == (original.features, original.vocabulary)
    original.model.eval()
    assert_close(loaded.model(X, [9, 4]), original.model(X, [9, 4]), 0)
    loaded.model.train()
    assert not np.allclose(loaded.model(X, [9, 4])[0], original.model(X, [9, 4])[0])


def test_a_version_1_file_gives_the_outputs_it_always_did():
    recogniser = load_recogniser(STORED / "ctc_version_1.safetensors")
    expected = json.loads((STORED / "ctc_version_1.json").read_text())
    log_probs, _ = recogniser.model(np.float32([expected["features"]]), [9])
    assert_close(log_probs[0], np.array(expected["log_probs"]))
    assert recogniser.vocabulary.tokens == (" ", "é", "1")
    assert (recogniser.features.kind, recogniser.features.sample_rate) == ("mfcc", 8000)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda h, t: h.update(version=2), "has format version 2.*upgrade nnkit"),
        (lambda h, t: h.update(kind="other"), "holds a 'other' model"),
        (lambda h, t: h.clear(), "no nnkit description"),
        (lambda h, t: h.pop("vocabulary"), "vocabulary is missing"),
        (lambda h, t: h["model"].update(hidden_features=16000), "has shape .*expected"),
        (lambda h, t: t.pop("output.bias"), "'output.bias' is missing"),
        (lambda h, t: t.update(extra=np.ones(1)), "'extra' is not part of the model"),
        (lambda h, t: t.update(feature_mean=np.full(3, np.nan)), "'feature_mean' has .*NaN"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    with safetensors.safe_open(STORED / "ctc_version_1.safetensors", "numpy") as file:
        header, tensors = json.loads(file.metadata()["nnkit"]), file.get_tensors()
    damage(header, tensors)
    safetensors.numpy.save_file(tensors, tmp_path / "m", {"nnkit": json.dumps(header)})
    with pytest.raises(InputError, match=f"m: .*{message}"):
        load_recogniser(tmp_path / "m")


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file_is_named(tmp_path, kept):
    (tmp_path / "m").write_bytes((STORED / "ctc_version_1.safetensors").read_bytes()[:kept])
    with pytest.raises(InputError, match="m: not an nnkit model, or a damaged one"):
        load_recogniser(tmp_path / "m")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "m").write_text("old")
    monkeypatch.setattr(files.os, "fsync", full_disk)
    with pytest.raises(InputError, match="m: cannot be written: No space left"):
        save_recogniser(small_recogniser(), tmp_path / "m")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
