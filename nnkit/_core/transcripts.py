"""Checks a batch's labels and lengths, once for every loss."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from nnkit._core.checks import is_traced
from nnkit._core.lengths import Lengths, lengths_or_full


class Transcripts(NamedTuple):
    """A batch's labels, with the blank on padding, and its lengths.

    Attributes:
        well_formed: False for an utterance with an id that is no label, or a length beyond
            its axis. It can only be so when traced.
    """

    labels: Int[Array, "batch labels"]
    frame_lengths: Int[Array, " batch"]
    label_lengths: Int[Array, " batch"]
    well_formed: Bool[Array, " batch"]


def checked_blank(blank: int, tokens: int) -> int:
    """A negative index counts from the end."""
    if (
        isinstance(blank, bool)
        or not isinstance(blank, int | np.integer)
        or not (-tokens <= blank < tokens)
    ):
        raise ValueError(f"blank is {blank!r}, expected the index of one of the {tokens} tokens.")
    return int(blank) % tokens


def checked_transcripts(
    labels: Int[ArrayLike, "batch labels"],
    frame_lengths: Lengths | None,
    label_lengths: Lengths | None,
    shape: tuple[int, ...],
    blank: int,
    frames_name: str = "frame_lengths",
) -> Transcripts:
    """`shape` is `(batch, time, tokens)`."""
    batch, time, tokens = shape
    ids = jnp.asarray(labels) if is_traced(labels) else np.asarray(labels)
    if ids.ndim != 2 or len(ids) != batch:
        raise ValueError(f"labels has shape {ids.shape}, expected ({batch}, labels).")
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"labels has dtype {ids.dtype}, expected integers.")
    # A narrow type would wrap in the comparisons below.
    ids, most = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids, ids.shape[1]
    frames = lengths_or_full(frame_lengths, batch, time, frames_name)
    counts = lengths_or_full(label_lengths, batch, most, "label_lengths", "label")
    is_label = (ids >= 0) & (ids < tokens) & (ids != blank)
    if not is_traced(labels, label_lengths):
        known = np.full(batch, most) if label_lengths is None else np.asarray(label_lengths)
        for row, column in np.argwhere(~is_label & (np.arange(most) < known[:, None]))[:1]:
            raise ValueError(
                f"labels[{row}, {column}] is {ids[row, column]}, expected an id from 0 to "
                f"{tokens - 1} other than the blank, {blank}."
            )
    used = jnp.arange(most)[None] < counts[:, None]
    well_formed = jnp.all(is_label | ~used, axis=1)
    for given, clamped in (frame_lengths, frames), (label_lengths, counts):
        if is_traced(given):
            well_formed &= jnp.asarray(given, jnp.int32) == clamped
    cleaned = jnp.where(used & is_label, jnp.asarray(ids, jnp.int32), blank)
    return Transcripts(cleaned, frames, counts, well_formed)
