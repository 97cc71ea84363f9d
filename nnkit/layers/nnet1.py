"""Components that only nnet1 models have."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from nnkit._core.checks import check_range, check_size
from nnkit.functional import nnet1
from nnkit.functional.clipping import clip_elements
from nnkit.functional.intercept import Mask
from nnkit.layers.activations import Softmax, Tanh
from nnkit.layers.affine import MatrixComponent, MatrixOptions
from nnkit.layers.component import PLAIN_UPDATE, Component, Place
from nnkit.layers.vector import Vector
from nnkit.optim import UpdateOptions

__all__ = [
    "AveragePooling",
    "BlockSoftmax",
    "ClippedTanh",
    "Copy",
    "HiddenSoftmax",
    "MaxPooling",
    "ParametricRelu",
    "PatchConvolution",
]


class ParametricRelu(Component):
    """Each unit has a trained slope above zero, `alphas`, and another below, `betas`.

    They start at `alpha` and `beta`. Each is a `Vector`, so that it can have its own `update`.
    """

    def __init__(
        self,
        features: int,
        *,
        alpha: float = 1.0,
        beta: float = 0.0,
        update: UpdateOptions = PLAIN_UPDATE,
        param_dtype: DTypeLike = jnp.float32,
    ):
        super().__init__(features)
        self.alphas = Vector(features, mean=alpha, update=update, param_dtype=param_dtype)
        self.betas = Vector(features, mean=beta, update=update, param_dtype=param_dtype)

    def forward(self, x: Array, mask: Mask) -> Array:
        return nnet1.parametric_relu(x, self.alphas(), self.betas())


class HiddenSoftmax(Softmax):
    """A softmax that belongs to the model even when it is last, so is never removed for logits."""


class ClippedTanh(Tanh):
    """A recurrent component's tanh, with each derivative of its output bounded by `diff_clip`.

    The other arguments are those of `Tanh`.
    """

    def __init__(
        self,
        features: int,
        *,
        diff_clip: float = 1.0,
        self_repair_scale: float = 0.0,
        lower_threshold: float | None = None,
        upper_threshold: float | None = None,
        block_features: int | None = None,
    ):
        super().__init__(
            features,
            self_repair_scale=self_repair_scale,
            lower_threshold=lower_threshold,
            upper_threshold=upper_threshold,
            block_features=block_features,
        )
        check_range("diff_clip", diff_clip, 1e-30)
        self.diff_clip = diff_clip

    def forward(self, x: Array, mask: Mask) -> Array:
        return clip_elements(super().forward(x, mask), self.diff_clip)

    def on_columns(self, x: Array, mask: Mask, place: Place) -> Array:
        return clip_elements(super().on_columns(x, mask, place), self.diff_clip)


class BlockSoftmax(Component):
    """A softmax over each of a row's consecutive blocks, which have these `sizes`."""

    def __init__(self, sizes: Sequence[int]):
        self.sizes = tuple(np.asarray(sizes).tolist())
        for size in self.sizes:
            check_size("A block's size", size)
        super().__init__(sum(self.sizes))

    def forward(self, x: Array, mask: Mask) -> Array:
        return nnet1.block_softmax(x, self.sizes)


class Copy(Component):
    """Output `i` is input `column_map[i]`. Unlike `Permute`, it may repeat or omit columns."""

    def __init__(self, in_features: int, column_map: Sequence[int]):
        super().__init__(in_features, len(column_map))
        self.column_map = tuple(np.asarray(column_map).tolist())
        for column in self.column_map:
            check_range("A column, counted from 0,", column, 0, in_features, below=True)

    def forward(self, x: Array, mask: Mask) -> Array:
        return x[..., np.asarray(self.column_map)]


class PatchConvolution(MatrixComponent):
    """Filters that slide along frequency, over a row of spliced frames. See `MatrixOptions`.

    Args:
        out_features: The number of positions times the number of filters.
        patch_features: How many neighbours a filter sees in each frame.
        patch_step: From one position to the next.
        patch_stride: The width of one frame.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        patch_features: int,
        patch_step: int,
        patch_stride: int,
        *,
        rngs: nnx.Rngs | None,
        **options: Unpack[MatrixOptions],
    ):
        super().__init__(in_features, out_features)
        geometry = patch_features, patch_step, patch_stride
        self.patch_features, self.patch_step, self.patch_stride = geometry
        shape = nnet1.filter_shape(in_features, out_features, *geometry)
        self.create_weights(shape, 1.0, options, rngs)

    def forward(self, x: Array, mask: Mask) -> Array:
        convolve = partial(nnet1.patch_convolution, step=self.patch_step, stride=self.patch_stride)
        return self.apply(convolve, x)


class Pooling(Component):
    """Combines `pool_size` blocks, each `pool_stride` wide, starting at every `pool_step`th."""

    def __init__(self, in_features: int, pool_size: int, pool_step: int, pool_stride: int):
        geometry = pool_size, pool_step, pool_stride
        super().__init__(in_features, nnet1.pooled_features(in_features, *geometry))
        self.pool_size, self.pool_step, self.pool_stride = geometry


class MaxPooling(Pooling):
    """The largest of each pool. See `Pooling`."""

    def forward(self, x: Array, mask: Mask) -> Array:
        return nnet1.max_pooling(x, self.pool_size, self.pool_step, self.pool_stride)


class AveragePooling(Pooling):
    """The mean of each pool. See `Pooling`."""

    def forward(self, x: Array, mask: Mask) -> Array:
        return nnet1.average_pooling(x, self.pool_size, self.pool_step, self.pool_stride)
