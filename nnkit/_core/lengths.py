"""Checks the lengths that come with a padded batch."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from nnkit._core.checks import is_traced

Lengths = ArrayLike | Sequence[int]


def checked_lengths(
    lengths: Lengths | None, batch: int, time: int, name: str = "lengths", axis: str = "time"
) -> Int[Array, " batch"] | None:
    """Returns `lengths` as int32. Values that are traced, and so cannot be checked, are clamped."""
    if lengths is None:
        return None
    traced = is_traced(lengths)
    values = jnp.asarray(lengths) if traced else np.asarray(lengths)
    if values.shape != (batch,):
        count = "frame count" if axis == "time" else "count"
        advice = " For a mask, pass mask.sum(axis=1)." if values.shape == (batch, time) else ""
        raise ValueError(
            f"{name} has shape {values.shape}, expected ({batch},): one {count} per sequence."
            + advice
        )
    if batch and not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(f"{name} has dtype {values.dtype}, expected integers.")
    if traced:
        return jnp.clip(jnp.asarray(values, jnp.int32), 0, time)
    outside = np.flatnonzero((values < 0) | (values > time))
    if outside.size:
        raise ValueError(
            f"{name}[{outside[0]}] is {values[outside[0]]}, expected 0 to {time}, "
            f"the size of the {axis} axis."
        )
    return jnp.asarray(values, jnp.int32)


def lengths_or_full(
    lengths: Lengths | None, batch: int, time: int, name: str = "lengths", axis: str = "time"
) -> Int[Array, " batch"]:
    """`checked_lengths`, with the whole axis for `None`."""
    checked = checked_lengths(lengths, batch, time, name, axis)
    return jnp.full(batch, time, jnp.int32) if checked is None else checked
