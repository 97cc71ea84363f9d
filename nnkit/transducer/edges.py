"""From a node's logits to the log-probabilities of its two edges, with no log-softmax stored."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nnkit.functional.rows import sum_dtype
from nnkit.transducer.lattice import Edges

Logits = Float[Array, "*nodes tokens"]


def edges_and_normalisers(
    logits: Logits, labels: Int[Array, "*#nodes"], blank: int
) -> tuple[Edges, Float[Array, "*nodes"]]:
    """For a forward pass that has a backward pass of its own."""
    labels = jnp.broadcast_to(labels, logits.shape[:-1])
    edges, (_, normalisers, _) = _forward(blank, logits, _normalisers_of(logits), labels)
    return edges, normalisers


def edges_of(
    logits: Logits, labels: Int[Array, "*#nodes"], blank: int, normalisers: Array | None = None
) -> Edges:
    """A node whose edges have no gradient gives its logits none, even if they are NaN.

    Args:
        normalisers: From `edges_and_normalisers`, if they are already known.
    """
    normalisers = _normalisers_of(logits) if normalisers is None else normalisers
    return _edges(blank, logits, normalisers, jnp.broadcast_to(labels, logits.shape[:-1]))


def _normalisers_of(logits: Logits) -> Float[Array, "*nodes"]:
    logits = lax.stop_gradient(logits)
    return jax.nn.logsumexp(logits.astype(sum_dtype(logits.dtype)), axis=-1)


@jax.custom_jvp
def _tied(logits: Logits, normalisers: Array) -> Array:
    """Known normalisers, with the derivative that they have. Second derivatives need it."""
    return normalisers


@_tied.defjvp
def _(primals: tuple[Logits, Array], tangents: tuple[Logits, Array]) -> tuple[Array, Array]:
    normalisers = _tied(*primals)
    probabilities = jnp.nan_to_num(jnp.exp(primals[0] - normalisers[..., None]), posinf=0)
    return normalisers, (probabilities * tangents[0]).sum(axis=-1)


def _forward(blank: int, logits: Logits, normalisers: Array, labels: Array) -> tuple[Edges, tuple]:
    normalisers = _tied(logits, normalisers)
    label = jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]
    picked = (each.astype(normalisers.dtype) for each in (logits[..., blank], label))
    return Edges(*(each - normalisers for each in picked)), (logits, normalisers, labels)


def _backward(blank: int, saved: tuple, d_edges: Edges) -> tuple[Logits, None, None]:
    logits, normalisers, labels = saved
    d_blank, d_label = (each[..., None] for each in d_edges)
    token = lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1)
    probabilities = jnp.exp(logits.astype(normalisers.dtype) - normalisers[..., None])
    d_normaliser = d_blank + d_label
    used: Bool[Array, "*nodes 1"] = d_normaliser != 0
    d_logits = (
        jnp.where(token == blank, d_blank, 0)
        + jnp.where(token == labels[..., None], d_label, 0)
        - jnp.where(used, d_normaliser * probabilities, 0)
    )
    return d_logits.astype(logits.dtype), None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _edges(blank: int, logits: Logits, normalisers: Array, labels: Array) -> Edges:
    return _forward(blank, logits, normalisers, labels)[0]


_edges.defvjp(_forward, _backward)
