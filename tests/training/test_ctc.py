import itertools
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from nnkit.ctc import CTCModel, ModelConfig, Recogniser, beam_search, ctc_loss, greedy_search
from nnkit.data import FeatureConfig, Vocabulary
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


class Scores(nnx.Module):
    def __call__(self, features, lengths):
        return features, lengths


def recogniser_of_scores():
    vocabulary = Vocabulary(unit="words", tokens=("a", "b"))
    return Recogniser(FeatureConfig(kind="table", table_dimension=3), vocabulary, Scores())


@pytest.mark.parametrize("length_normalise", [False, True])
def test_a_recogniser_s_n_best_list_has_every_transcript_s_probability(length_normalise):
    log_probs = log_softmax(2 * noise(3, 5, 3), axis=1)
    [found] = recogniser_of_scores().search([log_probs], 100, length_normalise=length_normalise)
    expected = transcript_probabilities(log_probs)
    assert {each.tokens: np.exp(each.score) for each in found} == pytest.approx(expected, 1e-5)
    merit = {k: p ** (1 / (len(k) + 1) if length_normalise else 1) for k, p in expected.items()}
    shares = np.sort([*merit.values()])[::-1] / sum(merit.values())
    assert [each.posterior for each in found] == pytest.approx(shares, 1e-5)


@pytest.mark.parametrize("beam", [None, 2, 8])
def test_a_token_s_frame_is_where_a_clear_alignment_emits_it(beam):
    paths = np.random.default_rng(0).integers(0, 3, (20, 12))
    scores = 8 * np.eye(3, dtype=np.float32)[paths] + noise(0, 20, 12, 3)
    for path, (best, *_) in zip(paths, recogniser_of_scores().search(scores, beam), strict=True):
        starts = [t for t, token in enumerate(path) if token and (not t or token != path[t - 1])]
        assert (list(best.tokens), list(best.frames)) == (path[starts].tolist(), starts)
        assert -1 < best.score < 0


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


@jax.jit
def loss_and_gradient(logits, *targets):
    losses, pull_back = jax.vjp(lambda logits: ctc_loss(logits, *targets), logits)
    return losses, pull_back(jnp.ones_like(losses))[0]


@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 1), (2, 5), (3, 1e5)])
@pytest.mark.optimised
def test_the_loss_and_its_gradient_are_pytorch_s(torch, float64, seed, scale):
    rng, logits = np.random.default_rng(seed), scale * noise(seed, 40, 9, 4, dtype=np.float64)
    steps, counts = rng.integers(1, 10, 40), rng.integers(0, 7, 40)
    labels = rng.integers(1, 4, (40, 6))
    leaf = torch.tensor(logits, requires_grad=True)
    arguments = leaf.log_softmax(2).transpose(0, 1), *map(torch.tensor, (labels, steps, counts))
    expected = torch.nn.functional.ctc_loss(*arguments, reduction="none").detach().numpy()
    torch.nn.functional.ctc_loss(*arguments, reduction="sum", zero_infinity=True).backward()
    possible = np.isfinite(expected)
    assert 0 < possible.sum() < 40

    logits[np.arange(9)[None] >= steps[:, None]] = np.nan
    labels[np.arange(6)[None] >= counts[:, None]] = -100
    losses, gradient = loss_and_gradient(logits, steps, labels, counts)
    assert np.array_equal(np.isposinf(losses), ~possible)
    assert_close(losses[possible], expected[possible], 1e-12)
    assert_close(gradient, leaf.grad.numpy(), 1e-8)
    assert not gradient[~possible].any()


def test_the_blank_may_be_last_and_a_token_may_be_ruled_out():
    logits, targets = noise(0, 2, 5, 4), (None, np.array([[1, 1], [1, 3]]), None)
    moved = ctc_loss(np.roll(logits, -1, axis=2), None, targets[1] - 1, None, blank=-1)
    assert_close(moved, ctc_loss(logits, *targets))
    logits[:, :, 3] = -np.inf
    losses, gradient = loss_and_gradient(logits, *targets)
    assert_close(losses[0], ctc_loss(logits[:1, :, :3], None, [[1, 1]], None)[0])
    assert losses[1] == np.inf
    assert np.isfinite(gradient).all()


def test_empty_axes_and_narrow_types():
    logits = jnp.asarray(noise(0, 2, 300, 3), jnp.bfloat16)
    blanks = log_softmax(np.float64(logits), axis=2)[..., 0]
    losses, gradient = loss_and_gradient(logits, np.array([300, 0]), np.zeros((2, 0), int), None)
    assert_close(losses, np.array([-blanks[0].sum(), 0]))
    assert gradient[0].all()
    assert ctc_loss(logits[:, :0], None, [[1], [1]], [0, 1]).tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("steps", "label", "count", "message"),
    [
        (5, 3, 2, r"labels\[0, 1\] is 3"),
        (5, -1, 2, r"labels\[0, 1\] is -1"),
        (5, 0, 2, "other than the blank"),
        (6, 1, 2, r"steps\[0\] is 6"),
        (5, 1, 3, r"label_lengths\[0\] is 3"),
        (5, 1, -1, r"label_lengths\[0\] is -1"),
    ],
)
def test_a_bad_transcript_is_an_error_or_under_jit_nan(steps, label, count, message):
    targets = np.array([steps, 5]), np.array([[2, label], [2, 1]]), np.array([count, 2])
    with pytest.raises(ValueError, match=message):
        ctc_loss(noise(0, 2, 5, 3), *targets)
    losses, gradient = loss_and_gradient(noise(0, 2, 5, 3), *targets)
    assert np.isnan(losses).tolist() == [True, False]
    assert not gradient[0].any()


@pytest.mark.parametrize("search", [greedy_search, lambda scores: beam_search(scores, 3)])
def test_a_search_refuses_a_batch_and_nan(search):
    log_probs = log_softmax(noise(0, 1, 5, 3), axis=2)
    with pytest.raises(ValueError, match=r"shape \(1, 5, 3\).*pass log_probs\[i, : steps\[i\]\]"):
        search(log_probs)
    log_probs[0, 3, 1] = np.nan
    with pytest.raises(ValueError, match=r"log_probs\[3\] has NaN"):
        search(log_probs[0])


def test_a_beam_search_takes_logits_but_not_probabilities():
    logits = 3 + noise(0, 4, 3)
    (tokens, score), *_ = beam_search(jnp.asarray(logits), 50)
    assert_close(score, -ctc_loss(logits[None], None, [tokens], None)[0])
    with pytest.raises(ValueError, match="pass their logarithms"):
        beam_search(np.exp(log_softmax(logits, axis=1)), 3)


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
