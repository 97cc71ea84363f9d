"""A user's encoder, predictor or joint gives the right value, or an error that says what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import layers, transducer
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.recognition import Recogniser
from nnkit.transducer import Joint, StatelessPredictor, Transducer
from tests.helpers import assert_close, noise, pad
from tests.transducer.reference import (
    alignments,
    enumerated_loss,
    lattices,
    path_scores,
    small_model,
)

FEATURES = [noise(seed, time, 3) for seed, time in enumerate([8, 5])]
LABELS, COUNTS = np.array([[1, 2, 1], [2, -7, 99]]), np.array([3, 1])


class Parts(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.affine = layers.Affine(3, 3, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(1, 3, decode=False, dropout_rate=0.2, rngs=rngs)
        self.lstm = nnkit.LSTM(3, 3, bidirectional=True, merge="sum", rngs=rngs)
        self.convolution = nnx.Conv(3, 3, 3, rngs=rngs)
        self.strided = nnx.Conv(3, 3, 3, strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.positions = jnp.asarray(noise(0, 20, 3))


def encoder_with(call):
    encoder = type("Own", (Parts,), {"__call__": call})()
    encoder.attention.deterministic = True
    return encoder


def model_with(encoder, **options):
    model = small_model()
    return Transducer(encoder, model.predictor, model.joint, **options)


jitted_encode = nnx.jit(lambda model, *batch: model.encode(*batch))


def attend(self, x, mask):
    return self.attention(x, mask=mask[:, None, None, :])


def full(x, lengths):
    return jnp.full(len(x), x.shape[1]) if lengths is None else lengths


RIGHT = {
    "mask": lambda self, x, mask=None: attend(self, self.affine(x, mask), mask),
    "unchanged mask": lambda self, x, mask=None: self.attention(x, mask=mask),
    "column mask": lambda self, x, mask: self.convolution(self.convolution(x) * mask),
    "both": lambda self, x, lengths, mask: attend(self, self.lstm(x, lengths)[0], mask),
    "x_lens": lambda self, x, x_lens=None: (self.affine(x), full(x, x_lens)),
    "ilens": lambda self, x, state=None, ilens=None: self.lstm(x, ilens, state),
    "required": lambda self, x, length: (x[:, ::2], (length + 1) // 2),
    "valid": lambda self, x, valid=None: attend(self, x, valid),
    "keywords": lambda self, x, **options: self.lstm(x, **options),
    "statistics": lambda self, x, mask: self.norm(x, mask=mask[..., None]),
    "short table": lambda self, x, mask: attend(self, x + self.positions[None, : x.shape[1]], mask),
    "same padding": lambda self, x, lengths: (self.strided(x), (lengths + 1) // 2),
    "random": lambda self, x, key: x + (0 if key is None else jax.random.normal(key, x.shape)),
}
FLAX_NORMS = {
    "group": lambda: nnx.GroupNorm(3, 1, rngs=nnx.Rngs(0)),
    "instance": lambda: nnx.InstanceNorm(3, rngs=nnx.Rngs(0)),
    "layer": lambda: nnx.LayerNorm(3, rngs=nnx.Rngs(0)),
}


@pytest.mark.parametrize("kind", [*RIGHT, *FLAX_NORMS])
@pytest.mark.slow
def test_padding_does_not_change_what_an_encoder_gives(kind):
    model = model_with(encoder_with(RIGHT[kind]) if kind in RIGHT else FLAX_NORMS[kind]())
    batch = FEATURES[1:] if kind == "statistics" else FEATURES
    features, lengths = pad(batch)
    features = np.pad(features, ((0, 0), (0, 2), (0, 0)), constant_values=np.nan)
    encoded, steps = jitted_encode(model, features, lengths)
    halved = kind in ("required", "same padding")
    assert steps.tolist() == ((lengths + 1) // 2 if halved else lengths).tolist()
    alone, _ = model.encode(batch[-1][None])
    assert_close(encoded[-1, : steps[-1]], alone[0])
    assert not encoded[-1, steps[-1] :].any()


WRONG = {
    "one mask for two kinds": (
        lambda self, x, mask=None: self.attention(self.affine(x, mask), mask=mask),
        r"fails on its mask.*mask\[:, None, None, :\]",
    ),
    "masked queries": (
        lambda self, x, mask: self.attention(x, mask=mask[:, None, :, None]),
        "lets padding change its output",
    ),
    "inverted mask": (lambda self, x, mask: attend(self, x, ~mask), "true on valid frames"),
    "no mask": (
        lambda self, x: self.attention(x + self.positions[None, : x.shape[1]]),
        "has to take `lengths` or `mask`",
    ),
    "dropout": (lambda self, x: self.attention(x, deterministic=False), "lets padding change"),
    "no lengths": (lambda self, x: self.lstm(x), "lets padding change"),
    "convolutions": (lambda self, x, lengths: self.convolution(self.convolution(x)), "to zero"),
    "statistics": (lambda self, x: self.norm(x), "lets padding change"),
    "full lengths": (lambda self, x: (x, full(x, None)), "counts padding as frames"),
    "old lengths": (lambda self, x, lengths: (x[:, ::2], lengths), "too great lengths"),
    "few lengths": (lambda self, x, lengths: (x[:, ::2], lengths // 4), "too small lengths"),
    "float lengths": (lambda self, x, lengths: (x[:, ::2], lengths / 2), "with an integer"),
    "one length": (lambda self, x, lengths: (x, lengths.max()), r"lengths of shape \(\)"),
    "dictionary": (lambda self, x: {"frames": x}, "returned a dict"),
}


@pytest.mark.parametrize("encode", [Transducer.encode, jitted_encode], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", WRONG)
def test_an_encoder_that_would_be_wrong_is_refused(kind, encode):
    call, message = WRONG[kind]
    # With as many sequences as frames, a mask broadcasts either way.
    with pytest.raises(ValueError, match=f"The encoder, a Own, .*{message}"):
        encode(model_with(encoder_with(call)), noise(0, 8, 8, 3), np.arange(1, 9))


def test_the_check_changes_no_state_and_can_be_turned_off():
    encoder = encoder_with(RIGHT["statistics"])
    expected = nnx.clone(encoder)
    expected(FEATURES[0][None], jnp.ones((1, 8), bool))
    model_with(encoder).encode(FEATURES[0][None])
    assert_close(*(nnx.state(each, nnx.BatchStat) for each in (encoder, expected)), 0)
    leaky = encoder_with(WRONG["no mask"][0])
    encoded, _ = model_with(leaky, check_modules=False).encode(FEATURES[0][None])
    assert_close(encoded, leaky(FEATURES[0][None]), 0)


def test_a_recogniser_knows_how_long_its_own_encoder_s_steps_are():
    vocabulary = Vocabulary(unit="words", tokens=("a", "b"))
    model = model_with(encoder_with(RIGHT["required"]))
    assert Recogniser(FeatureConfig(mel_bins=3), vocabulary, model).step_seconds == 0.02


def test_stacked_random_streams_do_not_hide_a_leak_under_jit():
    encoder = encoder_with(WRONG["no lengths"][0])
    encoder.streams = nnx.Rngs(jax.random.split(jax.random.key(0)))
    with pytest.raises(ValueError, match="lets padding change"):
        jitted_encode(model_with(encoder), *pad(FEATURES))


@pytest.mark.parametrize("stored", [np.arange(100), np.eye(100, dtype=np.float32)])
def test_a_stored_table_does_not_hide_a_leak_under_jit(stored):
    encoder = encoder_with(lambda self, x: self.attention(x * jnp.cos(self.table.max())))
    encoder.table = jnp.asarray(stored)
    with pytest.raises(ValueError, match="lets padding change"):
        jitted_encode(model_with(encoder), *pad(FEATURES))


@pytest.mark.parametrize(
    ("stored", "allowed"),
    [
        (np.tri(100, dtype=bool), lambda past: past),
        (np.where(np.tri(100), 0, -np.inf), lambda terms: terms == 0),
        (np.arange(100), lambda times: times[:, None] >= times[None]),
    ],
)
def test_a_stored_causal_mask_needs_no_lengths(stored, allowed):
    def call(self, x):
        return self.attention(x, mask=allowed(self.past)[None, None, : x.shape[1], : x.shape[1]])

    encoder = encoder_with(call)
    encoder.past = jnp.asarray(stored)
    encoded, _ = jitted_encode(model_with(encoder), *pad(FEATURES))
    assert_close(encoded[1, :5], model_with(encoder).encode(FEATURES[1][None])[0][0])


def test_a_sequential_s_own_call_and_a_component_s_key_are_used():
    class Residual(nnx.Sequential):
        def __call__(self, x):
            return x + super().__call__(x)

    x = FEATURES[0][None]
    assert_close(model_with(Residual(jnp.tanh)).encode(x)[0], x + np.tanh(x))
    model = model_with(layers.InvertedDropout(3, 0.5, rngs=nnx.Rngs(0)))
    assert_close(*(model.encode(x, key=jax.random.key(0))[0] for _ in range(2)), 0)


class Gated(Joint):
    def __init__(self):
        super().__init__(6, 3, encoder_features=5, predictor_features=4, rngs=nnx.Rngs(1))
        self.gate = nnx.Linear(4, 3, rngs=nnx.Rngs(2))
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(3))

    def __call__(self, encoded, predicted):
        return self.dropout(
            3 * super().__call__(encoded, predicted) + self.gate(predicted)[:, None]
        )


@pytest.fixture
def gated():
    model = small_model(predictor="stateless")
    model.joint = Gated()
    return model


@pytest.mark.slow
def test_the_losses_and_the_alignment_call_a_joint_s_subclass(gated):
    batch = *pad(FEATURES), LABELS, COUNTS

    def logits(model):
        return model.joint(model.encode(*batch[:2])[0], model.predict(LABELS, COUNTS))

    def with_gradient(loss):
        return nnx.jit(nnx.value_and_grad(lambda model: loss(model).sum()))(gated)

    expected = with_gradient(lambda model: enumerated_loss(logits(model), LABELS, [8, 5], COUNTS))
    assert_close(with_gradient(lambda model: model.loss(*batch)), expected)
    assert_close(gated.pruned_loss(*batch, width=4).pruned.sum(), expected[0])

    nodes = np.asarray(jax.nn.log_softmax(logits(gated)[0]))
    scores, paths = path_scores(nodes, LABELS[0], 0), np.array(alignments(8, 3))
    narrow = gated.pruned_loss(*batch, width=2)
    starts = np.asarray(narrow.starts[0])[None]
    times = np.arange(8)[None, :, None]
    before, after = (paths[:, None] < times).sum(2), (paths[:, None] <= times).sum(2)
    inside = ((before >= starts) & (after < starts + 2)).all(axis=1)
    assert_close(narrow.pruned[0], -jax.nn.logsumexp(scores[inside]))

    gated.train()
    assert gated.align(*batch).frames[0].tolist() == paths[scores.argmax()].tolist()
    first = np.bincount(paths[:, 0], jax.nn.softmax(scores))
    assert_close(gated.occupancy(*batch).label[0, :, 0], first)


@pytest.mark.slow
def test_the_searches_and_the_risk_call_a_joint_s_subclass(gated):
    features = FEATURES[0][None, :2]
    encoded, _ = gated.encode(features)

    def exact(ids):
        return jax.nn.logsumexp(path_scores(lattices(gated, encoded[0], [ids])[0], ids, 0))

    gated.train()
    options = {"beam": 32, "max_symbols": 2}
    start = transducer.beam_search(gated, encoded[:, :1], **options)
    results = [
        transducer.beam_search(gated, encoded[:, 1:], state=start.state, **options),
        transducer.best_first_search(gated, encoded, **options),
    ]
    greedy = transducer.greedy_search(gated, encoded, max_symbols=2).lists()[0][0]
    gated.eval()
    for result in results:
        short = [each for each in result.lists()[0] if len(each.tokens) <= 2]
        assert len(short) == 7
        assert_close(np.array([e.score for e in short]), np.array([exact(e.tokens) for e in short]))
    paths = path_scores(lattices(gated, encoded[0], [greedy.tokens])[0], greedy.tokens, 0)
    assert_close(greedy.score, paths[alignments(2, len(greedy.tokens)).index(greedy.frames)])

    entries = [(1,), (2, 1)]
    candidates = transducer.Candidates(
        np.array([[[1, 0], [2, 1]]]),
        np.array([[1, 2]]),
        np.array([[0, 1.0]]),
        np.ones((1, 2), bool),
    )
    risk = gated.risk_loss(features, None, [[1]], None, candidates).risk[0]
    assert_close(risk, jax.nn.softmax(jnp.array([exact(ids) for ids in entries]))[1])


def test_a_search_refuses_what_it_would_compute_otherwise_than_the_loss():
    class Doubled(StatelessPredictor):
        def __call__(self, tokens, lengths, *, key=None):
            return 2 * super().__call__(tokens, lengths, key=key)

    class Agreeing(Doubled):
        def step(self, tokens, state):
            output, state = super().step(tokens, state)
            return 2 * output, state

    class Centred(Gated):
        def __call__(self, encoded, predicted):
            return super().__call__(encoded - encoded.mean(axis=1, keepdims=True), predicted)

    class Predicting(Transducer):
        def predict(self, *arguments, **options):
            return 2 * super().predict(*arguments, **options)

    plain, search = small_model(), nnx.jit(transducer.greedy_search)
    doubled, agreeing = (kind(3, 4, rngs=nnx.Rngs(0)) for kind in (Doubled, Agreeing))
    for kind, predictor, joint, message in [
        (Transducer, doubled, plain.joint, "a Doubled, gives other outputs from step"),
        (Transducer, agreeing, Centred(), "a Centred, mixes frames"),
        (Predicting, agreeing, plain.joint, "Predicting.predict, which the loss uses"),
    ]:
        with pytest.raises(ValueError, match=message):
            search(kind(plain.encoder, predictor, joint), noise(0, 1, 4, 5))


def test_a_predictor_that_sees_the_next_label_is_refused():
    class Peeking(StatelessPredictor):
        def __call__(self, tokens, lengths, *, key=None):
            return super().__call__(jnp.roll(tokens, -1, axis=1), lengths, key=key)

    model = small_model()
    model.predictor = Peeking(3, 4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="a Peeking, sees later labels"):
        model.loss(*pad(FEATURES), LABELS, COUNTS)


@pytest.mark.parametrize("joint", ["plain", "own"])
def test_a_batch_of_empty_transcripts_is_all_blanks(gated, joint):
    model, labels = gated if joint == "own" else small_model(), np.zeros((2, 0), np.int32)
    batch = *pad(FEATURES), labels, [0, 0]
    logits = model.joint(model.encode(*batch[:2])[0], model.predict(labels))
    blanks = jax.nn.log_softmax(logits)[:, :, 0, 0]
    expected = -np.array([blanks[0].sum(), blanks[1, :5].sum()])
    assert_close(nnkit.rnnt_loss(logits, [[], []], [8, 5]), expected)
    assert_close(model.loss(*batch), expected)
    assert_close(model.pruned_loss(*batch).pruned, expected)
    assert_close(model.align(*batch).scores, -expected)


def test_a_traced_length_beyond_its_axis_gives_nan():
    logits, labels = noise(0, 3, 4, 3, 3), np.ones((3, 2), np.int32)
    losses = jax.jit(nnkit.rnnt_loss)(logits, labels, np.array([5, 4, 4]), np.array([2, -1, 2]))
    assert np.isnan(losses).tolist() == [True, True, False]
