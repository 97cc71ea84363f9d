"""Small untrained recognisers, whose weights are large enough that they say many things."""

import jax
import numpy as np
import soundfile
from flax import nnx

from nnkit.data import FeatureConfig, Vocabulary
from nnkit.recognition import CTCModel, ModelConfig, Recogniser
from nnkit.recognition.architecture import Architecture, JointConfig, PredictorConfig
from nnkit.recognition.encoder import encoder_network, new_lstm, set_normalisation
from tests.helpers import noise

FEATURES = FeatureConfig(sample_rate=8000, mel_bins=6)
VOCABULARY = Vocabulary(unit="words", tokens=("één", "twee", "三"))


def speech(seed, seconds):
    """Tones that change every 50 ms."""
    rng = np.random.default_rng(seed)
    pitches = rng.uniform(100, 3900, round(seconds * 20)).repeat(400)
    return 0.3 * np.sin(2 * np.pi * np.cumsum(pitches) / 8000) + rng.normal(0, 0.01, len(pitches))


def record(path, seed, seconds):
    soundfile.write(path, speech(seed, seconds), 8000)
    return path


def recogniser(kind, bidirectional=False):
    config = ModelConfig(hidden_features=8, layers=1, stack_frames=3, bidirectional=bidirectional)
    rngs, mean = nnx.Rngs(0), np.linspace(16, 25, 6)
    if kind == "ctc":
        model = CTCModel(config, 6, VOCABULARY.size, rngs=rngs)
        model.fit_normalisation([mean + np.array([[-3], [3]])])
        return Recogniser(FEATURES, VOCABULARY, _lively(model))
    encoder = encoder_network(new_lstm(config, 6, rngs), 3)
    set_normalisation(encoder, mean, np.full(6, 1 / 3))
    architecture = Architecture(
        predictor=PredictorConfig(features=8), joint=JointConfig(features=8), simple_joint=False
    )
    width = 16 if bidirectional else 8
    model = architecture.build(encoder, width, VOCABULARY.size, rngs)
    return Recogniser(FEATURES, VOCABULARY, _lively(model), max_symbols=2)


def _lively(model):
    nnx.update(model, jax.tree.map(lambda weight: 4 * weight, nnx.state(model, nnx.Param)))
    return model


def small_recogniser():
    config = ModelConfig(
        hidden_features=3, projection=2, peepholes=True, layer_norm=True, dropout=0.3, zoneout=0.1
    )
    model = CTCModel(config, 3, 4, rngs=nnx.Rngs(0))
    model.fit_normalisation([2 + 3 * noise(0, 9, 3)])
    features = FeatureConfig(kind="mfcc", cepstra=3, sample_rate=8000)
    return Recogniser(features, Vocabulary(unit="characters", tokens=(" ", "é", "1")), model)
