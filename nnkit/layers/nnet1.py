"""Components that only models of Kaldi's nnet1 have."""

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
from nnkit.functional.rows import Mask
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
    """A rectifier with two trained slopes for each unit, as in nnet1's `<ParametricRelu>`.

    The slopes are `alphas` and `betas`. Each is a `Vector`, so that it can have its own `update`.

    Args:
        features: The width of the input and of the output.
        alpha: The initial slope above zero.
        beta: The initial slope at zero and below.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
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
    """A softmax that is never removed to give logits, even if last: nnet1's `<HiddenSoftmax>`.

    Args:
        features: The width of the input and of the output.
        self_repair_scale: Must be 0, since it has no self-repair.
        lower_threshold: Has no effect, for the same reason.
        upper_threshold: Must be `None`; only `RectifiedLinear` has one.
        block_features: Must be `None`; only `RectifiedLinear` pools statistics.
    """


class ClippedTanh(Tanh):
    """A tanh whose output's derivatives are clipped, as in nnet1's `<RecurrentComponent>`.

    Args:
        features: The width of the input and of the output.
        diff_clip: The bound on each derivative (nnet1's `<DiffClip>`).
        self_repair_scale: The gradient added per frame, on average, to a unit that needs repair
            (Kaldi's `self-repair-scale`). It is below 0.1; recipes use 1e-5, and 0 turns repair
            off.
        lower_threshold: A unit is repaired while its mean slope is below this (Kaldi's
            `self-repair-lower-threshold`); by default 0.2.
        upper_threshold: Must be `None`; only `RectifiedLinear` has one.
        block_features: Must be `None`; only `RectifiedLinear` pools statistics.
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
    """A softmax over each of a frame's consecutive blocks, as in nnet1's `<BlockSoftmax>`.

    Args:
        sizes: The width of each block, in order. Their sum is the layer's width.
    """

    def __init__(self, sizes: Sequence[int]):
        self.sizes = tuple(np.asarray(sizes).tolist())
        for size in self.sizes:
            check_size("A block's size", size)
        super().__init__(sum(self.sizes))

    def forward(self, x: Array, mask: Mask) -> Array:
        return nnet1.block_softmax(x, self.sizes)


class Copy(Component):
    """Picks features by their numbers, as nnet1's `<Copy>` does.

    Args:
        in_features: The width of an input frame.
        column_map: Output `i` is input `column_map[i]`, counted from 0. Unlike that of `Permute`,
            it may repeat or omit features.
    """

    def __init__(self, in_features: int, column_map: Sequence[int]):
        super().__init__(in_features, len(column_map))
        self.column_map = tuple(np.asarray(column_map).tolist())
        for column in self.column_map:
            check_range("A column, counted from 0,", column, 0, in_features, below=True)

    def forward(self, x: Array, mask: Mask) -> Array:
        return x[..., np.asarray(self.column_map)]


class PatchConvolution(MatrixComponent):
    """Slides filters along frequency, as nnet1's `<ConvolutionalComponent>` does.

    Its input is several frames side by side, and a filter sees the same positions in each. Its
    output has all the filters at the first position, then at the second, and so on.

    Args:
        in_features: The width of the spliced frames together.
        out_features: The number of positions times the number of filters.
        patch_features: How many neighbouring features a filter sees in each frame (`<PatchDim>`).
        patch_step: The number of features from one position to the next (`<PatchStep>`).
        patch_stride: The width of one frame (`<PatchStride>`).
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
        **options: Any of `param_stddev`, the deviation of the kernel's normal initial values (by
            default one over the root of its number of columns), `bias_mean` and `bias_stddev` (0
            and 1 by default) of the bias's, `update` for `nnkit.optim.kaldi_sgd`, `dtype` of the
            product's operands and output (by default their common type), `param_dtype` of the
            weights (float32), and `precision` as in `jax.lax.dot`.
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
        self._create_weights(shape, 1.0, options, rngs)

    def forward(self, x: Array, mask: Mask) -> Array:
        convolve = partial(nnet1.patch_convolution, step=self.patch_step, stride=self.patch_stride)
        return self._apply(convolve, x)


class Pooling(Component):
    """Combines `pool_size` blocks, each `pool_stride` wide, starting at every `pool_step`th."""

    def __init__(self, in_features: int, pool_size: int, pool_step: int, pool_stride: int):
        geometry = pool_size, pool_step, pool_stride
        super().__init__(in_features, nnet1.pooled_features(in_features, *geometry))
        self.pool_size, self.pool_step, self.pool_stride = geometry


class MaxPooling(Pooling):
    """Takes the elementwise maximum of neighbouring blocks, like nnet1's `<MaxPoolingComponent>`.

    Args:
        in_features: The width of an input frame, which is a row of blocks.
        pool_size: The number of blocks in a pool (`<PoolSize>`).
        pool_step: The number of blocks from one pool's start to the next (`<PoolStep>`).
        pool_stride: The width of a block, usually the number of filters (`<PoolStride>`).
    """

    def forward(self, x: Array, mask: Mask) -> Array:
        return nnet1.max_pooling(x, self.pool_size, self.pool_step, self.pool_stride)


class AveragePooling(Pooling):
    """Takes the mean of neighbouring blocks, as nnet1's `<AveragePoolingComponent>` does.

    Args:
        in_features: The width of an input frame, which is a row of blocks.
        pool_size: The number of blocks in a pool (`<PoolSize>`).
        pool_step: The number of blocks from one pool's start to the next (`<PoolStep>`).
        pool_stride: The width of a block, usually the number of filters (`<PoolStride>`).
    """

    def forward(self, x: Array, mask: Mask) -> Array:
        return nnet1.average_pooling(x, self.pool_size, self.pool_step, self.pool_stride)
