"""The pruned loss's parts (Kuang et al., 2022): a simple joint's lattice, and the band it picks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nnkit.functional.log_space import IMPOSSIBLE
from nnkit.functional.rows import sum_dtype
from nnkit.functional.sequences import zero_padding
from nnkit.transducer.edges import edges_of
from nnkit.transducer.fused import fused_edges
from nnkit.transducer.joint_weights import JointWeights
from nnkit.transducer.lattice import Edges, Targets


def simple_edges(
    acoustic: Float[Array, "batch time tokens"],
    language: Float[Array, "batch positions tokens"],
    targets: Targets,
    smoothing: float | Array,
) -> Edges:
    """The edges of the logits `acoustic[t] + language[u]`, whose normalisers are one product.

    `smoothing` is the share of each log-probability that comes from `language` alone.
    """
    dtype = sum_dtype(jnp.result_type(acoustic, language))
    acoustic = zero_padding(acoustic, targets.frame_lengths).astype(dtype)
    language = zero_padding(language, targets.label_lengths + 1).astype(dtype)
    acoustic -= lax.stop_gradient(acoustic.max(axis=-1, keepdims=True))
    language = jax.nn.log_softmax(language)
    sums = jnp.einsum(
        "btv,buv->btu", jnp.exp(acoustic), jnp.exp(language), precision=lax.Precision.HIGHEST
    )
    # The root keeps the derivative finite too, where the two sides wholly disagree.
    normalisers = jnp.log(sums + jnp.finfo(dtype).tiny ** 0.5)

    def edge(of_frames: Array, of_positions: Array) -> Array:
        return (1 - smoothing) * (of_frames - normalisers) + of_positions[:, None]

    labels, blank = targets.labels, targets.blank
    return Edges(
        edge(acoustic[:, :, blank, None], language[:, :, blank]),
        edge(
            jnp.take_along_axis(acoustic, labels[:, None], axis=2),
            jnp.take_along_axis(language, labels[..., None], axis=2)[..., 0],
        ),
    )


def band_starts(occupancy: Edges, targets: Targets, width: int) -> Int[Array, "batch time"]:
    """Each frame's first position, for a band that holds most of the paths and at least one."""
    _, time, positions = occupancy.blank.shape
    # A frame's paths stay in the band if they leave it by a blank, and did not enter from below.
    below = jnp.pad(jnp.cumsum(occupancy.blank, axis=2), ((0, 0), (0, 0), (1, 0)))
    entering = jnp.pad(occupancy.label, ((0, 0), (0, 0), (1, 0)))[:, :, : positions - width + 1]
    starts = (below[:, :, width:] - below[:, :, :-width] - entering).argmax(axis=2)

    last = jnp.maximum(targets.label_lengths + 1 - width, 0)[:, None]
    frames = jnp.arange(time, dtype=jnp.int32)[None]
    climb = (width - 1) * frames
    to_go = (width - 1) * jnp.maximum(targets.frame_lengths[:, None] - 1 - frames, 0)
    starts = jnp.minimum(jnp.maximum(starts.astype(jnp.int32), last - to_go), climb)
    starts = lax.cummax(jnp.minimum(starts, last), axis=1)
    # Consecutive frames have to overlap.
    return lax.cummax(starts - climb, axis=1, reverse=True) + climb


def banded_edges(
    joint: JointWeights,
    encoded: Float[Array, "batch time features"],
    predicted: Float[Array, "batch positions features"],
    targets: Targets,
    starts: Int[Array, "batch time"],
    width: int,
) -> Edges:
    """The joint's edges inside the band, and impossible ones outside it.

    An utterance with too many labels for any band of this width keeps its whole lattice.
    """
    batch, positions = targets.labels.shape
    fits = _fits(targets, width)
    others = replace(targets, frame_lengths=jnp.where(fits, 0, targets.frame_lengths))
    whole = fused_edges(joint, encoded, predicted, others)

    joint, encoded, predicted = joint.widened(encoded, predicted)
    band = jnp.arange(batch)[:, None, None], starts[..., None] + jnp.arange(width)[None, None]
    encoded = zero_padding(encoded, targets.frame_lengths)
    predicted = zero_padding(predicted, targets.label_lengths + 1)
    inside = edges_of(
        joint(encoded[:, :, None], predicted[band]), targets.labels[band], targets.blank
    )
    offsets = jnp.arange(positions)[None, None] - starts[..., None]

    def spread(inside: Array, whole: Array) -> Array:
        at_offset = offsets[..., None] == jnp.arange(width)[None, None, None]
        values = jnp.where(at_offset, inside[:, :, None], 0).sum(axis=-1)
        return jnp.where(fits[:, None, None], values, whole)

    return within_band(jax.tree.map(spread, inside, whole), targets, starts, width)


def within_band(
    edges: Edges, targets: Targets, starts: Int[Array, "batch time"], width: int
) -> Edges:
    """Makes the edges outside the band impossible, in the utterances that have a band."""
    offsets = jnp.arange(targets.labels.shape[1])[None, None] - starts[..., None]
    kept = ((offsets >= 0) & (offsets < width)) | ~_fits(targets, width)[:, None, None]
    return Edges(*(jnp.where(kept, each, IMPOSSIBLE) for each in edges))


def _fits(targets: Targets, width: int) -> Bool[Array, " batch"]:
    return targets.label_lengths <= (width - 1) * targets.frame_lengths
