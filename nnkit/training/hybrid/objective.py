"""Cross-entropy against the alignments, summed over a batch's frames."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit._core.scoring import FrameScore
from nnkit.graph import Network
from nnkit.graph.run.streams import NetworkState
from nnkit.training.hybrid.batches import FrameBatch
from nnkit.training.hybrid.dropout import set_proportions
from nnkit.training.hybrid.ports import Ports


class Carry(NamedTuple):
    """What streams take from one step to the next. No gradient goes back through it.

    Attributes:
        scored: How many labels of each row's utterance have had their outputs. That lags behind
            the input by the network's look-ahead.
    """

    state: NetworkState
    scored: Int[Array, " batch"]


class Step(NamedTuple):
    """`offsets` are added to the outputs; see `priors.prior_offsets`."""

    batch: FrameBatch
    dropout: dict[str, float]
    offsets: Float[np.ndarray, " pdfs"]
    carry: Carry | None = None


class Totals(NamedTuple):
    loss: Float[Array, ""]
    correct: Int[Array, ""]
    frames: Int[Array, ""]


def first_carry(network: Network, batch: FrameBatch) -> Carry:
    state = network.initial_state(batch.inputs, outputs=Ports.of(network).output)
    return Carry(state, jnp.zeros(len(batch.lengths), jnp.int32))


def cross_entropy(
    network: Network, step: Step, key: PRNGKeyArray | None
) -> tuple[Array, tuple[Totals, Carry | None]]:
    """`network` is a step's own copy, and gives logits or log-probabilities."""
    (batch, dropout, offsets, carry), output = step, Ports.of(network).output
    own_dropout = set_proportions(network, dropout)
    state = None if carry is None else carry.state
    result = network(batch.inputs, batch.lengths, output, state, final=batch.final, key=key)
    # Or the gradient would carry the traced ones back to the model, as it does batch statistics.
    set_proportions(network, own_dropout)
    log_probs = jax.nn.log_softmax(result.outputs[output].astype(jnp.float32) + offsets[None, None])
    times = jnp.broadcast_to(jnp.arange(log_probs.shape[1]), log_probs.shape[:2])
    valid = times < result.lengths[:, None]
    if carry is not None and batch.final is not None:
        times += carry.scored[:, None]
        scored = jnp.where(batch.final, 0, carry.scored + result.lengths)
        # In the types that it came with, which a narrower compute type would change.
        carry = jax.tree.map(
            lambda new, old: new.astype(old.dtype), Carry(result.state, scored), carry
        )
    labels = jnp.take_along_axis(batch.labels, times, axis=1, mode="clip")
    chosen = jnp.take_along_axis(log_probs, labels[..., None], axis=2)[..., 0]
    loss = -jnp.sum(chosen, where=valid)
    correct = jnp.sum(log_probs.argmax(axis=2) == labels, where=valid)
    return loss, (Totals(loss, correct, valid.sum()), carry)


def without_nan(carry: Carry) -> Carry:
    """Or one step that is not finite would spoil its streams' later ones."""

    def cleared(leaf: Array) -> Array:
        floating = jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.where(jnp.isfinite(leaf), leaf, 0) if floating else leaf

    return jax.tree.map(cleared, carry)


def score(batches: Iterable[Totals]) -> FrameScore:
    loss, correct, frames = np.array(list(batches), np.float64).sum(axis=0)
    return FrameScore(float(loss / frames), float(correct / frames))
