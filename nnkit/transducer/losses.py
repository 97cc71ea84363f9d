"""The transducer's losses and forced alignment, as pure functions.

Each loss is per utterance: the negative log-likelihood of its transcript, in at least float32.
Padding may hold anything. A transcript with the blank or an id out of range, or a length beyond its
axis, is a `ValueError`, or, if it is traced and so cannot be checked, has a loss of NaN.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from nnkit._core.checks import check_range, check_size
from nnkit._core.sharding import sharded_by_compiler
from nnkit.functional.sequences import Lengths
from nnkit.functional.transcripts import checked_blank
from nnkit.transducer.joint_weights import JointWeights
from nnkit.transducer.lattice import (
    Alignment,
    Edges,
    best_path,
    guiding_occupancy,
    hastened,
    lattice_loss,
    occupancy,
)
from nnkit.transducer.pruned import band_starts, simple_edges
from nnkit.transducer.sources import Encoded, JointInputs, Labels, Logits, Predicted, Source


class PrunedLoss(NamedTuple):
    """Train on `pruned + 0.5 * simple`, or the like.

    Attributes:
        pruned: The joint's loss over the paths in the band. It is at least the exact loss.
        simple: The loss of the simple joint, which chose the band.
        starts: The band's first position at each frame.
    """

    pruned: Float[Array, " batch"]
    simple: Float[Array, " batch"]
    starts: Int[Array, "batch time"]


def rnnt_loss(
    logits: Float[ArrayLike, "batch time labels+1 tokens"],
    labels: Labels,
    frame_lengths: Lengths | None = None,
    label_lengths: Lengths | None = None,
    *,
    blank: int = 0,
    fast_emit: float = 0.0,
) -> Float[Array, " batch"]:
    """The RNN-T loss (Graves, 2012).

    Args:
        logits: The joint's output for each frame, after each number of labels.
        labels: Each transcript's ids.
        frame_lengths: Valid frames per utterance; all by default.
        label_lengths: Valid labels per utterance; all by default.
        blank: The blank's index; a negative one counts from the end.
        fast_emit: FastEmit's λ (Yu et al., 2021), which favours early emission. It multiplies the
            gradient of emitting a label by 1 + λ, and leaves the value alone.
    """
    source = Logits.checked(logits, labels, frame_lengths, label_lengths, blank)
    return exact_loss(source, blank, fast_emit)


def fused_rnnt_loss(
    joint: JointWeights,
    encoded: Encoded,
    predicted: Predicted,
    labels: Labels,
    frame_lengths: Lengths | None = None,
    label_lengths: Lengths | None = None,
    *,
    blank: int = 0,
    fast_emit: float = 0.0,
) -> Float[Array, " batch"]:
    """`rnnt_loss` of `joint(encoded[:, :, None], predicted[:, None])`, which is never formed."""
    source = JointInputs.checked(
        joint, encoded, predicted, labels, frame_lengths, label_lengths, blank
    )
    return exact_loss(source, blank, fast_emit)


def pruned_rnnt_loss(
    joint: JointWeights,
    encoded: Encoded,
    predicted: Predicted,
    simple: tuple[Float[Array, "batch time tokens"], Float[Array, "batch labels+1 tokens"]],
    labels: Labels,
    frame_lengths: Lengths | None = None,
    label_lengths: Lengths | None = None,
    *,
    width: int = 5,
    smoothing: float = 0.25,
    blank: int = 0,
    fast_emit: float = 0.0,
) -> PrunedLoss:
    """The pruned loss (Kuang et al., 2022), which runs the joint on a band of the lattice.

    Args:
        simple: Logits from the encoder alone and from the predictor alone. Their sum is the
            simple joint.
        width: The band's positions at each frame. An utterance with more than `width - 1` labels
            a frame has no such band, and gets the exact loss.
        smoothing: The share of the simple joint's log-probabilities that is the predictor's alone.

    See `fused_rnnt_loss` for the rest.
    """
    source = JointInputs.checked(
        joint, encoded, predicted, labels, frame_lengths, label_lengths, blank
    )
    return pruned_loss(source, simple, blank, width, smoothing, fast_emit)


def rnnt_align(
    joint: JointWeights,
    encoded: Encoded,
    predicted: Predicted,
    labels: Labels,
    frame_lengths: Lengths | None = None,
    label_lengths: Lengths | None = None,
    *,
    blank: int = 0,
) -> Alignment:
    """Forced alignment: when the likeliest path emits each label. See `fused_rnnt_loss`."""
    source = JointInputs.checked(
        joint, encoded, predicted, labels, frame_lengths, label_lengths, blank
    )
    return alignment(source, blank=blank)


def rnnt_occupancy(
    joint: JointWeights,
    encoded: Encoded,
    predicted: Predicted,
    labels: Labels,
    frame_lengths: Lengths | None = None,
    label_lengths: Lengths | None = None,
    *,
    blank: int = 0,
) -> Edges:
    """The posterior of each node's blank and label, as `[batch, time, labels + 1]` each."""
    source = JointInputs.checked(
        joint, encoded, predicted, labels, frame_lengths, label_lengths, blank
    )
    return posteriors(source, blank=blank)


def exact_loss(source: Source, blank: int, fast_emit: float = 0.0) -> Float[Array, " batch"]:
    check_range("fast_emit", fast_emit, 0)
    return _loss(source, fast_emit, blank=blank)


def pruned_loss(
    source: Source,
    simple: tuple[Array, Array],
    blank: int,
    width: int,
    smoothing: float,
    fast_emit: float,
) -> PrunedLoss:
    check_range("fast_emit", fast_emit, 0)
    check_range("smoothing", smoothing, 0, 1, below=True)
    check_size("width", width)
    check_range("width", width, 2)
    batch, time, positions, tokens = source.shape
    expected = [(batch, time, tokens), (batch, positions, tokens)]
    if (shapes := [jnp.shape(each) for each in simple]) != expected:
        raise ValueError(f"simple has shapes {shapes}, expected {expected}.")
    width = min(width, positions)
    return _pruned_loss(source, tuple(simple), fast_emit, smoothing, blank=blank, width=width)


def _compiled(function: Callable) -> Callable:
    """Jits a function of a source, whose results have the batch first."""

    def run(source: Source, *others: Any, blank: int, **settings: int) -> Any:
        bound = partial(function, blank=checked_blank(blank, source.shape[3]), **settings)
        return sharded_by_compiler(bound, source.batched, 0)(source, *others)

    run.__name__ = function.__name__
    return jax.jit(run, static_argnames=("blank", "width"))


@_compiled
def _loss(source: Source, fast_emit: float, *, blank: int) -> Array:
    return lattice_loss(source.edges(blank), source.targets, fast_emit)


@_compiled
def _pruned_loss(
    source: Source,
    simple: tuple[Array, Array],
    fast_emit: float,
    smoothing: float,
    *,
    blank: int,
    width: int,
) -> PrunedLoss:
    targets = source.targets
    guide = simple_edges(*simple, targets, blank, smoothing)
    likelihood, shares = guiding_occupancy(hastened(guide, fast_emit), targets)
    starts = band_starts(shares, targets, width)
    edges = source.banded_edges(blank, starts, width)
    return PrunedLoss(lattice_loss(edges, targets, fast_emit), -likelihood, starts)


@_compiled
def alignment(source: Source, *, blank: int) -> Alignment:
    return best_path(source.edges(blank), source.targets)


@_compiled
def posteriors(source: Source, *, blank: int) -> Edges:
    return occupancy(source.edges(blank), source.targets)[1]
