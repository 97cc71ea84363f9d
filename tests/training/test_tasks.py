"""A task of a user's own, and what the built-in tasks read and report."""

import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from flax import nnx

import nnkit
from nnkit import InputError, data, layers, training
from nnkit.training.dataset import Dataset
from nnkit.training.tasks import TASKS, Validation
from nnkit.training.tasks.kaldi import dropout
from nnkit.training.tasks.kaldi.config import KaldiConfig
from nnkit.training.tasks.kaldi.start import fitted_to_data, read_network
from nnkit.training.tasks.kaldi.task import KaldiTask
from tests.helpers import noise, run
from tests.training.helpers import change, weights
from tests.training.runs import Crash, assert_same_runs, metrics


class PitchConfig(KaldiConfig):
    task: Literal["pitch"] = "pitch"
    voicing_weight: float = 1.0


@dataclass
class PitchData(Dataset):
    """Each frame has a pitch, and each utterance is voiced or not."""

    features: np.ndarray
    pitch: np.ndarray
    voiced: np.ndarray

    @property
    def keys(self):
        return [f"u{index}" for index in range(len(self.features))]

    def _targets(self):
        return self.pitch, self.voiced

    def __str__(self):
        return f"{len(self.features)} pitch tracks"

    def batch(self, indices):
        lengths = np.full(len(indices), self.features.shape[1], np.int32)
        parts = (each[indices] for each in (self.features, self.pitch, self.voiced))
        return PitchBatch(*parts, lengths, indices)


class PitchBatch(NamedTuple):
    features: np.ndarray
    pitch: np.ndarray
    voiced: np.ndarray
    lengths: np.ndarray
    indices: np.ndarray


def errors(network, batch, key=None):
    outputs = network(batch.features, batch.lengths, PitchTask.outputs, key=key).outputs
    voicing = outputs["voicing"][..., 0].mean(axis=1)
    pitch = outputs["output"][..., 0]
    return jnp.square(pitch - batch.pitch).sum(), jnp.square(voicing - batch.voiced).sum()


class PitchTask(KaldiTask):
    config_type, metric_names = PitchConfig, ("pitch_error", "voicing_error")
    outputs = "output", "voicing"

    @classmethod
    def prepare(cls, config, initial, **options):
        sets = (PitchData(**np.load(path)) for path in (config.data.train, config.data.valid))
        return config, *sets, read_network(config, initial)

    def batches(self, epoch, augmented=True):
        order = np.random.default_rng((self.config.seed, epoch)).permutation(len(self.corpus.keys))
        parts = order.reshape(-1, self.config.training.batch_size)
        return [partial(self.corpus.batch, indices) for indices in parts]

    def inputs(self, trainer, batch, progress):
        return self.team.split(batch), self.dropout(progress)

    def loss(self, model, inputs, key):
        with dropout.applied(model, inputs[1]):
            pitch, voicing = errors(model, inputs[0], key)
        return pitch + self.config.voicing_weight * voicing, (pitch, voicing)

    def finish_step(self, batch, result):
        return result.loss, batch.lengths.sum(), *result.aux

    def validate(self, trainer, valid, progress):
        pitch, voicing = map(float, trainer.infer(errors, valid.batch(np.arange(2))))
        return Validation(pitch, voicing, {"valid_pitch": pitch})


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "pitch", PitchTask)
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    h = g.layer(layers.BatchNorm, g.input("input", 3), name="norm")
    h = g.layer(layers.Dropout, h, proportion=0.0, name="dropout")
    for name in "output", "voicing", "unused":
        update = nnkit.optim.UpdateOptions(l2=0.01)
        g.layer(layers.Affine, h, out_features=1, update=update, name=name, tags="output")
    nnkit.save(g.build(), tmp_path / "start.safetensors")
    x = noise(0, 6, 5, 3)
    np.savez(tmp_path / "data.npz", features=x, pitch=x[..., 0] + 2, voiced=x[..., 1].mean(1) > 0)
    values = {
        "task": "pitch",
        "voicing_weight": 2,
        "data": dict.fromkeys(["train", "valid"], str(tmp_path / "data.npz")),
        "model": {"init": str(tmp_path / "start.safetensors")},
        "training": {"epochs": 4, "batch_size": 2, "learning_rate": 0.01, "momentum": 0.5}
        | {"dropout": "0,0.2,0.05", "checkpoint_minutes": 0},
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(values))
    return tmp_path / "c.yaml"


def fit(path, out, monitor=None, overrides=()):
    config = training.read_config(path, overrides)
    config, corpus, valid, start = PitchTask.prepare(config, config.model.init)
    with training.Run(out, config) as directory:
        return training.train(config, corpus, valid, monitor, start, run=directory)


