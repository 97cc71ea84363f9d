"""Checks a batch's labels and lengths, once for every loss."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from nnkit.functional.sequences import Lengths, frame_mask, is_traced, lengths_or_full


class Targets(NamedTuple):
    """What fixes each utterance's lattice.

    Attributes:
        labels: The label that leaves each position, or the blank where none does.
        sound: False for a transcript with an id that is no label. It can only be so when traced.
    """

    labels: Int[Array, "batch positions"]
    frame_lengths: Int[Array, " batch"]
    label_lengths: Int[Array, " batch"]
    sound: Bool[Array, " batch"]

    def nodes(self, time: int) -> Bool[Array, "batch time positions"]:
        """True where a node is not padding."""
        positions = frame_mask(self.label_lengths + 1, self.labels.shape[1])
        return frame_mask(self.frame_lengths, time)[:, :, None] & positions[:, None, :]


def checked_blank(blank: int, tokens: int) -> int:
    """A negative index counts from the end."""
    if (
        isinstance(blank, bool)
        or not isinstance(blank, int | np.integer)
        or not (-tokens <= blank < tokens)
    ):
        raise ValueError(f"blank is {blank!r}, expected the index of one of the {tokens} tokens.")
    return int(blank) % tokens


def checked_targets(
    labels: Int[ArrayLike, "batch labels"],
    frame_lengths: Lengths | None,
    label_lengths: Lengths | None,
    shape: tuple[int, ...],
    blank: int,
) -> Targets:
    """`shape` is that of the logits, whether or not they are ever formed."""
    batch, time, positions, tokens = shape
    ids = jnp.asarray(labels) if is_traced(labels) else np.asarray(labels)
    if ids.shape != (batch, positions - 1):
        raise ValueError(
            f"labels has shape {ids.shape}, expected {(batch, positions - 1)}: the predictor has "
            "one position more than there are labels, for the start."
        )
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"labels has dtype {ids.dtype}, expected integers.")
    # A narrow type would wrap in the comparisons below.
    ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
    frames = lengths_or_full(frame_lengths, batch, time, "frame_lengths")
    counts = lengths_or_full(label_lengths, batch, positions - 1, "label_lengths", "label")
    is_label = (ids >= 0) & (ids < tokens) & (ids != blank)
    if not is_traced(labels, label_lengths):
        known = np.full(batch, positions) if label_lengths is None else np.asarray(label_lengths)
        for row, column in np.argwhere(~is_label & (np.arange(positions - 1) < known[:, None]))[:1]:
            raise ValueError(
                f"labels[{row}, {column}] is {ids[row, column]}, expected an id from 0 to "
                f"{tokens - 1} other than the blank, {blank}."
            )
    used = frame_mask(counts, positions - 1)
    cleaned = jnp.where(used & is_label, jnp.asarray(ids, jnp.int32), blank)
    cleaned = jnp.pad(cleaned, ((0, 0), (0, 1)), constant_values=blank)
    return Targets(cleaned, frames, counts, jnp.all(is_label | ~used, axis=1))
