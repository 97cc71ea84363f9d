"""The transducer's lattice, and the one recursion that every loss and the alignment share.

Node `(t, u)` has seen `t` frames and emitted `u` labels. A blank leads from it to `(t + 1, u)`,
and the next label to `(t, u + 1)`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from nnkit._core.checks import is_traced
from nnkit._core.lengths import Lengths
from nnkit._core.sharding import vary_like
from nnkit._core.transcripts import checked_blank, checked_transcripts
from nnkit._core.xla import on_accelerator, step_barrier
from nnkit.functional import frame_mask
from nnkit.functional.log_space import IMPOSSIBLE, log_add, log_likelihoods

Labels = Int[ArrayLike, "batch labels"]

# Diagonals that a GPU starts together.
ACCELERATOR_UNROLL = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Targets:
    """What fixes each utterance's lattice: its `Transcripts`, and the sizes of the axes.

    Attributes:
        labels: The label that leaves each position, or the blank where none does.
    """

    labels: Int[Array, "batch positions"]
    frame_lengths: Int[Array, " batch"]
    label_lengths: Int[Array, " batch"]
    well_formed: Bool[Array, " batch"]
    time: int = field(metadata={"static": True})
    tokens: int = field(metadata={"static": True})
    blank: int = field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        labels: Labels,
        frame_lengths: Lengths | None,
        label_lengths: Lengths | None,
        blank: int,
    ) -> Self:
        """Checks a caller's arguments against the logits' `shape`, whether or not those exist."""
        batch, time, positions, tokens = shape
        blank = checked_blank(blank, tokens)
        found = jnp.asarray(labels).shape if is_traced(labels) else np.shape(labels)
        if found != (batch, positions - 1):
            raise ValueError(
                f"labels has shape {found}, expected {(batch, positions - 1)}: the predictor has "
                "one position more than there are labels, for the start."
            )
        ids, frames, counts, well_formed = checked_transcripts(
            labels, frame_lengths, label_lengths, (batch, time, tokens), blank
        )
        ids = jnp.pad(ids, ((0, 0), (0, 1)), constant_values=blank)
        return cls(ids, frames, counts, well_formed, time, tokens, blank)

    def nodes(self) -> Bool[Array, "batch time positions"]:
        """True where a node is not padding."""
        positions = frame_mask(self.label_lengths + 1, self.labels.shape[1])
        return frame_mask(self.frame_lengths, self.time)[:, :, None] & positions[:, None, :]


class Edges(NamedTuple):
    """A value for each of the two edges that leave each node of a transducer's lattice.

    Node `(t, u)` has seen `t` frames and emitted `u` labels. The values are posterior probabilities
    as `rnnt_occupancy` returns them, and log-probabilities inside a loss.

    Attributes:
        blank: For the blank, which leads to `(t + 1, u)`; `[batch, time, labels + 1]`.
        label: For the next label, which leads to `(t, u + 1)`; the same shape.
    """

    blank: Float[Array, "*nodes"]
    label: Float[Array, "*nodes"]


class Alignment(NamedTuple):
    """The likeliest path through each utterance's lattice.

    Attributes:
        frames: The frame at which each label is emitted, `[batch, labels]`; -1 on padding, or if
            there is no path.
        scores: The path's log-probability, `[batch]`.
    """

    frames: Int[Array, "batch labels"]
    scores: Float[Array, " batch"]


def lattice_loss(
    edges: Edges, targets: Targets, fast_emit: float | Array = 0.0
) -> Float[Array, " batch"]:
    """The negative log of the sum over all paths."""
    return -_total(with_fast_emit(edges, fast_emit), targets, log_add)


def with_fast_emit(edges: Edges, fast_emit: float | Array) -> Edges:
    """The same values, with the label edges' gradient multiplied by `1 + fast_emit`."""
    label = jnp.maximum(edges.label, IMPOSSIBLE)
    return Edges(edges.blank, label + fast_emit * (label - lax.stop_gradient(label)))


