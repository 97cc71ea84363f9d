"""A model that was trained with CMVN never runs on raw features, nor normalises twice."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkit
from nnkit import inference, tables
from nnkit import layers as L
from tests.graph.examples import around
from tests.helpers import assert_close, run, run_examples
from tests.kaldi.helpers import archive, compute, features, write_archive

DATA = {key: 3 * x + 5 for key, x in features(3, 12, 7, 9).items()}
SPEAKERS = {"a": ["utt0", "utt2"], "b": ["utt1"]}
FEATURES = "scp:data/feats.scp"


@pytest.fixture(autouse=True)
def _directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    with tables.open_table("ark,scp:feats.ark,data/feats.scp") as table:
        for key, frames in DATA.items():
            table.write(key, frames)
    Path("data/utt2spk").write_text("utt0 a\nutt1 b\nutt2 a\n")
    statistics = {}
    for owner, keys in (SPEAKERS | {key: [key] for key in DATA}).items():
        x = np.concatenate([DATA[key] for key in keys]).astype(np.float64)
        statistics[owner] = np.array([[*x.sum(0), len(x)], [*(x * x).sum(0), 0]])
    write_archive("data/cmvn.ark", statistics)
    write_archive("speakers.ark", {owner: statistics[owner] for owner in SPEAKERS})


def saved(**cmvn):
    config = {"means": True, "variances": False, "per_speaker": True} | cmvn
    nnkit.save(network := around(L.Tanh).with_metadata(cmvn=config), "model")
    return network


def tanh_of(path):
    return {key: np.tanh(x) for key, x in archive(path).items()}


@pytest.mark.parametrize(("variances", "per_speaker"), [(False, True), (True, True), (True, False)])
def test_each_way_gives_what_apply_cmvn_does(kaldi, variances, per_speaker):
    network = saved(variances=variances, per_speaker=per_speaker)
    flags = f"--norm-vars={variances}", "--utt2spk=" + "ark:data/utt2spk" * per_speaker
    kaldi("apply-cmvn", *flags, "ark:data/cmvn.ark", FEATURES, "ark:normalised")
    for *options, table in [
        [FEATURES],
        ["--cmvn=data", "ark:feats.ark"],
        ["--cmvn=ark:data/cmvn.ark", "--utt2spk=ark:data/utt2spk", "ark:feats.ark"],
        ["--cmvn=applied", "ark:normalised"],
    ]:
        compute(*options, "model", table, "ark:out")
        assert_close(archive("out"), tanh_of("normalised"))
    assert_close(dict(inference.compute(network, DATA.items(), cmvn="data")), archive("out"))
    for table, cmvn in (FEATURES, None), ("ark:feats.ark", "ark:data/cmvn.ark"):
        with inference.open_utterances(table, utt2spk="ark:data/utt2spk") as utterances:
            assert_close(dict(inference.compute(network, utterances, cmvn=cmvn)), archive("out"))
    compute("--xvector", "--min-chunk-size=1", "model", FEATURES, "ark:vectors")
    assert_close(archive("vectors", "vector"), {k: x[0] for k, x in archive("out").items()})


def test_a_recogniser_of_stored_features_says_so_too():
    features = nnkit.data.FeatureConfig(kind="table", dimension=3, cmvn={"means": True})
    network = around(L.Tanh).with_metadata(recogniser={"features": features.model_dump()})
    found = dict(inference.compute(network, DATA.items(), cmvn=Path("data")))
    assert_close(found["utt1"], np.tanh(DATA["utt1"] - DATA["utt1"].mean(axis=0)))


@pytest.mark.parametrize(
    ("means", "flag", "table"), [(True, "--cmvn=applied", FEATURES), (False, "--cmvn=", FEATURES)]
)
def test_nothing_is_normalised_unasked(means, flag, table):
    saved(means=means)
    compute(flag, "model", table, "ark:out")
    assert_close(archive("out"), tanh_of("feats.ark"))


@pytest.mark.parametrize(
    ("means", "arguments", "message"),
    [
        (True, "ark:feats.ark", "--cmvn=applied if they are normalised already"),
        (True, "scp:feats.scp", "--cmvn=applied if they are normalised already"),
        (True, "--cmvn=ark:speakers.ark ark:feats.ark", "they need --utt2spk."),
        (True, "--cmvn=. ark:feats.ark", "has none of cmvn.scp"),
        (False, "--cmvn=data ark:feats.ark", "leave out --cmvn"),
    ],
)
def test_otherwise_it_says_what_to_pass(capsys, means, arguments, message):
    saved(means=means)
    Path("feats.scp").write_text(Path("data/feats.scp").read_text())
    assert run("compute", "model", *arguments.split(), "ark:out") == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_directory_without_speakers_asks_for_its_own_file_and_not_the_flag(capsys):
    saved()
    Path("data/utt2spk").rename("utt2spk")
    Path("speakers.ark").replace("data/cmvn.ark")
    assert run("compute", "--utt2spk=ark:utt2spk", "model", FEATURES, "ark:out") == 1
    assert "by speaker, they need data/utt2spk." in capsys.readouterr().err


def test_python_has_to_be_told():
    with pytest.raises(ValueError, match="Pass cmvn"):
        inference.compute(saved(), DATA.items())


def test_running_a_kaldi_model_on_stored_features_loads_no_audio_library():
    nnkit.formats.save_kaldi(around(L.Tanh), "final.raw")
    code = """
import sys, nnkit
from nnkit.data import *
network = nnkit.load("final.raw")
features = read_feature_table("data", CmvnConfig(means=True))
assert len(dict(nnkit.inference.compute(network, features.items()))) == 3
print(*{"soundfile", "av", "soxr", "kaldi_native_fbank"} & set(sys.modules))
"""
    assert not subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_the_compute_page():
    priors = np.array([0.2, 0.3, 0.5])
    nnkit.save(saved().with_metadata(kaldi={"priors": priors}), "model.safetensors")
    Path("data/test").symlink_to(".")
    run_examples("docs/compute.md")
    expected = np.tanh(DATA["utt1"] - DATA["utt1"].mean(axis=0)) - np.log(priors)[None]
    assert_close(archive("loglik.ark")["utt1"], 0.1 * expected)
