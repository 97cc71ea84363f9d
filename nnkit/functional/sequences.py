"""Masks for padded `[batch, time, features]` sequences."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, Shaped


def zero_padding(
    sequences: Shaped[ArrayLike, "batch time *features"], lengths: Int[Array, " batch"]
) -> Shaped[Array, "batch time *features"]:
    _, time, *features = jnp.shape(sequences)
    mask = frame_mask(lengths, time).reshape(len(lengths), time, *[1] * len(features))
    return jnp.where(mask, sequences, 0)


def frame_mask(lengths: Int[Array | np.ndarray, " batch"], time: int) -> Bool[Array, "batch time"]:
    """Marks the frames of a padded batch that are not padding.

    Args:
        lengths: The number of valid frames in each sequence, as an integer array, `[batch]`.
        time: The size of the time axis.

    Returns:
        A boolean `[batch, time]`, true on each sequence's first `lengths` frames.

    Example:
        >>> import numpy as np
        >>> import nnkit
        >>> nnkit.frame_mask(np.array([3, 1]), 4).tolist()
        [[True, True, True, False], [True, False, False, False]]
    """
    return jnp.arange(time)[None] < lengths[:, None]
