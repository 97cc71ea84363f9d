"""The 2015 Kaldi BLSTM's update."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer
from jaxtyping import Array


def clipped_momentum(
    learning_rate: optax.ScalarOrSchedule, momentum: float = 0.0, clip: float = 0.0
) -> optax.GradientTransformation:
    """Momentum whose buffer, rather than the gradient, is clipped elementwise.

        buffer = clip(momentum * buffer + gradient)
        update = -learning_rate * buffer

    Kaldi's values of `learning_rate` and `clip` assume a loss that is summed over frames.

    Args:
        learning_rate: A rate or a schedule.
        momentum: The share of the buffer that a step keeps.
        clip: The bound on each element of the buffer; 0 means none.
    """
    # Under `optax.inject_hyperparams` these are traced, and cannot be checked.
    if not isinstance(momentum, Tracer) and not 0 <= momentum < 1:
        raise ValueError(f"momentum is {momentum}, expected a number in [0, 1).")
    if not isinstance(clip, Tracer) and not clip >= 0:
        raise ValueError(f"clip is {clip}, expected a positive bound, or 0 for none.")

    def accumulate(buffer: Array, gradient: Array) -> Array:
        bound = jnp.where(clip > 0, clip, jnp.inf)
        return jnp.clip(momentum * buffer + gradient, -bound, bound).astype(buffer.dtype)

    def init(params: optax.Params) -> optax.TraceState:
        return optax.TraceState(jax.tree.map(jnp.zeros_like, params))

    def update(
        updates: optax.Updates, state: Any, params: Any = None
    ) -> tuple[Any, optax.TraceState]:
        buffers = jax.tree.map(accumulate, state.trace, updates)
        return buffers, optax.TraceState(buffers)

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )
