import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import logsumexp, softmax

import nnkit
from nnkit.transducer import (
    StatelessPredictor,
    beam_search,
    best_first_search,
    greedy_search,
)
from nnkit.transducer.cache import extended
from tests.helpers import assert_close, noise, pad
from tests.transducer.reference import alignments, lattices, path_scores, small_model

SEARCHES = {
    "greedy": greedy_search,
    "beam": partial(beam_search, beam=4),
    "best_first": partial(best_first_search, beam=4),
}
UTTERANCES = [2 * noise(seed, time, 5) for seed, time in enumerate([12, 7, 0, 1])]


def assert_same(found, expected):
    assert [each[:2] for each in found] == [each[:2] for each in expected]
    assert_close(np.array([each[2:] for each in found]), np.array([each[2:] for each in expected]))


def capped_scores(model, encoded, transcripts, cap):
    """The scores of each transcript's alignments with at most `cap` labels a frame."""
    for log_probs, ids in zip(lattices(model, encoded, transcripts), transcripts, strict=True):
        paths = alignments(len(encoded), len(ids))
        allowed = [max(map(path.count, path), default=0) <= cap for path in paths]
        yield paths, np.where(allowed, path_scores(log_probs, ids, model.blank), -np.inf)


@pytest.mark.parametrize("search", [beam_search, best_first_search])
@pytest.mark.parametrize(("predictor", "blank"), [("lstm", 0), ("stateless", 2)])
def test_a_wide_beam_gives_every_transcript_its_exact_likelihood(search, predictor, blank):
    model, encoded = small_model(predictor=predictor, blank=blank), noise(0, 3, 5)
    labels = [each for each in range(3) if each != blank]
    transcripts = [ids for count in range(7) for ids in itertools.product(labels, repeat=count)]
    (entries,) = search(model, encoded[None], beam=128, max_symbols=2).lists()
    found = {each.tokens: each for each in entries}
    assert sorted(each.tokens for each in entries) == sorted(transcripts)
    scored = dict(zip(transcripts, capped_scores(model, encoded, transcripts, 2), strict=True))
    for ids, (paths, scores) in scored.items():
        assert found[ids].score == pytest.approx(logsumexp(scores), abs=1e-4)
        assert scores[paths.index(found[ids].frames)] > -np.inf
        if len(ids) == 1:
            assert found[ids].frames == paths[scores.argmax()]
    scores = [each.score for each in entries]
    assert scores == sorted(scores, reverse=True)
    assert_close(np.array([each.posterior for each in entries]), softmax(scores))


def test_a_narrow_beam_never_overrates_a_transcript():
    model, encoded = small_model(6, sharpness=4, blank_bias=3), 2 * noise(0, 12, 6, 5)
    lists = beam_search(model, encoded, beam=4, max_symbols=2).lists()
    for frames, entries in zip(encoded, lists, strict=True):
        transcripts = [each.tokens for each in entries]
        assert len(set(transcripts)) == 4
        exact = capped_scores(model, frames, transcripts, 2)
        for each, (paths, scores) in zip(entries, exact, strict=True):
            assert scores[paths.index(each.frames)] - 1e-4 <= each.score <= logsumexp(scores) + 1e-4


@pytest.mark.parametrize("seed", range(3))
def test_both_beam_searches_find_the_likeliest_transcript(seed):
    model, encoded = small_model(seed=seed, sharpness=4), 2 * noise(seed, 3, 3, 5)
    transcripts = [ids for count in range(7) for ids in itertools.product([1, 2], repeat=count)]
    totals = [
        [logsumexp(scores) for _, scores in capped_scores(model, frames, transcripts, 2)]
        for frames in encoded
    ]
    for search in beam_search, best_first_search:
        lists = search(model, encoded, beam=8, max_symbols=2).lists()
        assert [row[0].tokens for row in lists] == [transcripts[i] for i in np.argmax(totals, 1)]


@pytest.mark.parametrize(("scale", "counts"), [(0.5, {0, 1}), (1, {0, 2})])
def test_greedy_search_takes_the_likeliest_token_each_time(scale, counts):
    model, encoded = small_model(5, "stateless", blank=4, blank_bias=1), scale * noise(0, 40, 5)
    ((found,),) = greedy_search(model, encoded[None], max_symbols=2).lists()
    (log_probs,), tokens, frames, score = lattices(model, encoded, [found.tokens]), [], [], 0
    for time, row in enumerate(log_probs):
        while frames.count(time) < 2 and (token := row[len(tokens)].argmax()) != 4:
            score += row[len(tokens), token]
            tokens, frames = [*tokens, token], [*frames, time]
        score += row[len(tokens), 4]
    assert {frames.count(time) for time in range(40)} == counts
    assert_same([found], [(tuple(tokens), tuple(frames), score, 1)])


