"""Small hybrid data and networks, and ways to train and to compare them."""

import re

import jax
import numpy as np
import soundfile
import yaml
from flax import nnx

import nnkit
from nnkit import layers, tables, training
from nnkit.optim import UpdateOptions
from nnkit.training import hybrid
from tests.helpers import noise

LENGTHS = {"a": 11, "b": 4, "c": 7, "d": 9}
FEATURES = {key: 3 + 2 * noise(n, n, 3) for key, n in LENGTHS.items()}
LABELS = {key: np.random.default_rng(n).integers(4, size=n) for key, n in LENGTHS.items()}
IVECTORS = {key: noise(n + 50, 2) for key, n in LENGTHS.items()}
SOFTMAX = """
<AffineTransform> <InputDim> 3 <OutputDim> 5 <ParamStddev> 0.5 <BiasLearnRateCoef> 0.1
<Softmax> <InputDim> 5 <OutputDim> 5
"""


def write_data(directory, features=FEATURES, labels=LABELS, ivectors=IVECTORS):
    for specifier, kind, values in (
        (f"ark,scp:{directory}/feats.ark,{directory}/feats.scp", "matrix", features),
        (f"ark:{directory}/ali.ark", "integers", labels),
        (f"ark:{directory}/ivectors.ark", "vector", ivectors),
    ):
        with tables.open_table(specifier, kind) as table:
            for key, value in values.items():
                table.write(key, value)


def configure(folder, **sections):
    (folder / "c.yaml").write_text(yaml.safe_dump({"task": "hybrid", **sections}))
    return training.read_config(folder / "c.yaml")


class Scores(training.Monitor):
    def hybrid_epoch(self, epoch, training, validation):
        self.training, self.validation = training, validation


def fit(folder, network=None, valid=None, model=None, **settings):
    """The network before and after one epoch, and its scores."""
    model = model or {}
    if network is not None:
        nnkit.save(network, folder / "start.safetensors")
        model["init"] = str(folder / "start.safetensors")
    config = configure(folder, model=model, training={"epochs": 1} | settings)
    start, corpus, validation = hybrid.prepare(config, folder, valid)
    scores = Scores()
    return start, hybrid.train(config, start, corpus, validation, scores), scores


def weights(network):
    return {name: np.asarray(each[...]) for name, each in network.parameters_of().items()}


def change(before, after):
    return jax.tree.map(np.subtract, weights(after), weights(before))


def feedforward_network():
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    update = UpdateOptions(l2=0.1, orthonormal_constraint=1.0)
    h = g.layer(layers.Affine, g.input("input", 3), out_features=6, update=update, name="hidden")
    h = g.layer(layers.BatchNorm, h, name="norm")
    h = g.layer(layers.Dropout, h, proportion=0.0, name="dropout")
    h = g.layer(layers.Affine, h, out_features=7, name="logits")
    g.layer(layers.LogSoftmax, h, name="output", tags="output")
    return g.build(metadata={"kaldi": {"transition_model": "of 7 pdfs", "other": 1}})


def rows(path):
    return [line.split() for line in path.read_text().splitlines()]


SETTINGS = {
    "features": {"sample_rate": 8000, "mel_bins": 6},
    "tokens": "words",
    "model": {"hidden_features": 8, "layers": 1, "bidirectional": False},
    "training": {"epochs": 150, "learning_rate": 0.02},
}


def directory(path, transcripts):
    """Words are a short tone at the end, and an empty transcript is noise."""
    path.mkdir()
    for index, words in enumerate(transcripts):
        tone = np.sin(np.arange(2000)) * (np.arange(2000) > 1750) * bool(words)
        soundfile.write(path / f"{index}.wav", 0.3 * tone + noise(index, 2000) / 100, 8000)
    (path / "wav.scp").write_text("".join(f"u{n} {n}.wav\n" for n in range(len(transcripts))))
    (path / "text").write_text("".join(f"u{n} {words}\n" for n, words in enumerate(transcripts)))
    return path


def word_error_rate(report):
    return float(re.search(r"WER ([\d.]+)% \[", report)[1])
