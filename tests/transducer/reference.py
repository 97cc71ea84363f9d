"""Brute force over every alignment, and small models."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnkit import transducer
from nnkit.transducer import Joint, JointWeights, LSTMPredictor, StatelessPredictor, Transducer
from tests.helpers import noise


def alignments(time, count):
    """Each as the frames of its labels."""
    return list(itertools.combinations_with_replacement(range(time), count))


def path_scores(log_probs, labels, blank):
    """Of one unpadded utterance, in the order of `alignments`."""
    paths = np.array(alignments(len(log_probs), len(labels)), int)
    times, positions = np.arange(len(log_probs))[None], np.arange(len(labels))[None]
    emitted = (paths[:, None, :] <= times[..., None]).sum(axis=2)
    labels = np.array(labels, int)[None]
    return log_probs[times, emitted, blank].sum(1) + log_probs[paths, positions, labels].sum(1)


def enumerated_loss(logits, labels, frame_lengths, label_lengths, blank=0):
    losses = []
    for row, ids, time, count in zip(logits, labels, frame_lengths, label_lengths, strict=True):
        log_probs = jax.nn.log_softmax(row[:time, : count + 1])
        losses.append(-jax.nn.logsumexp(path_scores(log_probs, ids[:count], blank)))
    return jnp.stack(losses)


def random_labels(seed, batch, count, tokens, blank=0):
    ids = np.random.default_rng(seed).integers(tokens - 1, size=(batch, count))
    return (ids + (ids >= blank % tokens)).astype(np.int32)


def random_sides(seed, batch, time, count, tokens, features=6, rank=None, **options):
    bottleneck = None if rank is None else noise(seed + 1, features, rank)
    kernel, bias = noise(seed, rank or features, tokens), noise(seed + 2, tokens)
    joint = JointWeights(kernel, bias, bottleneck, **options)
    return (
        joint,
        noise(seed + 3, batch, time, features),
        noise(seed + 4, batch, count + 1, features),
    )


def logits_of(joint, encoded, predicted):
    """Written apart from `JointWeights.__call__`."""
    total = encoded[:, :, None] + predicted[:, None]
    hidden = jnp.tanh(total) if joint.activation == "tanh" else jnp.where(total > 0, total, 0)
    kernel = joint.kernel if joint.bottleneck is None else joint.bottleneck @ joint.kernel
    return hidden @ kernel + joint.bias[None, None, None]


def small_model(tokens=3, predictor="lstm", seed=0, blank=0, sharpness=2.0, blank_bias=0.0):
    """Its encoder's frames, and so a search's, are five wide."""
    rngs = nnx.Rngs(seed)
    if predictor == "lstm":
        predictor = LSTMPredictor(tokens, 4, layers=2, dropout=0.3, rngs=rngs)
    else:
        predictor = StatelessPredictor(tokens, 4, context=2, dropout=0.3, rngs=rngs)
    joint = Joint(6, tokens, encoder_features=5, predictor_features=4, rngs=rngs)
    joint.kernel[...] *= sharpness
    joint.predictor_projection.kernel[...] *= 3
    joint.bias[...] = joint.bias[...].at[blank].set(blank_bias)
    simple_joint = transducer.SimpleJoint(joint, rngs=rngs)
    encoder = nnx.Linear(3, 5, rngs=rngs)
    model = Transducer(encoder, predictor, joint, blank=blank, simple_joint=simple_joint)
    model.eval()
    return model


def lattices(model, encoded, transcripts):
    """Each transcript's log-probabilities at every node of one utterance, in NumPy."""
    labels = np.full((len(transcripts), max(16, *map(len, transcripts))), -1)
    for row, ids in zip(labels, transcripts, strict=True):
        row[: len(ids)] = ids
    predicted = model.predict(labels, list(map(len, transcripts)))
    logits = model.joint(jnp.repeat(encoded[None], len(labels), axis=0), predicted)
    return np.asarray(jax.nn.log_softmax(logits), np.float64)
