"""Kaldi's random masks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray


def may_be_nonzero(proportion: Any) -> bool:
    """A schedule makes a proportion an array, whose value may not be known."""
    return isinstance(proportion, jax.Array) or proportion != 0


def for_each(draw: Callable[[PRNGKeyArray], Array], key: PRNGKeyArray, *numbers: Any) -> Array:
    """Draws once for each combination of `numbers`, which broadcast. Equal ones draw alike."""
    grids = jnp.broadcast_arrays(*(jnp.asarray(each, jnp.int32) for each in numbers))

    def one(*numbers: Array) -> Array:
        folded = key
        for number in numbers:
            folded = jax.random.fold_in(folded, number)
        return draw(folded)

    drawn = jax.vmap(one)(*(grid.ravel() for grid in grids))
    return drawn.reshape(*grids[0].shape, *drawn.shape[1:])


def scaled_mask(
    key: PRNGKeyArray, shape: tuple[int, ...], proportion: Any, continuous: bool
) -> Float[Array, "*shape"]:
    """Factors with a mean of 1: some zero or, if `continuous`, all within `2 * proportion` of 1."""
    draws = jax.random.uniform(key, shape, jnp.float32)
    return (
        1 + proportion * (4 * draws - 2) if continuous else (draws >= proportion) / (1 - proportion)
    )


def gate_mask(key: PRNGKeyArray, shape: tuple[int, ...], proportion: Any) -> Bool[Array, "*shape"]:
    """In a row of two or three, for an LSTM's gates, the first two are not dropped together."""
    draws = jax.random.uniform(key, shape, jnp.float32)
    if shape[-1] in (2, 3):
        draws = draws.at[..., 1].set(1 - draws[..., 0])
    return draws >= proportion


def band_mask(key: PRNGKeyArray, size: int, most: float, regions: int) -> Bool[Array, " size"]:
    """False on a band of up to `most` of the bins. It wraps round, and is cut into `regions`."""
    width_key, *start_keys = jax.random.split(key, regions + 1)
    width = jax.random.randint(width_key, (), 0, int(size * most + 0.5) + 1)
    starts = [jax.random.randint(each, (), 0, size) for each in start_keys]
    bins = jnp.arange(size)
    mask = (bins - starts[0]) % size >= width
    for start in starts[1:]:
        along = (bins - start) % size
        mask = mask[jnp.where(along <= size // 2, (start + size // 2 - along) % size, bins)]
    return mask


def time_mask(key: PRNGKeyArray, time: int, zeroed: float, longest: int) -> Bool[Array, " time"]:
    """Alternate runs of kept and of zeroed frames, each of a uniform length."""
    first_key, run_key = jax.random.split(key)
    most = jnp.array([max(int(longest * (1 - zeroed) / zeroed), 1), longest])
    runs = jax.random.randint(run_key, (time // 2 + 2, 2), 1, most[None] + 1).ravel()
    runs = runs.at[0].multiply(jax.random.bernoulli(first_key, jnp.float32(1 - zeroed)))
    return jnp.searchsorted(jnp.cumsum(runs), jnp.arange(time), side="right") % 2 == 0
