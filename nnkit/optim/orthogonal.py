"""Kaldi's semi-orthogonal constraint (Povey et al., 2018), for factorised layers."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from nnkit.optim.settings import PerComponent, check_settings, rebuild, resolve, widened

MIN_TRACE = 1e-15


class OrthogonalState(NamedTuple):
    orthogonal_steps: Int[Array, ""]


def semi_orthogonal_step(
    matrix: Float[Array, "rows columns"], scale: float
) -> Float[Array, "rows columns"]:
    """Moves a matrix towards one whose rows are orthogonal and of equal length.

    For a tall matrix it is the columns. Repeated steps converge quadratically from nearby, as
    Kaldi's initial weights are.

    Args:
        matrix: The weights, `[rows, columns]`.
        scale: The length that they should have, which is not 0. If it is negative, the length
            floats: the step keeps the matrix's own size.

    Returns:
        The matrix after one step, with the same shape and type. One that is nearly zero is left as
        it is.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return semi_orthogonal_step(matrix.T, scale).T
    wide = widened(matrix)
    gram = jnp.matmul(wide, wide.T, precision="highest")
    trace, squared_trace = jnp.trace(gram), jnp.square(gram).sum()
    target, speed = scale**2, 0.5
    if scale < 0:
        # The ratio is 1 at convergence; further off, a full step could overshoot.
        target, ratio = squared_trace / trace, len(gram) * squared_trace / trace**2
        speed = jnp.select([ratio > 1.1, ratio > 1.02], [speed / 4, speed / 2], speed)
    moved = wide - speed * (jnp.matmul(gram, wide, precision="highest") / target - wide)
    return jnp.where(trace < MIN_TRACE, wide, moved).astype(matrix.dtype)


def semi_orthogonal(
    scales: PerComponent, *, probability: float = 0.25, seed: int = 0
) -> optax.GradientTransformation:
    """Keeps matrices near semi-orthogonal, as Kaldi's `orthonormal-constraint` does.

    On a random share of updates, it changes a matrix's update so that it ends with a
    `semi_orthogonal_step`. It goes last in a chain.

    Args:
        scales: The `scale` of that step; 0 means no constraint. It is one number for all
            components, or numbers by dotted path, where the longest path that covers a parameter
            wins.
        probability: The chance of taking the step, drawn for each matrix and update.
        seed: Seeds those draws.

    Returns:
        An Optax transform, whose `update` needs the parameters.

    Raises:
        ValueError: If a scale is not finite, or `probability` is not in [0, 1].
    """
    check_settings("scales", scales, least=-math.inf)
    if not 0 <= probability <= 1:
        raise ValueError(f"probability is {probability}, expected a number in [0, 1].")

    def update(
        updates: optax.Updates, state: Any, params: Any = None
    ) -> tuple[Any, OrthogonalState]:
        if params is None:
            raise ValueError("semi_orthogonal needs the parameters; pass them to update.")
        key = jax.random.fold_in(jax.random.key(seed), state.orthogonal_steps)
        steps = jax.tree.leaves(updates)
        draws = jax.random.bernoulli(key, jnp.float32(probability), (len(steps),))
        for index, (matrix, _, _, scale) in enumerate(resolve(params, scales, 0)):
            if scale and matrix.ndim >= 2:
                steps[index] = _constrained(matrix, steps[index], scale, draws[index])
        return rebuild(updates, steps), OrthogonalState(state.orthogonal_steps + 1)

    return optax.GradientTransformation(lambda params: OrthogonalState(jnp.int32(0)), update)


def _constrained(matrix: Array, step: Array, scale: float, drawn: Array) -> Array:
    # Leading axes are those of a stack of layers.
    constrain = jnp.vectorize(
        lambda one: semi_orthogonal_step(one, scale), signature="(m,n)->(m,n)"
    )

    def extended() -> Array:
        longer = (constrain(matrix + step) - matrix).astype(step.dtype)
        return jnp.where(jnp.isfinite(longer).all(), longer, step)

    return lax.cond(drawn, extended, lambda: step)
