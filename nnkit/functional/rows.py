"""Arrays of rows, whose last axis has the features: their masks and sums."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

Rows = Float[Array, "*rows width"]
Mask = Bool[Array, "*rows"] | None
"""True on the frames that are not padding; `None` if none is."""
Valid = Bool[Array, "*rows 1"]


def valid_rows(rows: Rows, mask: Mask) -> Valid:
    """`mask` as a column that, under `vmap`, is batched whenever `rows` is.

    JAX sums a backward hook's statistics over the mapped axis only if they are batched, so a count
    of the rows has to depend on them. The compiler removes the dependence.
    """
    valid = jnp.isnan(rows[..., :1]) | True
    return valid if mask is None else valid & jnp.asarray(mask)[..., None]


def sum_dtype(dtype: Any) -> jnp.dtype:
    """The type in which values of `dtype` are added up."""
    return jnp.dtype("float64" if jnp.dtype(dtype).itemsize > 4 else "float32")


def mixed_matmul(left: Any, right: Any, dtype: Any, precision: Any, result: Any) -> Array:
    """A product of operands in `dtype`, summed in the type `result`."""
    left, right = left.astype(dtype), right.astype(dtype)
    return jnp.matmul(left, right, precision=precision, preferred_element_type=result)


def along_rows(vector: Float[Array, " width"], rows: Array) -> Array:
    """`vector`, ready to broadcast against `rows`."""
    return lax.expand_dims(vector, range(rows.ndim - vector.ndim))
