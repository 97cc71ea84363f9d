import shutil

import numpy as np

from tests.decoding import models
from tests.helpers import run_examples


def test_the_data_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("docs/data.md")
    np.testing.assert_array_equal(names["frames"], names["same_frames"], strict=True)
    assert [*map(len, names["shortest"])] == sorted(map(len, names["store"]))[:10]


def test_the_decoding_page(model_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_files["ctc"], "model.safetensors")
    models.record("a.wav", 0, 0.6), models.record("b.flac", 1, 0.55)
    names = run_examples("docs/decoding.md")
    assert names["transcript"].utterance.key == "b.flac"
    assert names["streamed_words"] == names["words"] != ()
