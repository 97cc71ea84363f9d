"""The maths of the components that only nnet1 has. Each maps the last axis."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from nnkit._core.checks import check_divides, check_size
from nnkit.functional.activations import softmax
from nnkit.functional.affine_maps import Inputs, Outputs, affine, joined


def parametric_relu(
    x: Inputs, alpha: Float[Array, " in_features"], beta: Float[Array, " in_features"]
) -> Inputs:
    """The slope is `alpha` above zero, and `beta` elsewhere."""
    return x * jnp.where(x > 0, jnp.broadcast_to(alpha, x.shape), jnp.broadcast_to(beta, x.shape))


def block_softmax(x: Inputs, sizes: Sequence[int]) -> Inputs:
    """A softmax over each of a row's consecutive blocks."""
    blocks = jnp.split(x, np.cumsum(sizes)[:-1].tolist(), axis=-1)
    return jnp.concatenate([softmax(block) for block in blocks], axis=-1)


def patch_convolution(
    x: Inputs,
    kernel: Float[Array, "filters patch"],
    bias: Float[Array, " filters"] | None = None,
    *,
    step: int,
    stride: int,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> Outputs:
    """Slides filters along a row's spliced frames, each `stride` wide, all frames at once.

    The result has the first position's filters, then the second's, and so on.
    """
    frame_starts = np.arange(0, x.shape[-1], stride)
    windows = _windows(stride, kernel.shape[1] // len(frame_starts), step)
    columns = (windows[:, None, :] + frame_starts[:, None]).reshape(len(windows), -1)
    y = affine(x[..., columns], kernel, bias, dtype=dtype, precision=precision)
    return joined(y)


def max_pooling(x: Inputs, size: int, step: int, stride: int) -> Outputs:
    """The elementwise maximum of `size` blocks, each `stride` wide, starting at every `step`th."""
    return joined(_pools(x, size, step, stride).max(axis=-2))


def average_pooling(x: Inputs, size: int, step: int, stride: int) -> Outputs:
    """The mean over the pools of `max_pooling`."""
    return joined(_pools(x, size, step, stride).mean(axis=-2))


def window_count(length: int, size: int, step: int) -> int:
    """How many windows of `size`, `step` apart, cover `length` from end to end."""
    check_size("A window's size", size)
    check_size("A window's step", step)
    if size > length or (length - size) % step:
        raise ValueError(f"Windows of {size}, {step} apart, do not cover {length} exactly.")
    return 1 + (length - size) // step


def filter_shape(
    in_features: int, out_features: int, size: int, step: int, stride: int
) -> tuple[int, int]:
    """Of the kernel of `patch_convolution`."""
    check_divides("patch_stride", stride, "in_features", in_features)
    positions = window_count(stride, size, step)
    check_divides("The number of patches", positions, "out_features", out_features)
    return out_features // positions, in_features // stride * size


def pooled_features(in_features: int, size: int, step: int, stride: int) -> int:
    check_divides("pool_stride", stride, "in_features", in_features)
    return window_count(in_features // stride, size, step) * stride


def _windows(length: int, size: int, step: int) -> np.ndarray:
    return step * np.arange(window_count(length, size, step))[:, None] + np.arange(size)


def _pools(x: Inputs, size: int, step: int, stride: int) -> Float[Array, "*rows pool size stride"]:
    count = x.shape[-1] // stride
    return x.reshape(*x.shape[:-1], count, stride)[..., _windows(count, size, step), :]
