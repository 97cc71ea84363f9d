"""Training from Python that starts from a recogniser."""

from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from nnkit import InputError, data, training
from tests.decoding import models
from tests.helpers import assert_close, noise
from tests.training.helpers import weights

CORPUS = training.Corpus(
    [data.Utterance(key, Path()) for key in "uv"],
    [*20 + noise(0, 2, 9, 6)],
    [[1, 3], [2]],
    models.VOCABULARY,
)
SHORT = {"training": {"epochs": 2, "learning_rate": 1e-3, "warmup": 0}}


def test_a_ctc_recogniser_is_trained_as_its_network_is(tmp_path):
    start = models.recogniser("ctc")
    before = weights(start.model.network)
    config, vocabulary = training.config_for(training.Config(**SHORT), start)
    assert (config.features, config.model.stack_frames) == (start.features, 3)
    assert (config.tokens, vocabulary) == ("words", start.vocabulary)

    def train(start):
        with training.Run(tmp_path, config) as run:
            return training.train(config, CORPUS, start=start, run=run)

    trained = train(start)
    after = weights(trained.model.network)
    chex.assert_trees_all_equal(weights(start.model.network), before)
    # Each of Adam's two steps moves a weight by about the rate at most.
    assert all(0 < np.abs(after[name] - before[name]).max() < 3e-3 for name in before)
    assert_close(*(each.model.network.layer("centred").bias[...] for each in (trained, start)), 0)
    assert (trained.features, trained.vocabulary) == (start.features, start.vocabulary)

    # The run knows both as the same starting model, and no other.
    chex.assert_trees_all_equal(weights(train(start.as_network()).model.network), after)
    with pytest.raises(InputError, match="starting model was another"):
        train(trained)


@pytest.mark.slow
def test_a_ctc_recogniser_can_become_a_transducer_s_encoder():
    start, small = models.recogniser("ctc"), {"features": 2}
    config = training.TransducerConfig(predictor=small, joint=small, **SHORT)
    trained = training.train(training.config_for(config, start)[0], CORPUS, start=start)
    found, expected = (nnx.state(each, nnx.Param) for each in (trained.model.encoder, start.model))
    chex.assert_trees_all_close(*map(jax.tree.leaves, (found, expected)), atol=3e-3)
    assert trained.step_seconds == start.step_seconds == pytest.approx(0.03)


@pytest.mark.parametrize(
    ("config", "start", "message"),
    [
        (training.Config, lambda: models.recogniser("transducer"), "needs 'task: transducer'"),
        (training.Config, lambda: models.recogniser("ctc").model, "start is a CTCModel, expected"),
        (training.TransducerConfig, lambda: "model.safetensors", "start is a str, expected"),
        (training.hybrid.HybridConfig, lambda: models.recogniser("ctc"), "start is a Recogniser"),
    ],
)
def test_a_start_of_the_wrong_kind_is_named(config, start, message):
    with pytest.raises(ValueError, match=message):
        training.train(config(), CORPUS, start=start())
