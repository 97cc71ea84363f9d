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
from nnkit._core.lengths import Lengths
from nnkit._core.sharding import sharded_by_compiler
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
    """The two terms of the pruned loss. Train on `pruned + 0.5 * simple`, or the like.

    Attributes:
        pruned: The joint's loss over the paths in the band, `[batch]`. It is at least the exact
            loss.
        simple: The loss of the simple joint, which chose the band, `[batch]`.
        starts: The band's first label position at each frame, `[batch, time]`.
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
    """Computes the RNN-T loss (Graves, 2012) from the joint network's logits.

    Args:
        logits: The joint's output for each frame after each number of labels,
            `[batch, time, labels + 1, tokens]`. They need not be normalised.
        labels: Each transcript's token ids, `[batch, labels]`, with no blanks. Padding may hold
            anything.
        frame_lengths: The number of valid frames in each utterance, `[batch]`; by default all.
        label_lengths: The number of valid labels in each utterance, `[batch]`; by default all.
        blank: The blank's index; a negative one counts from the end.
        fast_emit: FastEmit's λ (Yu et al., 2021), which favours early emission. It multiplies the
            gradient of emitting a label by 1 + λ, and leaves the value alone.

    Returns:
        The negative log-likelihood of each transcript, `[batch]`, in at least float32. It is
        infinite, with no gradient, where there is no path.

    Raises:
        ValueError: A shape is wrong, a label is the blank or out of range, or a length is beyond
            its axis. Traced labels and lengths cannot be checked, and give a loss of NaN instead.

    Example:
        >>> import numpy as np
        >>> import nnkit
        >>> logits = np.zeros((1, 2, 2, 3), np.float32)  # two frames, one label, three tokens
        >>> losses = nnkit.rnnt_loss(logits, labels=np.array([[2]]))
        >>> round(float(np.exp(-losses[0])) * 3**3, 3)  # two paths, each of three tokens
        2.0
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
    """Computes the exact RNN-T loss from the joint's two inputs, without storing its logits.

    It equals `rnnt_loss` of `joint(encoded[:, :, None], predicted[:, None])`. The joint runs on a
    few tiles of the lattice at a time, and again in the backward pass.

    Args:
        joint: The joint network after its projections, such as a `Joint`'s `weights`.
        encoded: The encoder's output, projected to the joint's width, `[batch, time, features]`.
        predicted: The predictor's output before each label and after the last, likewise projected,
            `[batch, labels + 1, features]`.
        labels: Each transcript's token ids, `[batch, labels]`, with no blanks. Padding may hold
            anything.
        frame_lengths: The number of valid frames in each utterance, `[batch]`; by default all.
        label_lengths: The number of valid labels in each utterance, `[batch]`; by default all.
        blank: The blank's index; a negative one counts from the end.
        fast_emit: FastEmit's λ (Yu et al., 2021), which favours early emission. It multiplies the
            gradient of emitting a label by 1 + λ, and leaves the value alone.

    Returns:
        The negative log-likelihood of each transcript, `[batch]`, in at least float32.

    Raises:
        ValueError: As for `rnnt_loss`.
    """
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
    """Computes the pruned RNN-T loss (Kuang et al., 2022), which runs the joint on a narrow band.

    A simple joint scores the whole lattice, and its posteriors choose the band.

    Args:
        joint: The joint network after its projections, such as a `Joint`'s `weights`.
        encoded: The encoder's output, projected to the joint's width, `[batch, time, features]`.
        predicted: The predictor's output before each label and after the last, likewise projected,
            `[batch, labels + 1, features]`.
        simple: Logits from the encoder alone, `[batch, time, tokens]`, and from the predictor
            alone, `[batch, labels + 1, tokens]`. Their sum is the simple joint.
        labels: Each transcript's token ids, `[batch, labels]`, with no blanks. Padding may hold
            anything.
        frame_lengths: The number of valid frames in each utterance, `[batch]`; by default all.
        label_lengths: The number of valid labels in each utterance, `[batch]`; by default all.
        width: The band's label positions at each frame, at least 2. An utterance with more than
            `width - 1` labels a frame has no such band, and gets the exact loss.
        smoothing: The share of the simple joint's log-probabilities that is the predictor's alone.
        blank: The blank's index; a negative one counts from the end.
        fast_emit: FastEmit's λ (Yu et al., 2021), which favours early emission. It multiplies the
            gradient of emitting a label by 1 + λ, and leaves the value alone.

    Returns:
        Each utterance's loss within the band, its simple joint's loss, and the band.

    Raises:
        ValueError: As for `rnnt_loss`.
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
    """Finds the likeliest path through each transcript's lattice: a forced alignment.

    Args:
        joint: The joint network after its projections, such as a `Joint`'s `weights`.
        encoded: The encoder's output, projected to the joint's width, `[batch, time, features]`.
        predicted: The predictor's output before each label and after the last, likewise projected,
            `[batch, labels + 1, features]`.
        labels: Each transcript's token ids, `[batch, labels]`, with no blanks. Padding may hold
            anything.
        frame_lengths: The number of valid frames in each utterance, `[batch]`; by default all.
        label_lengths: The number of valid labels in each utterance, `[batch]`; by default all.
        blank: The blank's index; a negative one counts from the end.

    Returns:
        The frame at which each label is emitted, and the path's log-probability.

    Raises:
        ValueError: As for `rnnt_loss`.
    """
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
    """Computes the posterior probability of each edge of each transcript's lattice.

    Args:
        joint: The joint network after its projections, such as a `Joint`'s `weights`.
        encoded: The encoder's output, projected to the joint's width, `[batch, time, features]`.
        predicted: The predictor's output before each label and after the last, likewise projected,
            `[batch, labels + 1, features]`.
        labels: Each transcript's token ids, `[batch, labels]`, with no blanks. Padding may hold
            anything.
        frame_lengths: The number of valid frames in each utterance, `[batch]`; by default all.
        label_lengths: The number of valid labels in each utterance, `[batch]`; by default all.
        blank: The blank's index; a negative one counts from the end.

    Returns:
        The posteriors of each node's blank and label, each `[batch, time, labels + 1]`.

    Raises:
        ValueError: As for `rnnt_loss`.
    """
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
