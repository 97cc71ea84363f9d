"""The one way in which training rules see, and change, a derivative.

A rule that gathers statistics in the backward pass gets a *sink*: a pytree of zeros that is
differentiated along with the weights. Its "gradient" is what the rule returns for it. Gradients
add, so sums over rows come out right under `scan`, `vmap` and shared weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from nnkit._core.sharding import manual_axes, vary_like

Mask = Bool[Array, "*rows"] | None
"""True on the frames that are not padding; `None` if none is."""

Valid = Bool[Array, "*rows 1"]
BackwardRule = Callable[[Array, Valid, Any], tuple[Array, Any]]
"""From `(derivative, valid, context)` to the derivative to pass on, and the sink's increment."""


def intercept(
    rule: BackwardRule, value: Float[Array, "*rows width"], mask: Mask, sink: Any, context: Any
) -> Float[Array, "*rows width"]:
    """Returns `value`, and runs `rule` on its derivative, which is zero on padding."""
    valid = valid_rows(value, mask)
    value = jnp.where(valid, value, 0)
    if manual_axes():
        # JAX then adds up the increments of the shards that hold different rows.
        sink = vary_like(value, sink)
    return cast(Array, _intercept(rule, value, valid, sink, lax.stop_gradient(context)))


def valid_rows(rows: Float[Array, "*rows width"], mask: Mask) -> Valid:
    """`mask` as a column that, under `vmap`, is batched whenever `rows` is.

    JAX sums an increment over the mapped axis only if it is batched, so a count of the rows has
    to depend on them. The compiler removes the dependence.
    """
    valid = jnp.isnan(rows[..., :1]) | True
    return valid if mask is None else valid & jnp.asarray(mask)[..., None]


def sum_dtype(dtype: Any) -> jnp.dtype:
    """The type in which values of `dtype` are added up."""
    return jnp.dtype("float64" if jnp.dtype(dtype).itemsize > 4 else "float32")


def along_rows(vector: Float[Array, " width"], rows: Array) -> Array:
    """`vector`, ready to broadcast against `rows`."""
    return lax.expand_dims(vector, range(rows.ndim - vector.ndim))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _intercept(rule: BackwardRule, value: Array, valid: Array, sink: Any, context: Any) -> Array:
    return value


def _forward(rule: BackwardRule, value: Array, valid: Array, sink: Any, context: Any) -> tuple:
    return value, (valid, sink, context)


def _backward(rule: BackwardRule, residuals: tuple, derivative: Array) -> tuple:
    valid, sink, context = residuals
    changed, increment = rule(jnp.where(valid, derivative, 0), valid, context)
    if sink is not None:
        sink = jax.tree.map(lambda zeros, added: added.astype(zeros.dtype), sink, increment)
    return changed.astype(derivative.dtype), None, sink, None


_intercept.defvjp(_forward, _backward)
