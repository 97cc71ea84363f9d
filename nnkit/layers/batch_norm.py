"""Batch normalisation."""

import math

import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from nnkit._core.checks import check_divides, check_range
from nnkit._core.host import filled
from nnkit.functional import BatchStatistics, batch_normalise, batch_statistics, pool_statistics
from nnkit.functional.rows import Mask
from nnkit.layers.component import Component


class BatchNorm(Component):
    """Gives each feature zero mean and a fixed deviation, as Kaldi's BatchNormComponent does.

    It has no trained scale or offset; follow it with `ScaleAndOffset` for those. In training it
    uses the statistics of each call's valid frames, and adds them to its running statistics. After
    `eval()` it uses the running ones.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        block_features: Features this far apart pool their statistics, as after a convolution
            (Kaldi's `block-dim`). It divides `features`. By default none do.
        epsilon: What is added to the variance before its root is taken.
        target_rms: The deviation of the output.
        time_constant: The number of samples after which the running statistics have decayed to 1/e
            (CNTK's `normalizationTimeConstant`).
        blend_time_constant: In training, the running statistics count as this many more samples
            beside the minibatch's (CNTK's `blendTimeConstant`).
        test_mode: Always use the running statistics, and never change them, as in Kaldi.
        param_dtype: The type of the running statistics, which are at least float32.
    """

    def __init__(
        self,
        features: int,
        *,
        block_features: int | None = None,
        epsilon: float = 1e-3,
        target_rms: float = 1.0,
        time_constant: float = 5000.0,
        blend_time_constant: float = 0.0,
        test_mode: bool = False,
        param_dtype: DTypeLike = jnp.float32,
    ):
        super().__init__(features)
        self.block_features = features if block_features is None else block_features
        check_divides("block_features", self.block_features, "features", features)
        check_range("epsilon", epsilon, 1e-30)
        check_range("target_rms", target_rms, 1e-30)
        self.epsilon, self.target_rms = epsilon, target_rms
        self.set_time_constants(time_constant, blend_time_constant)
        self.test_mode, self.use_running_average = test_mode, False
        self.count = nnx.BatchStat(filled((), 0, jnp.promote_types(param_dtype, jnp.float32)))
        self.mean = nnx.BatchStat(filled(self.block_features, 0, self.count.dtype))
        self.variance = nnx.BatchStat(filled(self.block_features, 1, self.count.dtype))

    def set_time_constants(self, time_constant: float, blend_time_constant: float) -> None:
        """Changes how the running statistics decay, and how much training uses them.

        Args:
            time_constant: The number of samples after which they have decayed to 1/e. Infinity
                forgets nothing.
            blend_time_constant: How many samples they count as in training. Infinity ignores the
                minibatch's statistics.

        Raises:
            ValueError: If the first is not positive, or the second is negative.
        """
        if not (time_constant > 0 and blend_time_constant >= 0):
            raise ValueError(
                f"time_constant is {time_constant} and blend_time_constant {blend_time_constant}, "
                "expected a positive number and one that is not negative."
            )
        self.time_constant, self.blend_time_constant = time_constant, blend_time_constant

    @property
    def statistics(self) -> BatchStatistics:
        """The running count of samples, mean and variance."""
        return BatchStatistics(self.count[...], self.mean[...], self.variance[...])

    def set_statistics(self, statistics: BatchStatistics) -> None:
        """Replaces the running statistics, in place.

        Args:
            statistics: A count of samples, and a mean and a variance of `block_features` each.
        """
        for variable, value in zip((self.count, self.mean, self.variance), statistics, strict=True):
            variable.set_value(value.astype(variable.dtype))

    @property
    def gathers_statistics(self) -> bool:
        """Whether a call adds its frames to the statistics."""
        return not (self.use_running_average or self.test_mode)

    def forward(self, x: Array, mask: Mask) -> Array:
        # A difference of two models may have left a variance below zero.
        used = own = self.statistics._replace(variance=jnp.maximum(self.variance[...], 0))
        if self.gathers_statistics:
            batch = batch_statistics(x, mask, self.block_features)
            if self.blend_time_constant == 0:
                used = batch
            elif math.isfinite(self.blend_time_constant):
                weight = jnp.where(own.samples > 0, self.blend_time_constant, 0)
                used = pool_statistics(own._replace(samples=weight), batch, 1)
            self._add(own, lax.stop_gradient(batch))
        return batch_normalise(x, used, self.epsilon, self.target_rms)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode.

        Args:
            use_running_average: Use the stored statistics, and leave them as they are.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def _add(self, own: BatchStatistics, batch: BatchStatistics) -> None:
        pooled = pool_statistics(own, batch, jnp.exp(-batch.samples / self.time_constant))
        # One bad minibatch would otherwise spoil the statistics for good.
        finite = jnp.isfinite(pooled.variance).all()
        self.set_statistics(optax.tree.where(finite, pooled, own))
