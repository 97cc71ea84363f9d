import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

import nnkit
from nnkit import transducer
from nnkit.transducer import Hypothesis, Joint, beam_search, score_candidates
from tests.helpers import assert_close, noise, pad
from tests.transducer.reference import enumerated_loss, lattices, path_scores, small_model

FEATURES = [noise(seed, time, 3) for seed, time in enumerate([6, 3])]
LABELS, COUNTS = np.array([[1, 2, 1], [2, -7, 99]]), [3, 1]
SPELLING = ["", "▁a", "b"]


def spell(ids):
    return transducer.words_of_pieces(SPELLING[each] for each in ids)


@pytest.mark.parametrize("kind", ["lstm", "stateless"])
def test_a_predictor_steps_as_it_runs_and_sees_only_the_past(kind):
    model = small_model(predictor=kind)
    whole, state = model.predict(LABELS[:1]), model.predictor.initial_state(1)
    for position, token in enumerate([0, 1, 2, 1]):
        output, state = model.predictor.step(jnp.array([token]), state)
        assert_close(output, whole[:, position])
    other = model.predict([[2, 2, 1]])
    assert np.allclose(other[:, 3], whole[:, 3]) == (kind == "stateless")


class Halving(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(3, 5, rngs=nnx.Rngs(0))

    def __call__(self, x, lengths):
        return self.layer(x[:, ::2]), (lengths + 1) // 2


def network_encoder():
    g = nnkit.Builder()
    x = g.input("input", 3)
    g.layer(nnkit.layers.Affine(6, 5, rngs=nnx.Rngs(0)), g.append(x, g.future(x, 1)), tags="output")
    return g.build(subsampling=2)


def flax_encoder():
    cells = (nnx.RNN(nnx.GRUCell(3, 5, rngs=nnx.Rngs(seed))) for seed in range(2))
    return nnx.Bidirectional(*cells, merge_fn=jnp.add)


ENCODERS = {
    "linear": lambda: nnx.Linear(3, 5, rngs=nnx.Rngs(0)),
    "component": lambda: nnkit.layers.Affine(3, 5, rngs=nnx.Rngs(0)),
    "lstm": lambda: nnkit.LSTM(3, 5, bidirectional=True, merge="sum", rngs=nnx.Rngs(0)),
    "flax": flax_encoder,
    "convolution": lambda: nnx.Conv(3, 5, 3, rngs=nnx.Rngs(0)),
    "sequential": lambda: nnx.Sequential(
        nnx.Conv(3, 4, 3, rngs=nnx.Rngs(0)),
        nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0)),
        jnp.tanh,
        nnkit.LSTM(4, 5, bidirectional=True, merge="sum", rngs=nnx.Rngs(0)),
    ),
    "subsampling": Halving,
    "network": network_encoder,
}


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.slow
def test_any_encoder_gives_the_enumerated_loss_and_ignores_padding(kind):
    model = small_model()
    model.encoder = ENCODERS[kind]()
    expected = []
    for frames, labels, count in zip(FEATURES, LABELS, COUNTS, strict=True):
        encoded, steps = model.encode(frames[None])
        logits = model.joint(encoded, model.predict(labels[None, :count]))
        expected.append(enumerated_loss(logits, [labels], steps.tolist(), [count])[0])

    def loss(model):
        losses = model.loss(*pad(FEATURES), LABELS, COUNTS)
        return losses.sum(), losses

    (_, losses), gradients, _ = nnx.jit(nnkit.value_and_grad(loss, has_aux=True))(model)
    assert_close(losses, np.array(expected))
    del gradients["simple_joint"]
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradients))


def test_an_encoder_that_subsamples_in_silence_is_refused():
    model = small_model()
    model.encoder = nnx.Conv(3, 5, 3, strides=2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"has to return \(frames, lengths\)"):
        model.encode(*pad(FEATURES))


def test_an_encoder_gets_the_arguments_that_it_names():
    model, (features, lengths) = small_model(), pad(FEATURES)
    model.encoder = nnx.Sequential(
        nnx.Linear(3, 5, rngs=nnx.Rngs(0)), nnx.BatchNorm(5, rngs=nnx.Rngs(0))
    )
    longer = np.pad(features, ((0, 0), (0, 9), (0, 0)))
    assert_close(model.encode(longer, lengths)[0][:, :6], model.encode(features, lengths)[0])
    model.encoder = nnx.Embed(4, 5, rngs=nnx.Rngs(0))
    assert_close(
        model.encode([[3, 99]], [1])[0][0], model.encoder.embedding[3][None] * np.c_[[1, 0]]
    )
    model.encoder = nnx.Sequential(lambda x, *, key: x * jax.random.uniform(key))
    assert model.encode(features, lengths, key=jax.random.key(0))[0].any()
    model.encoder = nnx.Sequential(lambda x, train: x)
    with pytest.raises(ValueError, match="missing a required argument: 'train'"):
        model.encode(features, lengths)


def test_a_predictor_that_forgot_the_blank_is_refused():
    with pytest.raises(ValueError, match="predictor has 3 tokens, and the joint 4"):
        nnkit.Transducer(nnx.Module(), small_model().predictor, Joint(4, 4, rngs=nnx.Rngs(0)))


def test_a_key_fixes_the_dropout():
    model = small_model()
    model.train()
    loss = functools.partial(model.loss, *pad(FEATURES), LABELS, COUNTS)
    assert_close(loss(key=jax.random.key(0)), loss(key=jax.random.key(0)), 0)
    assert not np.allclose(loss(key=jax.random.key(0)), loss(key=jax.random.key(1)))
    assert not np.allclose(loss(), loss())
    assert_close(*(model.align(*pad(FEATURES), LABELS, COUNTS) for _ in range(2)), 0)


