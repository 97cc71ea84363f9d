"""Batch normalisation without a scale or an offset, as in Kaldi."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from nnkit.functional.affine_maps import blocks, per_element_offset, per_element_scale
from nnkit.functional.intercept import Mask, Rows, sum_dtype, valid_rows


class BatchStatistics(NamedTuple):
    """The population moments of so many `samples`."""

    samples: Float[Array, ""]
    mean: Float[Array, " block"]
    variance: Float[Array, " block"]

    def scaled(self, factor: ArrayLike) -> "BatchStatistics":
        """Weights every sample by `factor`. At zero, the moments are a new layer's."""
        mean, variance = (
            jnp.where(factor == 0, 0, self.mean),
            jnp.where(factor == 0, 1, self.variance),
        )
        return BatchStatistics(jnp.where(factor == 0, 0, factor * self.samples), mean, variance)


def batch_statistics(x: Rows, mask: Mask, block: int) -> BatchStatistics:
    """Each `block` of features in each valid row is a sample."""
    samples = blocks(x.astype(sum_dtype(x.dtype)), block).reshape(-1, x.shape[-1] // block, block)
    valid = valid_rows(x, mask).reshape(-1, 1, 1)
    count = valid.sum(dtype=samples.dtype) * samples.shape[1]

    def average(values: Array) -> Array:
        return jnp.where(valid, values, 0).sum(axis=(0, 1)) / jnp.maximum(count, 1)

    mean = average(samples)
    return BatchStatistics(count, mean, average(jnp.square(samples - mean[None, None])))


def pool_statistics(old: BatchStatistics, new: BatchStatistics, kept: ArrayLike) -> BatchStatistics:
    """The statistics of both sets of samples, those of `old` being weighted by `kept`."""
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
    scales = target_rms * lax.rsqrt(statistics.variance + epsilon)
    return per_element_scale(per_element_offset(x, -statistics.mean), scales).astype(x.dtype)
