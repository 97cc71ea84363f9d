"""Affine maps of a row. Kernels are `[out, in]`, as in Kaldi."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from nnkit._core.checks import check_divides
from nnkit.functional.rows import along_rows, sum_dtype

Inputs = Float[Array, "*rows in_features"]
Outputs = Float[Array, "*rows out_features"]
MIN_SCALE = 1e-4


def affine(
    x: Inputs,
    kernel: Float[Array, "out_features in_features"],
    bias: Float[Array, " out_features"] | None = None,
    *,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> Outputs:
    """Computes `x @ kernel.T + bias`.

    Args:
        x: Rows, `[..., in_features]`.
        kernel: `[out_features, in_features]`.
        bias: `[out_features]`, or `None` for no bias.
        dtype: The type of the product's operands and of the result; by default the common type of
            `x` and `kernel`. Sums are at least float32.
        precision: The precision of the product, as in `jax.lax.dot`.

    Returns:
        The mapped rows, `[..., out_features]`.

    Raises:
        ValueError: The widths of `x` and `kernel` differ.
    """
    if x.shape[-1] != kernel.shape[1]:
        raise ValueError(f"x has shape {x.shape}, expected (..., {kernel.shape[1]}).")
    return _einsum("...i,oi->...o", x, kernel, bias, dtype, precision)


def repeated_affine(
    x: Inputs,
    kernel: Float[Array, "block_out block_in"],
    bias: Float[Array, " block_out"] | None = None,
    *,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> Outputs:
    """Applies one affine map to each consecutive block of a row.

    Args:
        x: Rows, `[..., blocks * block_in]`.
        kernel: `[block_out, block_in]`.
        bias: `[block_out]`, or `None` for no bias.
        dtype: The type of the product's operands and of the result; by default the common type of
            `x` and `kernel`. Sums are at least float32.
        precision: The precision of the product, as in `jax.lax.dot`.

    Returns:
        The blocks' results side by side, `[..., blocks * block_out]`.
    """
    return joined(
        affine(blocks(x, kernel.shape[1]), kernel, bias, dtype=dtype, precision=precision)
    )


def block_affine(
    x: Inputs,
    kernel: Float[Array, "out_features block_in"],
    bias: Float[Array, " out_features"] | None = None,
    *,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> Outputs:
    """Applies a block-diagonal affine map: each consecutive block of a row has its own weights.

    Args:
        x: Rows, `[..., blocks * block_in]`.
        kernel: The blocks' matrices one below another, `[out_features, block_in]`.
        bias: `[out_features]`, or `None` for no bias.
        dtype: The type of the product's operands and of the result; by default the common type of
            `x` and `kernel`. Sums are at least float32.
        precision: The precision of the product, as in `jax.lax.dot`.

    Returns:
        The blocks' results side by side, `[..., out_features]`.
    """
    x = blocks(x, kernel.shape[1])
    count = x.shape[-2]
    check_divides("The number of blocks", count, "the kernel's rows", len(kernel))
    kernel = kernel.reshape(count, -1, kernel.shape[1])
    bias = None if bias is None else bias.reshape(count, -1)
    return joined(_einsum("...bi,boi->...bo", x, kernel, bias, dtype, precision))


def per_element_scale(x: Inputs, scales: Float[Array, " block"]) -> Inputs:
    """Multiplies each row, or each consecutive block of it, by `scales`.

    Args:
        x: Rows, `[..., width]`, whose width is a multiple of `block`.
        scales: A factor for each feature, `[block]`.

    Returns:
        The scaled rows.
    """
    x = blocks(x, len(scales))
    return joined(x * along_rows(scales, x))


def per_element_offset(x: Inputs, offsets: Float[Array, " block"]) -> Inputs:
    """Adds `offsets` to each row, or to each consecutive block of it.

    Args:
        x: Rows, `[..., width]`, whose width is a multiple of `block`.
        offsets: A term for each feature, `[block]`.

    Returns:
        The shifted rows.
    """
    x = blocks(x, len(offsets))
    return joined(x + along_rows(offsets, x))


def scale_and_offset(
    x: Inputs, scales: Float[Array, " block"], offsets: Float[Array, " block"]
) -> Inputs:
    """Computes `x * scales + offsets` on each row, or on each consecutive block of it.

    As in Kaldi, a scale below 1e-4 in magnitude acts as 1e-4 with its sign, but still has a
    gradient.

    Args:
        x: Rows, `[..., width]`, whose width is a multiple of `block`.
        scales: A factor for each feature, `[block]`.
        offsets: A term for each feature, `[block]`.

    Returns:
        An array shaped like `x`.
    """
    least = jnp.where(scales < 0, -MIN_SCALE, MIN_SCALE).astype(scales.dtype)
    lifted = least + (scales - lax.stop_gradient(scales))
    scales = jnp.where(jnp.abs(scales) < MIN_SCALE, lifted, scales)
    return per_element_offset(per_element_scale(x, scales), offsets)


def constant_function(x: Inputs, output: Float[Array, " out_features"]) -> Outputs:
    """Gives the same vector for every row, as Kaldi's ConstantFunctionComponent does.

    Args:
        x: Rows, `[..., in_features]`. Only their number matters.
        output: The vector, `[out_features]`.

    Returns:
        Its copies, `[..., out_features]`.
    """
    return jnp.broadcast_to(output, (*x.shape[:-1], len(output)))


def blocks(x: Float[Array, "*rows width"], size: int) -> Float[Array, "*rows blocks size"]:
    check_divides("The block size", size, "x's width", x.shape[-1])
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def joined(x: Float[Array, "*rows blocks size"]) -> Float[Array, "*rows width"]:
    """The inverse of `blocks`."""
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _einsum(
    subscripts: str,
    x: Array,
    kernel: Array,
    bias: Array | None,
    dtype: DTypeLike | None,
    precision: lax.PrecisionLike,
) -> Array:
    dtype = jnp.result_type(x, kernel) if dtype is None else dtype
    operands = x.astype(dtype), kernel.astype(dtype)
    y = jnp.einsum(
        subscripts, *operands, precision=precision, preferred_element_type=sum_dtype(dtype)
    )
    return (y if bias is None else y + along_rows(bias, y)).astype(dtype)