@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.slow
def test_a_batch_gives_what_its_utterances_give_alone_in_any_mode(name):
    model = small_model(6, blank_bias=1)
    alone = [SEARCHES[name](model, each[None]).lists()[0] for each in UTTERANCES]
    model.train()
    for found, expected in zip(SEARCHES[name](model, *pad(UTTERANCES)).lists(), alone, strict=True):
        assert_same(found, expected)
    assert alone[2] == [((), (), 0, 1)]
    assert not model.predictor.dropout.deterministic


@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.parametrize("blank_bias", [-50, -np.inf])
def test_a_model_that_never_emits_blank_terminates(name, blank_bias):
    model = small_model(4, blank_bias=blank_bias)
    (entries,) = SEARCHES[name](model, UTTERANCES[1][None], max_symbols=3).lists()
    assert len({each.tokens for each in entries}) == (1 if name == "greedy" else 4)
    assert all(each.frames.count(time) <= 3 for each in entries for time in range(7))
    assert sum(each.posterior for each in entries) == pytest.approx(1)


@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.slow
def test_nan_is_refused_and_spoils_no_other_utterance(name):
    model, encoded = small_model(), noise(0, 2, 6, 5)
    encoded[1, 2] = np.nan
    with pytest.raises(ValueError, match="output for utterance 1 is NaN"):
        SEARCHES[name](model, encoded)
    if name != "best_first":
        scores = nnx.jit(SEARCHES[name])(model, encoded).scores
        assert np.isnan(scores[1]).all()
        assert_close(scores[:1], SEARCHES[name](model, encoded[:1]).scores)


def test_posteriors_survive_a_long_utterance_and_length_normalisation_reorders():
    model = small_model(6, sharpness=1)
    assert beam_search(model, noise(0, 1, 900, 5)).lists()[0][0].score < -200
    plain, normalised = (
        beam_search(model, UTTERANCES[0][None], beam=8, length_normalise=flag).lists()[0]
        for flag in (False, True)
    )
    merits = {each.tokens: each.score / (len(each.tokens) + 1) for each in plain}
    order = sorted(merits, key=merits.get, reverse=True)
    assert [each.tokens for each in normalised] == order != [each.tokens for each in plain]
    assert_close(np.array([e.posterior for e in normalised]), softmax([merits[k] for k in order]))


class Bigram(nnx.Module):
    """Its state is how many tokens it has had, which scales its scores."""

    def __init__(self, table):
        self.table = nnx.Param(jnp.asarray(table))

    def initial_state(self, batch):
        return jnp.zeros(batch)

    def step(self, tokens, state):
        return self.table[tokens] * (state[:, None] + 1), state + 1


@pytest.mark.parametrize("search", [beam_search, best_first_search])
def test_a_language_model_adds_its_weighted_score(search):
    model, table = small_model(), -np.abs(noise(1, 3, 3))
    table[1, 1] = table[:, 0] = -np.inf
    run = partial(search, model, noise(2, 1, 2, 5), beam=32, max_symbols=2)
    plain = {each.tokens: each.score for each in run().lists()[0]}
    expected = {
        ids: score
        + 0.5 * sum(n * table[pair] for n, pair in enumerate(itertools.pairwise((0, *ids)), 1))
        for ids, score in plain.items()
    }
    (entries,) = run(language_model=Bigram(table), lm_weight=0.5).lists()
    allowed = {ids: score for ids, score in expected.items() if score > -np.inf}
    assert {each.tokens: each.score for each in entries} == pytest.approx(allowed, abs=1e-4)
    assert len(run(language_model=Bigram(table), lm_weight=0).lists()[0]) == len(plain) == 31


