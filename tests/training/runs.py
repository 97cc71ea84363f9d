"""A small hybrid task that uses every kind of state, and a way to run the command on it."""

import json
import os
import subprocess
import sys

import chex
import numpy as np
import pytest
import safetensors.numpy
import yaml
from flax import nnx

import nnkit
from nnkit import layers, training
from nnkit.optim import UpdateOptions
from nnkit.training import hybrid
from tests.helpers import noise
from tests.training.helpers import feedforward_network, write_data

SETTINGS = {"epochs": 3, "batch_size": 4, "learning_rate": 0.01, "momentum": 0.5, "log_steps": 2}


def stateful_network():
    """Natural gradient, self-repair, batch norm, dropout, a loop and a drawn constraint."""
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    options = {"natural_gradient": layers.NaturalGradient(rank_in=2, rank_out=2)}
    update = UpdateOptions(l2=0.01, orthonormal_constraint=-1.0)
    h = g.layer(layers.Affine, g.input("input", 3), out_features=6, update=update, **options)
    h = g.layer(layers.RectifiedLinear, h, self_repair_scale=0.05, name="relu")
    h = g.layer(layers.BatchNorm, h, name="norm")
    h = g.layer(layers.Dropout, h, proportion=0.2)
    h = g.layer(nnkit.LSTM(6, 5, rngs=nnx.Rngs(1), **options), h, name="lstm")
    h = g.layer(layers.Affine, h, out_features=4, name="logits")
    g.layer(layers.LogSoftmax, h, name="output", tags="output")
    return g.build()


def make_task(folder, network=None, **settings):
    """Writes the data, the model and the config, and returns the config's path."""
    features = {f"u{n}": noise(n, 5 + n % 7, 3) for n in range(15)}
    write_data(
        folder, features, {key: 2 * (x[:, 0] > 0) + (x[:, 1] > 0) for key, x in features.items()}
    )
    nnkit.save(network or stateful_network(), folder / "start.safetensors")
    config = {
        "task": "hybrid",
        "data": {"train": str(folder), "hold_out": 0.2},
        "model": {"init": str(folder / "start.safetensors")},
        "augment": {"masks": 1, "mask_frames": 0.3},
        "training": SETTINGS | settings,
    }
    (folder / "c.yaml").write_text(yaml.safe_dump(config))
    return folder / "c.yaml"


def fit(path, out=None, monitor=None, overrides=(), team=None):
    config = training.read_config(path, overrides)
    prepared = hybrid.prepare(config, config.data.train)
    if out is None:
        return hybrid.train(config, *prepared, monitor, team=team)
    with training.Run(out, config, team=team) as run:
        return hybrid.train(config, *prepared, monitor, run=run)


def launch(*arguments, **environment):
    """With little optimisation, since compiling is most of such a run."""
    environment = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PLATFORMS": "cpu"} | environment
    command = [sys.executable, "-m", "nnkit", "train", *map(str, arguments)]
    return subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    )


def finish(process, status=0):
    report = process.communicate(timeout=600)[1]
    assert process.returncode == status, report
    assert "Traceback" not in report, report
    return report


def tensors(path):
    return {name: np.float64(each) for name, each in safetensors.numpy.load_file(path).items()}


def metrics(out, kind=None):
    """Without the speeds."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line | {"frames_per_second": 0} for line in lines if kind in (None, line["kind"])]


class Crash(training.Monitor):
    def __init__(self, after):
        self.after, self.resumed = after, 0

    def resume(self, epoch, steps):
        self.resumed = steps

    def step(self, loss, frames):
        self.after -= 1
        if not self.after:
            raise ZeroDivisionError


def assert_same_runs(found, expected):
    for name in "model.safetensors", "best.safetensors":
        chex.assert_trees_all_equal(tensors(found / name), tensors(expected / name))
    assert metrics(found) == metrics(expected)
    assert sorted(p.name for p in found.iterdir()) == sorted(p.name for p in expected.iterdir())


def stored_task(folder):
    network = feedforward_network().with_metadata(kaldi={})
    return make_task(folder, network, checkpoint_minutes=0, average=2, accumulate=2, revert=0.5)


def damaged_run(folder):
    """A run whose last checkpoint, of step 6, is damaged. An unbroken one is in `whole`."""
    config, out = stored_task(folder), folder / "out"
    fit(config, folder / "whole")
    with pytest.raises(ZeroDivisionError):
        fit(config, out, Crash(7))
    flip(out / "nnkit-resume/checkpoints/6/position/metadata")
    return config, out


def flip(path):
    content = bytearray(path.read_bytes() or b"\0")
    content[len(content) // 2] ^= 0x10
    path.write_bytes(content)
