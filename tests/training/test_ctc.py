import itertools
from collections import defaultdict

import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from nnkit.ctc import CTCModel, ModelConfig, beam_search, ctc_loss, greedy_search
from nnkit.training import Config, word_errors
from tests.helpers import assert_close, noise, pad


def transcript_probabilities(log_probs):
    totals = defaultdict(float)
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        tokens = tuple(token for token, _ in itertools.groupby(path) if token)
        totals[tokens] += np.exp(log_probs[np.arange(len(path)), list(path)].sum())
    return totals


@given(st.integers(0, 1000), st.integers(0, 5))
def test_a_wide_beam_gives_every_transcript_s_exact_probability(seed, steps):
    log_probs = log_softmax(2 * noise(seed, 5, 3, dtype=np.float64), axis=1)[:steps]
    found = beam_search(log_probs, 100)
    scores = {tuple(tokens): np.exp(score) for tokens, score in found}
    assert len(scores) == len(found)
    assert scores == pytest.approx(transcript_probabilities(log_probs))
    assert list(scores.values()) == sorted(scores.values(), reverse=True)


def test_a_narrow_beam_beats_the_best_single_alignment():
    log_probs = np.log([[0.6, 0.4], [0.6, 0.4]])
    assert greedy_search(log_probs) == []
    assert beam_search(log_probs, 2)[0] == ([1], pytest.approx(np.log(0.64)))


def test_greedy_search_merges_repeats_but_not_across_blanks():
    assert greedy_search(np.eye(3)[[1, 1, 0, 1, 2, 2, 0]]) == [1, 1, 2]


def test_the_loss_matches_enumeration_and_ignores_filler_rows():
    log_probs = log_softmax(noise(0, 3, 5, 3), axis=2)
    labels = np.array([[1, 1, 2], [2, 1, 1], [0, 0, 0]])
    losses = ctc_loss(log_probs, np.array([5, 3, 0]), labels, np.array([3, 1, 0]))
    first = transcript_probabilities(log_probs[0])[1, 1, 2]
    second = transcript_probabilities(log_probs[1, :3])[2,]
    assert_close(losses, -np.log([first, second, 1]))


@given(st.integers(1, 9), st.lists(st.integers(1, 2), max_size=4))
def test_has_room_is_whether_an_alignment_exists(frames, labels):
    possible = transcript_probabilities(np.zeros(((frames + 1) // 2, 3)))
    assert Config(model=ModelConfig(stack_frames=2)).has_room(frames, labels) == (
        tuple(labels) in possible
    )


def test_the_model_normalises_and_ignores_padding():
    model = CTCModel(ModelConfig(stack_frames=3, hidden_features=5), 2, 4, rngs=nnx.Rngs(0))
    features = [3 + 5 * noise(0, 11, 2), noise(1, 4, 2)]
    frames = np.concatenate(features)
    normalised = (features[1] - frames.mean(axis=0)) / frames.std(axis=0)
    alone, _ = model(normalised[None], [4])
    model.fit_normalisation(features)
    log_probs, steps = model(*pad(features))
    assert steps.tolist() == [4, 2]
    assert_close(log_probs[1, :2], alone[0])


@given(st.lists(st.lists(st.sampled_from(["a", "b", "ab"]), max_size=6), min_size=2, max_size=2))
def test_word_errors_are_the_edit_distance(pair):
    def distance(left, right):
        if not left or not right:
            return len(left) + len(right)
        substitute = distance(left[1:], right[1:]) + (left[0] != right[0])
        return min(substitute, distance(left[1:], right) + 1, distance(left, right[1:]) + 1)

    errors = word_errors(pair[:1], pair[1:])
    assert errors.errors == distance(*pair)
    assert errors.insertions - errors.deletions == len(pair[1]) - len(pair[0])


def test_word_errors_pool_over_the_corpus():
    errors = word_errors([["a", "b", "c"], ["d"], []], [["a", "x", "c"], [], ["e"]])
    assert str(errors) == "WER 75.00% [ 3 / 4, 1 ins, 1 del, 1 sub ]"
