import numpy as np
import pytest

import nnkit
from nnkit import InputError
from nnkit.data import Batcher
from nnkit.training import Config, config_for, read_config
from nnkit.training.augment import Augmenter
from tests.conftest import ROOT
from tests.helpers import assert_close, noise


def read(directory, text):
    (directory / "c.yaml").write_bytes(text.encode())
    return read_config(directory / "c.yaml")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_shipped_configs_survive_windows(tmp_path, path):
    assert read(tmp_path, "\ufeff" + path.read_text().replace("\n", "\r\n")) == read_config(path)


def test_a_section_that_is_commented_out_has_its_defaults(tmp_path):
    assert read(tmp_path, "augment:\n#  masks: 2\n") == Config()


def test_numbers_mean_what_they_look_like(tmp_path):
    settings = read(
        tmp_path, "training: {learning_rate: 1e-3, epochs: 010, batch_size: 1_024}"
    ).training
    assert (settings.learning_rate, settings.epochs, settings.batch_size) == (0.001, 10, 1024)


@pytest.mark.parametrize("word", ["none", "None", "null"])
def test_none_is_what_the_manual_means_by_it(tmp_path, word):
    text = "model: {projection: X}\ndata: {valid: X}\naugment: X\ntraining: {revert: X}"
    assert read(tmp_path, text.replace("X", word)) == Config()
    read(tmp_path, "model: {projection: 4}\ndata: {valid: dev}")
    overrides = f"model.projection={word}", f"data.valid={word}"
    assert read_config(tmp_path / "c.yaml", overrides) == Config()


def test_none_suits_a_setting_of_another_kind_of_features(tmp_path):
    config = read(tmp_path, "features: {dimension: none, cmvn: none}")
    assert config.features.model_dump() == Config().features.model_dump()


def test_none_is_an_empty_list_and_in_quotes_a_name(tmp_path):
    text = "task: hybrid\nmodel: {init: 'none', freeze: none}\ntraining: {dropout: none}"
    config = read(tmp_path, text)
    assert config.model.init.name == "none"
    assert not config.training.dropout
    assert not config.model.freeze


def test_none_is_null_in_a_layers_arguments_and_a_name_in_the_wiring(tmp_path):
    (tmp_path / "net.yaml").write_text(
        "nodes:\n  none: {type: input, features: 3}\n"
        "  y: {type: LSTM, inputs: none, hidden_features: 2, projection: none, tags: output,"
        " update: none, natural_gradient: {rank_in: none}}"
    )
    network = nnkit.formats.read_definition(tmp_path / "net.yaml")
    assert (network.width("none"), network.width("y")) == (3, 2)


def doubling(form):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {form.format(n)}\n" for n in range(60)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  layer: 2", "model.layer is not a setting; did you mean 'layers'"),
        ("zzz: 1", "zzz is not a setting; known: seed, data"),
        ("model: {layers: none}", "model.layers cannot be none or null; leave it out.*integer"),
        ("model: {layers: two}", "model.layers is 'two'.*integer"),
        ("model: {layers: yes}", "model.layers is 'yes'.*integer"),
        ("model: {dropout: 1.5}", "model.dropout is '1.5'.*less than 1"),
        ("training: {learning_rate: nan}", "training.learning_rate.*finite"),
        ("tokens: phones", "tokens is 'phones'.*'words', 'characters' or 'pieces'"),
        ("seed: 1\nseed: 2", r"c.yaml:2: .*seed is repeated"),
        ("model:\n\tlayers: 2", r"c.yaml:2: .*use spaces, not tabs"),
        ("seed: !!python/name:os.getpid", "not valid YAML"),
        ("training:\n  epochs:3", "training is 'epochs:3', expected .* a space after the colon"),
        ("joint:\xa0{features: 3}", "joint is a setting only with 'task: transducer'"),
        ("- 1", "expected 'key: value' settings"),
        ("", "expected 'key: value' settings"),
        ("features: {kind: mfcc, cepstra: 40}", "features: cepstra is 40, more than the 23"),
        ("features: {high_frequency: 9000}", "within 0 to 8000 Hz"),
        ("features: {mel_bins: 300}", "leaves some filters empty"),
        ("#" * (2 << 20), "larger than"),
        (doubling("[*a{0}, *a{0}]") + "task: *a60", "used too often.*larger than 1048576 bytes"),
        (doubling("{{<<: [*a{0}, *a{0}]}}"), "used too often"),
        (f"seed: &a {'x' * 9999}\ntask: [{'*a,' * 9999}]", "used too often"),
        ("task: &a [*a]", "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def augmented(**settings):
    features = [noise(index, 20 + index, 23) for index in range(16)]
    labels = [[1, 2] * (5 if index < 4 else 1) for index in range(16)]
    batcher, mean = Batcher(features, labels, batch_size=16), np.full(23, 100, np.float32)
    changes = None, Augmenter(Config(augment=settings), mean, labels, 1)
    return [batcher.makers(None, change)[0]() for change in changes]


def test_augmentation_is_off_by_default():
    assert_close(*augmented(), 0)


def test_retiming_keeps_the_order_and_room_for_the_labels():
    before, after = augmented(stretch=0.5, trim_frames=5)
    assert (after.lengths < before.lengths).any()
    assert (after.lengths > before.lengths).any()
    assert (after.lengths >= 2 * after.label_lengths - 1).all()
    for old, new, length in zip(before.features, after.features, after.lengths, strict=True):
        sources = [old[:, 0].tolist().index(value) for value in new[:length, 0].tolist()]
        assert sources == sorted(sources)


def test_a_time_warp_keeps_the_ends_and_moves_no_frame_far():
    before, after = augmented(warp_frames=3)
    shifts = []
    for old, new, length in zip(before.features, after.features, before.lengths, strict=True):
        sources = [old[:, 0].tolist().index(value) for value in new[:length, 0].tolist()]
        assert (sources[0], sources[-1]) == (0, length - 1)
        shifts.append(np.abs(sources - np.arange(length)).max())
    assert 2 <= max(shifts) <= 3


def test_masks_put_the_mean_on_a_bounded_share():
    before, after = augmented(masks=2)
    changed = after.features != before.features
    assert set(after.features[changed]) == {100}
    assert 0.05 < changed.mean() < 0.5


def test_a_starting_model_fixes_the_features_but_not_how_audio_is_converted(tmp_path):
    start = nnkit.load(ROOT / "tests/training/stored/ctc_version_1.safetensors")
    features = config_for(read(tmp_path, "features: {resample: true}"), start)[0].features
    assert (features.resample, features.kind, features.sample_rate) == (True, "mfcc", 8000)
    with pytest.raises(InputError, match="features differ from the model's"):
        config_for(read(tmp_path, "features: {resample: true, kind: fbank}"), start)