def occupancy(edges: Edges, targets: Targets) -> tuple[Float[Array, " batch"], Edges]:
    """The log-likelihoods, and the posterior probability of taking each edge."""
    return _with_gradient(edges, targets, log_add)


@jax.custom_jvp
def constant_occupancy(edges: Edges, targets: Targets) -> tuple[Float[Array, " batch"], Edges]:
    """`occupancy`, whose posteriors are constants. They give the gradient, with no more sweeps."""
    return occupancy(edges, targets)


@constant_occupancy.defjvp
def _(primals: tuple[Edges, Targets], tangents: tuple[Edges, Targets]) -> tuple[tuple, tuple]:
    totals, posteriors = occupancy(*primals)
    change = posteriors.blank * tangents[0].blank + posteriors.label * tangents[0].label
    return (totals, posteriors), (change.sum(axis=(1, 2)), jax.tree.map(jnp.zeros_like, posteriors))


def best_path(edges: Edges, targets: Targets) -> Alignment:
    scores, taken = _with_gradient(edges, targets, _better)
    emitted = taken.label[:, :, :-1]
    times = jnp.arange(emitted.shape[1])[None, :, None]
    return Alignment(jnp.where(emitted > 0, times, -1).max(axis=1, initial=-1), scores)


def _with_gradient(edges: Edges, targets: Targets, add: Callable) -> tuple[Array, Edges]:
    totals, pull_back = jax.vjp(lambda edges: _total(edges, targets, add), edges)
    return totals, pull_back(jnp.ones_like(totals))[0]


def _total(edges: Edges, targets: Targets, add: Callable[[Array, Array], Array]) -> Array:
    """Sweeps the anti-diagonals, since the nodes of one do not depend on each other."""
    batch, _, positions = edges.blank.shape
    nodes = targets.nodes()
    has_label = nodes & frame_mask(targets.label_lengths, positions)[:, None]
    # Past its last frame a path takes free blanks, so every utterance ends on the last diagonal.
    blank = _diagonals(jnp.where(nodes, jnp.maximum(edges.blank, IMPOSSIBLE), 0), 0)
    label = jnp.where(has_label, jnp.maximum(edges.label, IMPOSSIBLE), IMPOSSIBLE)
    label = _diagonals(label, IMPOSSIBLE)

    unroll = ACCELERATOR_UNROLL if on_accelerator() else 1

    def step(reached: Array, leaving: tuple[Array, Array]) -> tuple[Array, None]:
        reached = step_barrier(reached, unroll)
        by_blank, by_label = reached + leaving[0], (reached + leaving[1])[:, :-1]
        return add(by_blank, jnp.pad(by_label, ((0, 0), (1, 0)), constant_values=IMPOSSIBLE)), None

    start = jnp.full((batch, positions), IMPOSSIBLE, blank.dtype).at[:, 0].set(0)
    reached, _ = lax.scan(step, vary_like(blank, start), (blank, label), unroll=unroll)
    total = jnp.take_along_axis(reached, targets.label_lengths[:, None], axis=1)[:, 0]
    return log_likelihoods(total, targets.well_formed)


def _diagonals(
    values: Float[Array, "batch time positions"], fill: float
) -> Float[Array, "diagonals batch positions"]:
    """Delays position `u` by `u` steps. As a reshape it needs no scatter in the backward pass."""
    batch, time, positions = values.shape
    count = time + positions - 1
    rows = jnp.pad(values.swapaxes(1, 2), ((0, 0), (0, 0), (0, positions)), constant_values=fill)
    flat = rows.reshape(batch, positions * (count + 1))[:, : positions * count]
    return flat.reshape(batch, positions, count).transpose(2, 0, 1)


def _better(left: Array, right: Array) -> Array:
    """Unlike `maximum`, it gives a tie's whole gradient to one side."""
    return jnp.where((left >= right) | jnp.isnan(left), left, right)