def test_a_new_task_needs_only_an_entry_to_be_trained_and_resumed(config, tmp_path, capsys):
    command = "train", config, "--init", tmp_path / "start.safetensors", "--out"
    assert run(*command, tmp_path / "whole") == 0
    report = capsys.readouterr().err
    assert "train: 6 pitch tracks" in report
    assert re.search(r"4/4 .*  pitch error [\d.]+  voicing error [\d.]+  valid pitch \d", report)
    first, *_, last = metrics(tmp_path / "whole", "epoch")
    assert last["loss"] == pytest.approx(last["pitch_error"] + 2 * last["voicing_error"])
    assert last["pitch_error"] < first["pitch_error"] / 4
    trained = nnkit.load(tmp_path / "whole/model.safetensors")
    steps = change(nnkit.load(tmp_path / "start.safetensors"), trained)
    assert [steps[f"{n}.kernel"].any() for n in ("output", "voicing", "unused")] == [1, 1, 0]
    assert trained.layer("dropout").proportion == 0.05

    with pytest.raises(ZeroDivisionError):
        fit(config, tmp_path / "out", Crash(6))
    assert run(*command, tmp_path / "out", "--set", "voicing_weight=3") == 1
    assert run(*command, tmp_path / "out") == 0
    assert re.search("voicing_weight was 2.0.*resuming after step 5", capsys.readouterr().err, re.S)
    assert_same_runs(tmp_path / "out", tmp_path / "whole")
    chex.assert_trees_all_equal(weights(fit(config, tmp_path / "out", Crash(1))), weights(trained))


def test_each_of_a_tasks_outputs_can_be_replaced(config):
    config = training.read_config(config, ["model.replace_output=true"])
    _, corpus, _, start = PitchTask.prepare(config, config.model.init)
    network = fitted_to_data(start, config, config.model.init, 5, corpus, (), PitchTask.outputs)
    assert [network.width(name) for name in ("output", "voicing", "unused")] == [5, 5, 1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"voicing_weight": 2}, "voicing_weight is a setting only with 'task: pitch'"),
        ({"task": ["chain"]}, "expected 'ctc', 'transducer', 'hybrid' or 'pitch'"),
    ],
)
def test_a_configs_faults_name_a_new_task(config, values, message):
    config.write_text(json.dumps(values))
    with pytest.raises(InputError, match=message):
        training.read_config(config)


@pytest.mark.parametrize(("average", "passes"), [(1, [1, 2]), (2, [1, 2, 2])])
def test_the_last_validations_batch_statistics_serve_the_same_weights(
    config, tmp_path, monkeypatch, average, passes
):
    epochs = []

    class Watched(PitchTask):
        def batches(self, epoch, augmented=True):
            epochs.extend([] if augmented else [epoch])
            return super().batches(epoch)

    monkeypatch.setitem(TASKS, "pitch", Watched)
    overrides = "training.epochs=2", f"training.average={average}", "training.checkpoint_minutes=9"
    trained = fit(config, tmp_path / "out", overrides=overrides)
    assert epochs == passes
    assert trained.layer("norm").statistics.samples == 30


class Counted(list):
    """Features that, like those on disk, know their lengths without being read."""

    lengths, reads = np.array([8, 8]), 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def ctc_run(features, valid_features=None, monitor=None, **sections):
    vocabulary = data.Vocabulary.build([("a",)], "words")
    utterances = [data.Utterance(key, Path(), words=("a",)) for key in "uv"]
    corpus, valid = (
        each and training.Corpus(utterances, each, [[1], [1]], vocabulary)
        for each in (features, valid_features)
    )
    model = {"hidden_features": 2, "layers": 1, "bidirectional": False}
    config = training.Config(model=model, training={"epochs": 1}, **sections)
    return training.train(config, corpus, valid, monitor)


def test_masks_take_their_mean_from_the_pass_that_normalises():
    plain, masked = (Counted(noise(0, 2, 8, 23)) for _ in range(2))
    ctc_run(plain)
    ctc_run(masked, augment={"masks": 1})
    assert masked.reads == plain.reads


def test_a_validation_that_gives_nan_is_reported_as_such():
    class Scores(training.Monitor):
        def epoch(self, epoch, loss, validation):
            self.losses = loss, validation.loss

    ctc_run([*noise(0, 2, 8, 23)], [*np.full((2, 8, 23), np.nan, np.float32)], scores := Scores())
    assert np.isnan(scores.losses).tolist() == [False, True]
