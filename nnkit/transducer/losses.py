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
from nnkit.transducer.joint_weights import JointWeights
from nnkit.transducer.lattice import (
    Alignment,
    Edges,
    Labels,
    best_path,
    constant_occupancy,
    lattice_loss,
    occupancy,
    with_fast_emit,
)
from nnkit.transducer.logits import Encoded, FullLogits, FusedLogits, LatticeLogits, Predicted
from nnkit.transducer.pruned import band_starts, simple_edges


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
    return exact_loss(FullLogits.of(logits, labels, frame_lengths, label_lengths, blank), fast_emit)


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
    logits = FusedLogits.of(joint, encoded, predicted, labels, frame_lengths, label_lengths, blank)
    return exact_loss(logits, fast_emit)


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
    logits = FusedLogits.of(joint, encoded, predicted, labels, frame_lengths, label_lengths, blank)
    return pruned_loss(logits, simple, width, smoothing, fast_emit)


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
    logits = FusedLogits.of(joint, encoded, predicted, labels, frame_lengths, label_lengths, blank)
    return alignment(logits)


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
    logits = FusedLogits.of(joint, encoded, predicted, labels, frame_lengths, label_lengths, blank)
    return posteriors(logits)


def exact_loss(logits: LatticeLogits, fast_emit: float = 0.0) -> Float[Array, " batch"]:
    check_range("fast_emit", fast_emit, 0)
    return _loss(logits, fast_emit)


def pruned_loss(
    logits: LatticeLogits,
    simple: tuple[Array, Array],
    width: int,
    smoothing: float,
    fast_emit: float,
) -> PrunedLoss:
    check_range("fast_emit", fast_emit, 0)
    check_range("smoothing", smoothing, 0, 1, below=True)
    check_size("width", width)
    check_range("width", width, 2)
    batch, positions = logits.targets.labels.shape
    expected = [(batch, size, logits.targets.tokens) for size in (logits.targets.time, positions)]
    if (shapes := [jnp.shape(each) for each in simple]) != expected:
        raise ValueError(f"simple has shapes {shapes}, expected {expected}.")
    return _pruned_loss(logits, tuple(simple), fast_emit, smoothing, width=min(width, positions))


def _compiled(function: Callable) -> Callable:
    """Jits a function of a lattice's logits, whose results have the batch first."""

    def run(logits: LatticeLogits, *others: Any, **settings: int) -> Any:
        batch = logits.logits if isinstance(logits, FullLogits) else logits.encoded
        return sharded_by_compiler(partial(function, **settings), batch, 0)(logits, *others)

    run.__name__ = function.__name__
    return jax.jit(run, static_argnames="width")


@_compiled
def _loss(logits: LatticeLogits, fast_emit: float) -> Array:
    return lattice_loss(logits.edges(), logits.targets, fast_emit)


@_compiled
def _pruned_loss(
    logits: LatticeLogits,
    simple: tuple[Array, Array],
    fast_emit: float,
    smoothing: float,
    width: int,
) -> PrunedLoss:
    targets = logits.targets
    guide = simple_edges(*simple, targets, smoothing)
    likelihood, shares = constant_occupancy(with_fast_emit(guide, fast_emit), targets)
    starts = band_starts(shares, targets, width)
    edges = logits.banded_edges(starts, width)
    return PrunedLoss(lattice_loss(edges, targets, fast_emit), -likelihood, starts)


@_compiled
def alignment(logits: LatticeLogits) -> Alignment:
    return best_path(logits.edges(), logits.targets)


@_compiled
def posteriors(logits: LatticeLogits) -> Edges:
    return occupancy(logits.edges(), logits.targets)[1]