def test_a_factorised_joint_has_the_nearest_output_layer():
    joint = Joint(8, 20, rngs=nnx.Rngs(0))
    sides, values = (noise(0, 1, 4, 8), noise(1, 1, 3, 8)), np.linalg.svd(joint.kernel[...])[1]
    assert_close(joint.factorise(energy=1.0)(*sides), joint(*sides))
    small = joint.factorise(rank=5).factorise(rank=3)
    assert (joint.rank, small.rank) == (None, 3)
    change = small.bottleneck[...] @ small.kernel[...] - joint.kernel[...]
    assert_close(np.linalg.norm(change), np.linalg.norm(values[3:]))
    assert len(jax.tree.leaves(nnx.state(small, nnx.Param))) == 3


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        (["_he", "llo", "_wor", "ld"], ("hello", "world")),
        (["▁", "é", "▁a", "b"], ("é", "ab")),
        (["_a_", "_b_"], ("a", "b")),
        (["_"], ()),
        ([], ()),
    ],
)
def test_pieces_become_words(pieces, words):
    assert transducer.words_of_pieces(pieces) == words


@given(*[st.lists(st.sampled_from("abc"), max_size=7)] * 2)
def test_word_errors_are_the_edit_distance(reference, hypothesis):
    @functools.cache
    def distance(i, j):
        if not i * j:
            return i + j
        swap = distance(i - 1, j - 1) + (reference[i - 1] != hypothesis[j - 1])
        return min(swap, distance(i - 1, j) + 1, distance(i, j - 1) + 1)

    counts, errors = (
        (len(reference), len(hypothesis)),
        transducer.word_errors([reference], [hypothesis]),
    )
    assert errors.insertions - errors.deletions == counts[1] - counts[0]
    assert transducer.word_risk(reference, hypothesis) == distance(*counts) / max(counts[0], 1)


def test_word_errors_do_not_overflow():
    assert transducer.word_errors([["a"] * 70_000], [[]]).deletions == 70_000


@pytest.mark.parametrize("length_normalise", [False, True])
@pytest.mark.slow
def test_the_risk_loss_and_its_gradient(float64, length_normalise):
    graph, state = nnx.split(small_model(predictor="stateless"))
    floats = (state, pad([*FEATURES, FEATURES[0][:0]]))
    state, (features, lengths) = jax.tree.map(
        lambda leaf: leaf.astype(np.float64) if leaf.dtype == np.float32 else leaf, floats
    )
    model, references = nnx.merge(graph, state), [("ab", "a"), (), ()]
    model.predictor.embedding.dtype = np.float64
    encoded, steps = model.encode(features, lengths)
    result = beam_search(model, encoded, steps, beam=5, max_symbols=1)
    candidates = score_candidates(result, references, spell)
    assert candidates.valid.sum(axis=1).tolist() == [5, 5, 1]
    targets = np.vstack([LABELS, LABELS[:1]]), [*COUNTS, 0]
    options = {"rnnt_weight": 0.1, "posterior_scale": 0.7, "length_normalise": length_normalise}

    found = model.risk_loss(features, lengths, *targets, candidates, **options)
    for row, entries in enumerate(result.lists()[:2]):
        transcripts = [each.tokens for each in entries]
        pairs = zip(
            lattices(model, encoded[row, : steps[row]], transcripts), transcripts, strict=True
        )
        scores = [
            0.7 * logsumexp(path_scores(nodes, ids, 0)) / (len(ids) * length_normalise + 1)
            for nodes, ids in pairs
        ]
        risks = [transducer.word_risk(references[row], spell(ids)) for ids in transcripts]
        assert_close(found.risk[row], softmax(scores) @ risks, 1e-6)
    assert_close(found.total, found.risk + 0.1 * model.loss(features, lengths, *targets), 1e-12)
    assert found.total[2] == 0

    graph, params, rest = nnx.split(model, nnx.Param, ...)

    @jax.jit
    def total(params):
        model = nnx.merge(graph, params, rest, copy=True)
        return model.risk_loss(features, lengths, *targets, candidates, **options).total.sum()

    gradient, rng = jax.tree.leaves(jax.grad(total)(params)), np.random.default_rng(0)
    for _ in range(3):
        direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), params)
        ends = [jax.tree.map(lambda p, d, h=h: p + h * d, params, direction) for h in (1e-6, -1e-6)]
        slope = sum(map(np.vdot, gradient, jax.tree.leaves(direction)))
        assert_close(slope, (total(ends[0]) - total(ends[1])) / 2e-6, 1e-6)


def test_expected_risk_ignores_what_is_not_in_the_list():
    scores = jnp.array([[-1000.0, -1001.0, np.nan], [-np.inf] * 3])
    risks, valid = [[1.0, 0.0, np.nan], [1.0] * 3], [[True, True, False], [True] * 3]
    risk, pull_back = jax.vjp(lambda s: transducer.expected_risk(s, risks, valid), scores)
    best = softmax([1, 0])[0]
    assert_close(risk, np.array([best, 0]))
    assert_close(pull_back(jnp.ones(2)), np.array([[1, -1, 0], [0, 0, 0]]) * best * (1 - best))


def test_minimum_risk_prefers_the_consensus_to_the_likeliest():
    lists = {(1, 1, 1): 0.4, (2, 2, 3): 0.32, (2, 2, 2): 0.15, (2, 3, 3): 0.13}
    entries = [Hypothesis(ids, (), np.log(share), share) for ids, share in lists.items()]
    assert transducer.select_minimum_risk(entries, lambda ids: [*map(str, ids)]) == entries[1]
