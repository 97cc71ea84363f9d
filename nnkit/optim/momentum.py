"""Kaldi's two kinds of momentum: the 2015 BLSTM's and nnet3's."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from nnkit.optim.settings import check_settings, squared_norm


def clipped_momentum(
    learning_rate: optax.ScalarOrSchedule, momentum: float = 0.0, clip: float = 0.0
) -> optax.GradientTransformation:
    """Gradient descent with a momentum buffer that is clipped, as in nnet1's LSTMs.

        buffer = clip(momentum * buffer + gradient)
        update = -learning_rate * buffer

    Kaldi's values of `learning_rate` and `clip` assume a loss that is summed over frames.

    Args:
        learning_rate: A rate or an Optax schedule.
        momentum: The share of the buffer that a step keeps, below 1.
        clip: The bound on each element of the buffer (nnet1's `<GradClip>`); 0 means none.

    Returns:
        An Optax transform from gradients to steps.

    Raises:
        ValueError: If `momentum` or `clip` is out of range.
    """
    check_settings("momentum", momentum, below=1)
    check_settings("clip", clip)

    def accumulate(buffer: Array, gradient: Array) -> Array:
        bound = jnp.where(clip > 0, clip, jnp.inf)
        return jnp.clip(momentum * buffer + gradient, -bound, bound).astype(buffer.dtype)

    def update(
        updates: optax.Updates, state: Any, params: Any = None
    ) -> tuple[Any, optax.TraceState]:
        buffers = jax.tree.map(accumulate, state.trace, updates)
        return buffers, optax.TraceState(buffers)

    return optax.chain(
        optax.GradientTransformation(_empty_buffers, update),
        optax.scale_by_learning_rate(learning_rate),
    )


def kaldi_momentum(momentum: float) -> optax.GradientTransformation:
    """Applies nnet3's momentum, which leaves the effective learning rate as it was.

        buffer = momentum * buffer + update
        update = (1 - momentum) * buffer

    It goes after the learning rate. A buffer that is not finite is passed on, for `max_change` or
    `skip_non_finite` to skip, and then cleared.

    Args:
        momentum: The share of the buffer that a step keeps.

    Returns:
        An Optax transform, whose state holds the buffer.

    Raises:
        ValueError: If `momentum` is not in [0, 1).
    """
    check_settings("momentum", momentum, below=1)

    def update(
        updates: optax.Updates, state: Any, params: Any = None
    ) -> tuple[Any, optax.TraceState]:
        buffers = jax.tree.map(
            lambda old, new: (momentum * old + new).astype(old.dtype), state.trace, updates
        )
        steps = jax.tree.map(lambda buffer: (1 - momentum) * buffer, buffers)
        finite = jnp.isfinite(squared_norm(steps))
        return steps, optax.TraceState(
            jax.tree.map(lambda each: jnp.where(finite, each, 0), buffers)
        )

    return optax.GradientTransformation(_empty_buffers, update)


def _empty_buffers(params: optax.Params) -> optax.TraceState:
    return optax.TraceState(jax.tree.map(jnp.zeros_like, params))
