"""A batch's transcripts, as the lattice takes them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from nnkit._core.checks import is_traced
from nnkit.functional.sequences import Lengths, frame_mask
from nnkit.functional.transcripts import checked_transcripts


class Targets(NamedTuple):
    """What fixes each utterance's lattice.

    Attributes:
        labels: The label that leaves each position, or the blank where none does.
        sound: See `Transcripts`.
    """

    labels: Int[Array, "batch positions"]
    frame_lengths: Int[Array, " batch"]
    label_lengths: Int[Array, " batch"]
    sound: Bool[Array, " batch"]

    def nodes(self, time: int) -> Bool[Array, "batch time positions"]:
        """True where a node is not padding."""
        positions = frame_mask(self.label_lengths + 1, self.labels.shape[1])
        return frame_mask(self.frame_lengths, time)[:, :, None] & positions[:, None, :]


def checked_targets(
    labels: Int[ArrayLike, "batch labels"],
    frame_lengths: Lengths | None,
    label_lengths: Lengths | None,
    shape: tuple[int, ...],
    blank: int,
) -> Targets:
    """`shape` is that of the logits, whether or not they are ever formed."""
    batch, time, positions, tokens = shape
    found = jnp.asarray(labels).shape if is_traced(labels) else np.shape(labels)
    if found != (batch, positions - 1):
        raise ValueError(
            f"labels has shape {found}, expected {(batch, positions - 1)}: the predictor has "
            "one position more than there are labels, for the start."
        )
    ids, *rest = checked_transcripts(
        labels, frame_lengths, label_lengths, (batch, time, tokens), blank
    )
    return Targets(jnp.pad(ids, ((0, 0), (0, 1)), constant_values=blank), *rest)
