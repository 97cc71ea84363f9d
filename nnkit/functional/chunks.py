"""Running a map of rows in pieces, so that its intermediate values are never all in memory."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from nnkit._core.checks import check_size
from nnkit._core.sizes import ceil_div
from nnkit.functional.rows import Mask


def map_row_chunks(
    function: Callable[[Array, Mask], Array],
    x: Float[Array, "*rows in_features"],
    mask: Mask = None,
    *,
    max_rows: int | None,
) -> Float[Array, "*rows out_features"]:
    """Applies a function to a few rows at a time, and recomputes it in the backward pass.

    The function's intermediate values are then in memory for only one chunk at once.

    Args:
        function: Called as `function(rows, mask)`. It must treat each row separately.
        x: Frames, `[..., in_features]`.
        mask: True on the frames that are not padding, `[...]`; `None` if none is.
        max_rows: The most rows in a chunk; `None` for one chunk of all of them.

    Returns:
        The function's result for every row, `[..., out_features]`.
    """
    rows = math.prod(x.shape[:-1])
    if max_rows is not None:
        check_size("max_rows", max_rows)
    if max_rows is None or rows <= max_rows:
        return jax.checkpoint(function)(x, mask)
    chunks = ceil_div(rows, max_rows)
    size = ceil_div(rows, chunks)

    def cut(array: Array) -> Array:
        flat = jnp.pad(array.reshape(rows, -1), ((0, chunks * size - rows), (0, 0)))
        return flat.reshape(chunks, size, -1)

    if mask is not None or chunks * size > rows:
        mask = cut(jnp.ones(rows, bool) if mask is None else mask)[..., 0]
    y = lax.map(jax.checkpoint(lambda chunk: function(*chunk), prevent_cse=False), (cut(x), mask))
    return y.reshape(chunks * size, -1)[:rows].reshape(*x.shape[:-1], -1)
