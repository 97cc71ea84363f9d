"""An utterance of noise has a key and no words."""

import jax
import numpy as np
import optax
import pytest

from nnkit import InputError, training
from tests.helpers import assert_close
from tests.training.helpers import SETTINGS, directory


class Scores(training.Monitor):
    def epoch(self, epoch, loss, validation):
        self.last = validation


def trained(tmp_path, config):
    """The validation set has a word, nothing, and a word that the model lacks."""
    sets = directory(tmp_path / "t", ["a", "", "a", ""]), directory(tmp_path / "v", ["a", "", "b"])
    corpus, valid = training.load_corpora(config, *sets)
    assert "2 empty transcripts" in str(corpus)
    recogniser = training.train(config, corpus, valid, scores := Scores())
    assert recogniser.transcribe(list(corpus.features)) == [("a",), (), ("a",), ()]
    assert scores.last.errors == (1, 0, 0, 2)
    return recogniser.model, np.stack([valid.features[0], valid.features[1]]), scores.last.loss


@pytest.mark.slow
def test_ctc_learns_to_say_nothing_and_validates_on_that(tmp_path, caplog):
    model, features, loss = trained(tmp_path, training.Config.parse(SETTINGS, "test"))
    log_probs, _ = model(features, np.array([23, 23]))
    padding = np.zeros((1, log_probs.shape[1]))
    with jax.numpy_rank_promotion("allow"):
        word = optax.ctc_loss(log_probs[:1], padding, np.array([[1]]), np.zeros((1, 1)))[0]
    assert_close(loss / (word - log_probs[1, :, 0].sum()), 1, 1e-2)
    assert "1 transcripts have tokens that no training transcript has" in caplog.text


@pytest.mark.slow
def test_a_transducer_learns_to_say_nothing_and_validates_on_that(tmp_path):
    sizes = {"task": "transducer", "predictor": {"features": 4}, "joint": {"features": 8}}
    config = training.TransducerConfig.parse(SETTINGS | sizes, "test")
    model, features, loss = trained(tmp_path, config)
    losses = model.loss(features, np.array([23, 23]), np.array([[1], [0]]), np.array([1, 0]))
    assert losses[1] > 0.02 * losses.sum()
    assert_close(loss / losses.sum(), 1, 1e-2)


def test_a_corpus_with_no_words_at_all_is_refused(tmp_path):
    with pytest.raises(InputError, match="text: every transcript is empty"):
        training.load_corpora(
            training.Config.parse(SETTINGS, "test"), directory(tmp_path / "t", [""])
        )
