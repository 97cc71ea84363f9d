"""Cross-entropy against the alignments, summed over a batch's frames."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit.graph import Network, NetworkState
from nnkit.training.tasks.hybrid.batches import FrameBatch
from nnkit.training.tasks.kaldi import dropout


class Carry(NamedTuple):
    """What streams take from one step to the next. No gradient goes back through it.

    Attributes:
        scored: How many labels of each row's utterance have had their outputs. That lags behind
            the input by the network's look-ahead.
    """

    state: NetworkState
    scored: Int[Array, " batch"]


class LossInputs(NamedTuple):
    """`offsets` are added to the outputs; see `priors.prior_offsets`."""

    batch: FrameBatch
    dropout: dict[str, float]
    offsets: Float[np.ndarray, " pdfs"]
    carry: Carry | None = None


def first_carry(network: Network, batch: FrameBatch) -> Carry:
    state = network.initial_state(batch.inputs, outputs=network.signature().output)
    return Carry(state, jnp.zeros(len(batch.lengths), jnp.int32))


def cross_entropy(
    network: Network, inputs: LossInputs, key: PRNGKeyArray | None
) -> tuple[Array, tuple[tuple, Carry | None]]:
    """The loss; and it again with the counts of frames and of correct ones, and the next carry.

    `network` is a step's own copy, and gives logits or log-probabilities.
    """
    (batch, proportions, offsets, carry), output = inputs, network.signature().output
    state = None if carry is None else carry.state
    with dropout.applied(network, proportions):
        result = network(batch.inputs, batch.lengths, output, state, final=batch.final, key=key)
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
    return loss, ((loss, valid.sum(), correct), carry)


def without_nan(carry: Carry) -> Carry:
    """Or one step that is not finite would spoil its streams' later ones."""

    def cleared(leaf: Array) -> Array:
        floating = jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.where(jnp.isfinite(leaf), leaf, 0) if floating else leaf

    return jax.tree.map(cleared, carry)
