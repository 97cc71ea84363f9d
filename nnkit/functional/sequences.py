"""Checks and masks for padded `[batch, time, features]` sequences."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

Lengths = ArrayLike | Sequence[int]


def checked_lengths(lengths: Lengths | None, batch: int, time: int) -> Int[Array, " batch"] | None:
    """Returns `lengths` as int32. Values that are traced, and so cannot be checked, are clamped."""
    if lengths is None:
        return None
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(lengths))
    values = jnp.asarray(lengths) if traced else np.asarray(lengths)
    if values.shape != (batch,):
        raise ValueError(
            f"lengths has shape {values.shape}, expected ({batch},): one frame count per sequence."
        )
    if batch and not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(f"lengths has dtype {values.dtype}, expected integers.")
    if traced:
        return jnp.clip(jnp.asarray(values, jnp.int32), 0, time)
    outside = np.flatnonzero((values < 0) | (values > time))
    if outside.size:
        raise ValueError(
            f"lengths[{outside[0]}] is {values[outside[0]]}, expected 0 to {time}, "
            "the size of the time axis."
        )
    return jnp.asarray(values, jnp.int32)


def frame_mask(lengths: Int[Array | np.ndarray, " batch"], time: int) -> Bool[Array, "batch time"]:
    """True on each sequence's valid frames."""
    return jnp.arange(time)[None] < lengths[:, None]
