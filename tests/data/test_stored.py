"""Directories with stored features, statistics and alignments, or with commands."""

import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nnkit import data
from nnkit._core.errors import InputError
from nnkit.data import CmvnConfig, FeatureConfig, read_alignments, read_feature_table
from nnkit.tables import read_table
from tests.helpers import run
from tests.tables.samples import write

FRAMES = dict(zip("cab", np.random.default_rng(0).normal(5, 3, (3, 20, 4)), strict=True))
MEANS = CmvnConfig(means=True)


def store(directory, name, table):
    write(f"ark,scp:{directory}/{name}.ark,{directory}/{name}.scp", table)


@pytest.fixture
def directory(tmp_path):
    store(tmp_path, "feats", FRAMES)
    (tmp_path / "utt2spk").write_text("a ann\nb ann\nc bo\n")
    (tmp_path / "text").write_text("a yes\nb no\nc yes\n")
    return tmp_path


def test_a_recipe_directory_is_read_from_anywhere(shared):
    directory = shared / "kaldi" / "fsdd_hybrid" / "test"
    features, alignments = read_feature_table(directory), read_alignments(directory)
    assert sum(map(len, features.values())) == 12326
    assert all(frames.shape == (len(alignments[key]), 23) for key, frames in features.items())


@pytest.mark.parametrize(("variances", "per_speaker"), [(False, True), (True, True), (True, False)])
def test_cmvn_matches_kaldi(kaldi, directory, variances, per_speaker):
    (directory / "spk2utt").write_text("ann a b\nbo c\n")
    by, back = (
        [f"--{name}=ark:{directory}/{name}"] * per_speaker for name in ("spk2utt", "utt2spk")
    )
    feats, out = f"scp:{directory}/feats.scp", f"ark:{directory}/out.ark"
    kaldi("compute-cmvn-stats", *by, feats, f"ark,scp:{directory}/stats,{directory}/cmvn.scp")
    norm_vars = f"--norm-vars={str(variances).lower()}"
    kaldi("apply-cmvn", *back, norm_vars, f"scp:{directory}/cmvn.scp", feats, out)
    config = CmvnConfig(means=True, variances=variances, per_speaker=per_speaker)
    found = read_feature_table(directory, config)
    assert list(found) == list(FRAMES)
    for key, expected in read_table(out):
        np.testing.assert_allclose(found[key], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("feats", FRAMES | {"b": np.ones((2, 3))}, "b has dimension 3, but c has 4"),
        ("feats", FRAMES | {"b": np.full((2, 4), 1e99)}, "b has values that are NaN or infinite"),
        ("feats", {}, "has no frames"),
        ("feats", FRAMES, "has none of cmvn.scp"),
        ("cmvn", {"ann": np.ones((2, 5))}, "no statistics for bo, the speaker of c"),
        ("cmvn", {"bo": np.ones((2, 4))}, "for c have shape (2, 4), expected (2, 5)"),
        ("cmvn", {"bo": np.zeros((2, 5))}, "the count is 0"),
    ],
)
def test_faults_name_the_utterance(directory, name, table, message):
    store(directory, name, table)
    with pytest.raises(InputError, match=re.escape(message)):
        read_feature_table(directory, MEANS)


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_scripts_and_speakers_with_other_line_ends(directory, line_end):
    store(directory, "cmvn", {"ann": np.ones((2, 5)), "bo": np.arange(10.0).reshape(2, 5)})
    expected = read_feature_table(directory, MEANS)
    for path in (directory / name for name in ("feats.scp", "cmvn.scp", "utt2spk")):
        path.write_bytes(path.read_bytes().replace(b"\n", line_end))
    np.testing.assert_equal(read_feature_table(directory, MEANS), expected)


@pytest.mark.parametrize(("text", "message"), [("a 1\na 2\n", "repeated"), ("a -1\n", "negative")])
def test_bad_alignments(tmp_path, text, message):
    (tmp_path / "ali.ark").write_text(text)
    with pytest.raises(InputError, match=f"ali.ark: a .*{message}"):
        read_alignments(tmp_path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kind": "table"}, "dimension is missing"),
        ({"kind": "table", "dimension": 4, "mel_bins": 4}, "mel_bins cannot be set"),
        ({"dimension": 4}, "dimension cannot be set when kind is fbank"),
        ({"kind": "table", "dimension": 4, "cmvn": {"variances": True}}, "set means too"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        FeatureConfig.parse(values, "config")


def test_the_wrong_kind_or_dimension_of_features(directory):
    with pytest.raises(InputError, match="kind is table"):
        data.read_data_directory(directory)
    utterances = data.read_data_directory(directory, stored_features=True)
    with pytest.raises(InputError, match=r"c has dimension 4, but features\.dimension is 5"):
        data.load_features(utterances, FeatureConfig(kind="table", dimension=5))


def test_a_recording_from_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("r.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 16000), 16000)
    Path("segments").write_text("a r 0 0.5\nb r 0.5 1\n")

    def load(entry, allow_commands=True):
        Path("wav.scp").write_text(f"r {entry}\n")
        utterances = data.read_data_directory(".", allow_commands=True)
        return data.load_features(utterances, FeatureConfig(), allow_commands=allow_commands)

    with pytest.raises(InputError, match="--allow-commands"):
        load("echo >> runs; cat r.wav |", allow_commands=False)
    np.testing.assert_array_equal(load("echo >> runs; cat r.wav |"), load("r.wav"))
    assert Path("runs").read_text() == "\n"
    with pytest.raises(InputError, match=r"a: .* exit status 3"):
        load("cat r.wav; exit 3 |")


def test_training_and_decoding_stored_features(directory, capsys):
    store(directory, "cmvn", dict.fromkeys(["ann", "bo"], np.ones((2, 5))))
    with (directory / "cmvn.scp").open("a") as script:
        script.write("cy echo '[ 1 1 1 1 1 ]' |\n")
    (directory / "config.yaml").write_text(
        "features: {kind: table, dimension: 4, cmvn: {means: true}}\ntokens: words\n"
        "model: {hidden_features: 8, layers: 1, bidirectional: false}\n"
        "training: {epochs: 40, learning_rate: 0.1}\n"
    )
    options = "--data", directory, "--allow-commands"
    assert run("train", directory / "config.yaml", "--out", directory, *options) == 0
    assert run("decode", directory / "model.safetensors", *options) == 0
    assert capsys.readouterr().out == "c yes\na yes\nb no\n"
    assert run("decode", directory / "model.safetensors", "--data", directory) == 1
