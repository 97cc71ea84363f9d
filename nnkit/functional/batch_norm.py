"""Batch normalisation without a scale or an offset, as in Kaldi."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from nnkit.functional.affine_maps import blocks, per_element_offset, per_element_scale
from nnkit.functional.rows import Mask, Rows, sum_dtype, valid_rows


class BatchStatistics(NamedTuple):
    """The mean and variance that batch normalisation uses.

    Attributes:
        samples: How many samples they are of. It is a float, since samples can be weighted.
        mean: Each feature's mean, `[block]`.
        variance: Each feature's population variance, `[block]`.
    """

    samples: Float[Array, ""]
    mean: Float[Array, " block"]
    variance: Float[Array, " block"]

    def scaled(self, factor: ArrayLike) -> "BatchStatistics":
        """Multiplies the weight of every sample, for pooling with other statistics.

        Args:
            factor: The multiplier, at least 0.

        Returns:
            The same mean and variance with a new count. At 0 they are a new layer's: 0 and 1.
        """
        mean, variance = (
            jnp.where(factor == 0, 0, self.mean),
            jnp.where(factor == 0, 1, self.variance),
        )
        return BatchStatistics(jnp.where(factor == 0, 0, factor * self.samples), mean, variance)


def batch_statistics(x: Rows, mask: Mask, block: int) -> BatchStatistics:
    """Measures the mean and variance of each feature over a minibatch.

    Args:
        x: Frames, `[..., width]`.
        mask: True on the frames that are not padding, `[...]`; `None` if none is.
        block: The number of features with statistics of their own. It divides the width, and each
            consecutive block of a frame is one sample.

    Returns:
        The statistics, in at least float32.
    """
    samples = blocks(x.astype(sum_dtype(x.dtype)), block).reshape(-1, x.shape[-1] // block, block)
    valid = valid_rows(x, mask).reshape(-1, 1, 1)
    count = valid.sum(dtype=samples.dtype) * samples.shape[1]

    def average(values: Array) -> Array:
        return jnp.where(valid, values, 0).sum(axis=(0, 1)) / jnp.maximum(count, 1)

    mean = average(samples)
    return BatchStatistics(count, mean, average(jnp.square(samples - mean[None, None])))


def pool_statistics(old: BatchStatistics, new: BatchStatistics, kept: ArrayLike) -> BatchStatistics:
    """Combines the statistics of two sets of samples, as for a running average.

    Args:
        old: The statistics so far.
        new: Those of further samples.
        kept: The weight of each old sample, against 1 for a new one.

    Returns:
        The statistics of both sets together.
    """
    count = old.samples * kept + new.samples
    share = new.samples / jnp.where(count == 0, jnp.inf, count)
    step = new.mean - old.mean
    variance = (1 - share) * (old.variance + share * jnp.square(step)) + share * new.variance
    return BatchStatistics(count, old.mean + share * step, variance)


def batch_normalise(
    x: Rows,
    statistics: BatchStatistics,
    epsilon: float = 1e-3,
    target_rms: float = 1.0,
) -> Rows:
    """Shifts each feature to a mean of zero, and scales it to a given standard deviation.

    Args:
        x: Frames, `[..., width]`, whose width is a multiple of that of the statistics.
        statistics: The mean and variance to remove, such as those from `batch_statistics`.
        epsilon: Added to the variance.
        target_rms: The standard deviation of the result.

    Returns:
        An array with the shape and type of `x`.
    """
    scales = target_rms * lax.rsqrt(statistics.variance + epsilon)
    return per_element_scale(per_element_offset(x, -statistics.mean), scales).astype(x.dtype)