@pytest.mark.parametrize("name", ["greedy", "beam"])
@pytest.mark.slow
def test_chunks_give_what_whole_utterances_give(name):
    search, model = partial(SEARCHES[name], max_symbols=2), small_model(6, blank_bias=0.5)
    encoded, lengths = pad(UTTERANCES)
    whole = search(model, encoded, lengths).lists()
    chunks = encoded.reshape(4, 4, 3, 5).swapaxes(0, 1), np.clip(lengths - np.c_[0:12:3], 0, 3)

    state = None
    for chunk in zip(*chunks, strict=True):
        eager = search(model, *chunk, state)
        state = eager.state

    def step(result, chunk):
        return search(model, *chunk, result.state, max_tokens=24), None

    scanned, _ = jax.lax.scan(step, search(model, encoded[:, :0], max_tokens=24), chunks)
    for result in eager, scanned:
        for found, expected in zip(result.lists(), whole, strict=True):
            assert_same(found, expected)
    again = search(model, encoded, lengths, state, reset=[True, False, False, False]).lists()
    assert_same(again[0], whole[0])
    assert_same(again[1], search(model, np.tile(UTTERANCES[1], (1, 2, 1))).lists()[0])


@pytest.mark.parametrize("name", ["greedy", "beam"])
def test_max_tokens_bounds_a_hypothesis(name):
    model = small_model(4, sharpness=6, blank_bias=-2)
    result = SEARCHES[name](model, UTTERANCES[0][None], max_tokens=2)
    assert result.tokens.shape[2] == result.lengths.max() == 2


def test_a_stream_keeps_the_token_axis_of_its_first_chunk_until_it_has_to_double():
    search = partial(greedy_search, small_model(4, sharpness=6, blank_bias=-20), max_symbols=1)
    chunk = noise(0, 1, 3, 5)
    results = [search(chunk, max_tokens=10)]
    for _ in range(4):
        results.append(search(chunk, state=results[-1].state))
    assert [int(each.lengths[0, 0]) for each in results] == [3, 6, 9, 12, 15]
    assert [each.tokens.shape[2] for each in results] == [10, 10, 10, 20, 20]


def test_a_cpu_predicts_once_for_a_hypothesis_that_stays_in_the_beam():
    calls = []

    class Counting(StatelessPredictor):
        def step(self, tokens, state):
            jax.debug.callback(lambda: calls.append(1))
            return super().step(tokens, state)

    model = small_model(4, blank_bias=4)
    model.predictor = Counting(4, 4, rngs=nnx.Rngs(0))
    with jax.default_device(jax.devices("cpu")[0]):
        beam_search(model, np.tile(noise(0, 1, 1, 5), (1, 60, 1)), beam=3)
    jax.effects_barrier()
    assert 1 < len(calls) < 15


def test_keys_tell_apart_the_sequences_that_defeat_polynomial_hashes():
    thue_morse = np.array([bin(index).count("1") % 2 for index in range(2048)])
    sequences = np.stack([thue_morse, 1 - thue_morse, 0 * thue_morse], axis=1)
    _, keys = jax.lax.scan(
        lambda keys, tokens: (extended(keys, tokens),) * 2, jnp.zeros((3, 2), "uint32"), sequences
    )
    assert len(np.unique(keys.reshape(-1, 2), axis=0)) == 3 * 2048 - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 0}, "beam is 0"),
        ({"beam": 5000}, "beam is 5000"),
        ({"max_symbols": 0}, "max_symbols is 0"),
        ({"encoded": noise(0, 4, 5)}, "encoded has shape"),
        ({"encoded": noise(0, 1, 4, 3)}, "encoder's output has width 3, and the joint expects 5"),
        ({"language_model": nnkit.LSTM(2, 3, rngs=nnx.Rngs(0))}, "expected the batch first"),
        ({"language_model": len}, "language_model is a builtin"),
        ({"language_model": Bigram(np.zeros((3, 7)))}, r"gave shape \(1, 7\), expected \(1, 3\)"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        beam_search(small_model(), **{"encoded": noise(0, 1, 4, 5)} | options)


def test_a_state_of_another_search_is_refused():
    model, encoded = small_model(), noise(0, 1, 4, 5)
    with pytest.raises(ValueError, match=r"1 streams with greedy search, and .* a beam of 1"):
        beam_search(model, encoded, state=greedy_search(model, encoded).state, beam=1)
    state = greedy_search(model, encoded, language_model=Bigram(np.zeros((3, 3)))).state
    with pytest.raises(ValueError, match="with another predictor or language model"):
        greedy_search(model, encoded, state=state)
    state = greedy_search(model, encoded).state
    wider = state._replace(memory=jax.tree.map(lambda each: each.repeat(2, -1), state.memory))
    with pytest.raises(ValueError, match="with another predictor or language model"):
        greedy_search(model, encoded, state=wider)
    with pytest.raises(ValueError, match="cannot grow; pass max_tokens"):
        nnx.jit(greedy_search)(model, encoded, state=state)
