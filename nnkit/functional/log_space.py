"""Sums of probabilities that are held as logarithms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# Stands for log 0. With a true -inf, the difference of two dead ends would be NaN.
IMPOSSIBLE = -1e30


@jax.custom_jvp
def log_add(left: Array, right: Array) -> Array:
    return jnp.maximum(left, right) + jnp.log1p(jnp.exp(-jnp.abs(left - right)))


@log_add.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # These shares sum to one. JAX's own drift from it by the rounding of a large sum at each step.
    left, right = primals
    share, rest = jax.nn.sigmoid(left - right), jax.nn.sigmoid(right - left)
    return log_add(left, right), share * tangents[0] + rest * tangents[1]


def log_likelihoods(
    totals: Float[Array, " batch"], well_formed: Bool[Array, " batch"]
) -> Float[Array, " batch"]:
    """The totals: -inf with no path, or NaN unless `well_formed`; neither has a gradient."""
    return jnp.where(well_formed, jnp.where(totals < IMPOSSIBLE / 2, -jnp.inf, totals), jnp.nan)
