"""The transducer's losses and forced alignment, as pure functions.

Each loss is per utterance: the negative log-likelihood of its transcript, in at least float32.
Padding may hold anything. A transcript with the blank or an id out of range is a `ValueError`,
or, if it is traced and so cannot be checked, has a loss of NaN.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from nnkit.functional.checks import check_range, check_size
from nnkit.functional.sequences import Lengths
from nnkit.functional.sharding import sharded_by_compiler
from nnkit.transducer.edges import edges_of
from nnkit.transducer.fused import fused_edges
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
from nnkit.transducer.pruned import band_starts, banded_edges, simple_edges
from nnkit.transducer.transcripts import Targets, checked_blank, checked_targets

Labels = Int[ArrayLike, "batch labels"]
Encoded = Float[Array, "batch time features"]
Predicted = Float[Array, "batch labels+1 features"]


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


class _Sides(NamedTuple):
    joint: JointWeights
    encoded: Encoded
    predicted: Predicted
    targets: Targets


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
    logits = jnp.asarray(logits)
    if logits.ndim != 4 or 0 in logits.shape[2:]:
        raise ValueError(
            f"logits has shape {logits.shape}, expected (batch, time, labels + 1, tokens)."
        )
    check_range("fast_emit", fast_emit, 0)
    blank = checked_blank(blank, logits.shape[3])
    targets = checked_targets(labels, frame_lengths, label_lengths, logits.shape, blank)
    return _loss(logits, targets, fast_emit, blank=blank)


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
    check_range("fast_emit", fast_emit, 0)
    sides, blank = _checked(joint, encoded, predicted, labels, frame_lengths, label_lengths, blank)
    return _fused_loss(sides, fast_emit, blank=blank)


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
    check_range("fast_emit", fast_emit, 0)
    check_range("smoothing", smoothing, 0, 1, below=True)
    check_size("width", width)
    check_range("width", width, 2)
    sides, blank = _checked(joint, encoded, predicted, labels, frame_lengths, label_lengths, blank)
    expected = [(*each.shape[:2], joint.tokens) for each in sides[1:3]]
    if (shapes := [jnp.shape(each) for each in simple]) != expected:
        raise ValueError(f"simple has shapes {shapes}, expected {expected}.")
    width = min(width, sides.predicted.shape[1])
    return _pruned_loss(sides, tuple(simple), fast_emit, smoothing, blank=blank, width=width)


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
    sides, blank = _checked(joint, encoded, predicted, labels, frame_lengths, label_lengths, blank)
    return _align(sides, blank=blank)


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
    sides, blank = _checked(joint, encoded, predicted, labels, frame_lengths, label_lengths, blank)
    return _occupancy(sides, blank=blank)


def _checked(
    joint: JointWeights,
    encoded: Encoded,
    predicted: Predicted,
    labels: Labels,
    frame_lengths: Lengths | None,
    label_lengths: Lengths | None,
    blank: int,
) -> tuple[_Sides, int]:
    if not isinstance(joint, JointWeights):
        raise ValueError(
            f"joint is a {type(joint).__name__}, expected JointWeights, such as a Joint's weights."
        )
    encoded, predicted = jnp.asarray(encoded), jnp.asarray(predicted)
    for name, array, axis in ("encoded", encoded, "time"), ("predicted", predicted, "labels + 1"):
        if array.ndim != 3 or array.shape[::2] != (len(encoded), joint.features):
            raise ValueError(
                f"{name} has shape {array.shape}, expected (batch, {axis}, {joint.features})."
            )
    blank = checked_blank(blank, joint.tokens)
    shape = (*encoded.shape[:2], predicted.shape[1], joint.tokens)
    targets = checked_targets(labels, frame_lengths, label_lengths, shape, blank)
    return _Sides(joint, encoded, predicted, targets), blank


def _compiled(function: Callable) -> Callable:
    """Jits a function of logits or sides, whose results have the batch first."""

    def run(first: Any, *others: Any, **settings: int) -> Any:
        batched = first.encoded if isinstance(first, _Sides) else first
        return sharded_by_compiler(partial(function, **settings), batched, 0)(first, *others)

    run.__name__ = function.__name__
    return jax.jit(run, static_argnames=("blank", "width"))


@_compiled
def _loss(logits: Array, targets: Targets, fast_emit: float, *, blank: int) -> Array:
    return lattice_loss(edges_of(logits, targets.labels[:, None], blank), targets, fast_emit)


@_compiled
def _fused_loss(sides: _Sides, fast_emit: float, *, blank: int) -> Array:
    return lattice_loss(fused_edges(*sides, blank), sides.targets, fast_emit)


@_compiled
def _pruned_loss(
    sides: _Sides,
    simple: tuple[Array, Array],
    fast_emit: float,
    smoothing: float,
    *,
    blank: int,
    width: int,
) -> PrunedLoss:
    targets = sides.targets
    guide = simple_edges(*simple, targets, blank, smoothing)
    likelihood, posteriors = guiding_occupancy(hastened(guide, fast_emit), targets)
    starts = band_starts(posteriors, targets, width)
    edges = banded_edges(*sides, blank, starts, width)
    return PrunedLoss(lattice_loss(edges, targets, fast_emit), -likelihood, starts)


@_compiled
def _align(sides: _Sides, *, blank: int) -> Alignment:
    return best_path(fused_edges(*sides, blank), sides.targets)


@_compiled
def _occupancy(sides: _Sides, *, blank: int) -> Edges:
    return occupancy(fused_edges(*sides, blank), sides.targets)[1]
