import dataclasses
import json
import resource
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import nnkit
from nnkit import InputError, training
from nnkit.ctc import CTCModel, greedy_search
from nnkit.formats import load_recogniser, read_definition, save_kaldi, save_recogniser
from tests.decoding import models
from tests.decoding.models import small_recogniser
from tests.helpers import assert_close, noise
from tests.training.helpers import SETTINGS, directory

STORED = Path(__file__).parent / "stored"
X = noise(0, 2, 9, 3)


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


def test_a_version_1_ctc_file_is_saved_again_as_a_network(tmp_path):
    old = load_recogniser(STORED / "ctc_version_1.safetensors")
    save_recogniser(old, tmp_path / "m")
    with safetensors.safe_open(tmp_path / "m", "numpy") as file:
        assert json.loads(file.metadata()["nnkit"])["kind"] == "network"
    new = load_recogniser(tmp_path / "m")
    assert (new.features, new.vocabulary) == (old.features, old.vocabulary)
    assert_close(new.model(X, [9, 4]), old.model(X, [9, 4]), 0)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file_is_named(tmp_path, kept):
    (tmp_path / "m").write_bytes((STORED / "ctc_version_1.safetensors").read_bytes()[:kept])
    with pytest.raises(InputError, match="m: not an nnkit model, or a damaged one"):
        load_recogniser(tmp_path / "m")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "m").write_text("old")
    recogniser, limits = small_recogniser(), resource.getrlimit(resource.RLIMIT_FSIZE)
    # So that nothing is compiled, and written to the cache, under the limit.
    recogniser.as_network()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(InputError, match="m: cannot be written: File too large"):
            save_recogniser(recogniser, tmp_path / "m")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def own_network(width, seed):
    g = nnkit.Builder()
    g.layer(nnx.Linear(6, width, rngs=nnx.Rngs(seed)), g.input("in", 6), name="own", tags="output")
    return g.build()


@pytest.mark.parametrize("kind", ["ctc", "transducer"])
def test_a_recogniser_with_a_user_s_component_comes_back(tmp_path, kind):
    original, width = models.recogniser(kind), 4 if kind == "ctc" else 8
    if kind == "ctc":
        original = dataclasses.replace(original, model=CTCModel(own_network(4, 0), 6, 4))
    else:
        original.model.encoder = own_network(8, 0)
    save_recogniser(original, tmp_path / "m")
    with pytest.raises(InputError, match=r"load it with custom=\{'own': <Linear>"):
        load_recogniser(tmp_path / "m")
    loaded = load_recogniser(tmp_path / "m", custom={"own": nnx.Linear(6, width, rngs=nnx.Rngs(1))})
    run = [each.model if kind == "ctc" else each.model.encode for each in (loaded, original)]
    assert_close(*(each(noise(0, 1, 5, 6), [5]) for each in run), 0)


def subclassed(module, method):
    def reversed_result(self, *arguments, **options):
        first, *rest = getattr(base, method)(self, *arguments, **options)
        return first[..., ::-1], *rest

    base = type(module)
    object.__setattr__(module, "__class__", type("Own", (base,), {method: reversed_result}))


def spoil(model):
    model.network.layer("logits").bias.set_value(np.full(4, np.nan, np.float32))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("ctc", lambda m: subclassed(m, "__call__"), "model is a Own, not a CTCModel"),
        ("ctc", lambda m: subclassed(m.network, "__call__"), "network is a Own"),
        ("ctc", lambda m: setattr(m, "network", own_network(5, 0)), "does not fit"),
        ("ctc", lambda m: setattr(m, "gain", nnx.Param(np.ones(1))), "gain, a Param, is an add"),
        ("ctc", spoil, "logits.bias has .*NaN"),
        ("ctc", lambda m: m.fit_normalisation([np.full((2, 6), np.nan)]), "centred.bias has .*NaN"),
        ("transducer", lambda m: subclassed(m.joint, "__call__"), "joint is a Own, not a Joint"),
        ("transducer", lambda m: subclassed(m.predictor, "step"), "predictor is a Own"),
        ("transducer", lambda m: subclassed(m.predictor.embedding, "__call__"), "embedding is a"),
        ("transducer", lambda m: subclassed(m, "encode"), "model is a Own, not a Transducer"),
        ("transducer", lambda m: setattr(m, "encoder", own_network(5, 0)), "has width 5"),
    ],
)
def test_what_a_file_would_lose_is_named_and_not_saved(tmp_path, kind, change, message):
    recogniser = models.recogniser(kind)
    change(recogniser.model)
    with pytest.raises(ValueError, match=message):
        save_recogniser(recogniser, tmp_path / "m")
    assert not [*tmp_path.iterdir()]


