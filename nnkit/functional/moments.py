"""The six-number summary that Kaldi prints for a matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from nnkit.functional.rows import sum_dtype


class Moments(NamedTuple):
    """The summary of an array's values that Kaldi's nnet1 prints.

    Attributes:
        min: The smallest value.
        max: The largest value.
        mean: Their mean.
        stddev: Their population standard deviation.
        skewness: Their third standardised moment.
        kurtosis: Their fourth standardised moment, less a normal distribution's 3.
    """

    min: Float[Array, ""]
    max: Float[Array, ""]
    mean: Float[Array, ""]
    stddev: Float[Array, ""]
    skewness: Float[Array, ""]
    kurtosis: Float[Array, ""]

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.6g}" for name, value in self._asdict().items())


@jax.jit
def moments(values: Float[Array, "*shape"], where: Bool[Array, "*#shape"] | None = None) -> Moments:
    """Summarises the values of an array by their range and first four moments.

    Args:
        values: An array of any shape.
        where: True for the values to count, broadcast against them; by default all.

    Returns:
        Six scalars, in at least float32. Constant values get a skewness and kurtosis of 0.
    """
    values = jnp.asarray(values)
    values = values.astype(sum_dtype(values.dtype))
    least = values.min(where=where, initial=jnp.inf)
    most = values.max(where=where, initial=-jnp.inf)
    constant = least == most
    mean = jnp.where(constant, least, values.mean(where=where))
    # Scaled first, so that the fourth powers of tiny derivatives do not underflow.
    spread = jnp.where(constant, 1, most - least)
    centred = (values - mean) / spread
    deviation = jnp.sqrt(jnp.square(centred).mean(where=where))
    standard = centred / jnp.where(constant, 1, deviation)
    skewness = (standard**3).mean(where=where)
    kurtosis = jnp.where(constant, 0, (standard**4).mean(where=where) - 3)
    return Moments(least, most, mean, deviation * spread, skewness, kurtosis)
