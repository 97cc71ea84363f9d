"""The backward hook through which every training rule sees, and changes, a derivative.

A rule that gathers statistics gets an *accumulator*, which the public functions call `sink`: a
pytree of zeros that is differentiated along with the weights. Its "gradient" is the statistics.
Gradients add, so sums over rows come out right under `scan`, `vmap` and shared weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from nnkit._core.sharding import manual_axes, vary_like
from nnkit.functional.rows import Mask, Rows, Valid, valid_rows

_Rule = Callable[[Array, Valid, Any], tuple[Array, Any]]
"""From `(derivative, valid, context)` to the derivative to pass on, and the statistics."""


def backward_hook(
    rule: _Rule, value: Rows, mask: Mask = None, accumulator: Any = None, context: Any = None
) -> Rows:
    """Returns `value`, and runs `rule` on its derivative. Both are zero on padding."""
    valid = valid_rows(value, mask)
    value = jnp.where(valid, value, 0)
    if manual_axes():
        # JAX then adds up the statistics of the shards that hold different rows.
        accumulator = vary_like(value, accumulator)
    return cast(Array, _hooked(rule, value, valid, accumulator, lax.stop_gradient(context)))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _hooked(rule: _Rule, value: Array, valid: Array, accumulator: Any, context: Any) -> Array:
    return value


def _forward(rule: _Rule, value: Array, valid: Array, accumulator: Any, context: Any) -> tuple:
    return value, (valid, accumulator, context)


def _backward(rule: _Rule, residuals: tuple, derivative: Array) -> tuple:
    valid, accumulator, context = residuals
    changed, sums = rule(jnp.where(valid, derivative, 0), valid, context)
    if accumulator is not None:
        accumulator = jax.tree.map(lambda zeros, each: each.astype(zeros.dtype), accumulator, sums)
    return changed.astype(derivative.dtype), None, accumulator, None


_hooked.defvjp(_forward, _backward)