def test_a_model_that_rules_a_token_out_is_saved(tmp_path):
    recogniser, bias = models.recogniser("ctc"), np.float32([0, 0, -np.inf, 0])
    recogniser.model.network.layer("logits").bias.set_value(bias)
    save_recogniser(recogniser, tmp_path / "m")
    assert np.array_equal(nnkit.load(tmp_path / "m").layer("logits").bias[...], bias)


def test_a_transducer_is_not_one_network():
    with pytest.raises(ValueError, match="A transducer is not one network"):
        models.recogniser("transducer").as_network()


@pytest.mark.parametrize(("kind", "method"), [("ctc", "__call__"), ("transducer", "encode")])
def test_a_stream_does_not_bypass_a_subclass(kind, method):
    recogniser = models.recogniser(kind)
    assert recogniser.can_stream
    subclassed(recogniser.model, method)
    assert not recogniser.can_stream
    with pytest.raises(ValueError, match="Own"):
        recogniser.stream()


@pytest.mark.parametrize("binary", [True, False])
def test_a_kaldi_model_is_named_by_the_readers_that_cannot_use_it(tmp_path, binary):
    g = nnkit.Builder()
    affine = nnkit.layers.Affine(3, 5, rngs=nnx.Rngs(0))
    g.layer(affine, g.input("input", 3), name="output", tags="output")
    save_kaldi(g.build(), tmp_path / "m", binary)
    with pytest.raises(InputError, match=r"m: is a Kaldi model.*nnkit compute"):
        load_recogniser(tmp_path / "m")
    with pytest.raises(InputError, match="m: is a model, expected the definition"):
        read_definition(tmp_path / "m")
    with pytest.raises(ValueError, match=r"It is a Kaldi model.*task: hybrid"):
        CTCModel(nnkit.load(tmp_path / "m"), 3, 4)


@pytest.mark.parametrize("read", [nnkit.load, load_recogniser])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"RIFF\n\0\0\0WAVEfmt ", "is audio"),
        (b"PK\3\4\0\0\0\0\0\0", "is a zip archive"),
        (b"utterance \0BFM \4", "is a Kaldi archive"),
        (b"# a comment\r\nnodes:\r\n", "is the definition.*nnkit init"),
        (b"input-node name=input dim=3\n", "is the definition.*nnkit init"),
        (b"seed: 0\ntask: ctc\n", "is a training config"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, read, content, message):
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(InputError, match=f"m: {message}"):
        read(tmp_path / "m")


class Centred(CTCModel):
    def __call__(self, features, frame_counts):
        return super().__call__(features - features.mean(axis=1, keepdims=True), frame_counts)


@pytest.mark.slow
def test_padding_does_not_change_what_a_user_s_model_transcribes():
    recogniser = models.recogniser("ctc")
    object.__setattr__(recogniser.model, "__class__", Centred)
    recogniser.model.fit_normalisation([noise(0, 50, 6)])
    features = [noise(seed, time, 6) + 20 for seed, time in enumerate([48, 20])]
    scores = (recogniser.model(each[None], [len(each)])[0][0] for each in features)
    expected = [recogniser.vocabulary.decode(greedy_search(each)) for each in scores]
    assert recogniser.transcribe(features) == expected


@pytest.mark.parametrize("config", [training.Config, training.TransducerConfig])
@pytest.mark.slow
def test_a_finished_run_from_a_user_s_components_gives_its_model_again(tmp_path, config):
    config = config.model_validate(SETTINGS | {"training": {"epochs": 1}})
    corpus, _ = training.load_corpora(config, directory(tmp_path / "data", ["a", "a"]))

    def trained():
        with training.Run(tmp_path / "run", config) as run:
            model = training.train(config, corpus, start=own_network(2, 0), run=run).model
        return jax.tree.leaves(nnx.state(model, nnx.Param))

    assert_close(trained(), trained(), 0)
