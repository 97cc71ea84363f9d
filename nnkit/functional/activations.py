"""Functions of a row that have no weights. Rows lie along the last axis."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit._core.checks import check_divides, check_permutation, check_range, check_size
from nnkit.functional.rows import Rows, sum_dtype

Reduced = Float[Array, "*rows out_features"]
SOFTMAX_FLOOR = 1e-20

# JAX's own already have the originals' values and derivatives, ReLU's 0 at 0 included.
relu = jax.nn.relu
sigmoid = jax.nn.sigmoid
tanh = jnp.tanh
log = jnp.log
exp = jnp.exp
cosine = jnp.cos
log_softmax = jax.nn.log_softmax


def softmax(x: Rows) -> Rows:
    """Takes the softmax of each row, floored at 1e-20 as in Kaldi so that its log is finite.

    Args:
        x: Rows, `[..., width]`.

    Returns:
        Probabilities, shaped like `x`. Their derivative ignores the floor.
    """
    y = jax.nn.softmax(x)
    return y + lax.stop_gradient(jnp.maximum(SOFTMAX_FLOOR - y, 0))


@jax.custom_jvp
def hardmax(x: Rows) -> Rows:
    """Marks the largest element of each row, as CNTK's Hardmax does.

    Args:
        x: Rows, `[..., width]`.

    Returns:
        An array like `x`, with one at each row's first maximum and zero elsewhere.

    Raises:
        TypeError: It is differentiated.
    """
    return jax.nn.one_hot(x.argmax(axis=-1), x.shape[-1], dtype=x.dtype)


@hardmax.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError(
        "Hardmax cannot be differentiated. Use it only for evaluation, or pass its input "
        "through jax.lax.stop_gradient."
    )


@jax.custom_jvp
def clip_straight_through(value: Array, bound: float) -> Array:
    """Clips values to `[-bound, bound]`, and passes their derivative on unchanged.

    Args:
        value: An array of any shape.
        bound: The largest magnitude.

    Returns:
        The clipped values.
    """
    return jnp.clip(value, -bound, bound)


@clip_straight_through.defjvp
def _(primals: tuple[Array, float], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return clip_straight_through(*primals), tangents[0]


def pnorm(x: Rows, out_features: int) -> Reduced:
    """Takes the 2-norm of each group of neighbouring features, as Kaldi's PnormComponent does.

    Args:
        x: Rows, `[..., width]`.
        out_features: The number of groups. It must divide the width of `x`.

    Returns:
        The norms, `[..., out_features]`. The derivative of a norm of zero is zero.
    """
    squares = jnp.square(_split(x, out_features, neighbours=True)).sum(axis=-1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def normalise(x: Rows, target_rms: float = 1.0, add_log_stddev: bool = False) -> Array:
    """Scales each row to a given root mean square, as Kaldi's NormalizeComponent does.

    Args:
        x: Rows, `[..., width]`.
        target_rms: The root mean square of each scaled row.
        add_log_stddev: Whether to append the log of each row's root mean square before scaling.

    Returns:
        The scaled rows, `[..., width]`, or `[..., width + 1]` with `add_log_stddev`.
    """
    squares = jnp.square(x.astype(sum_dtype(x.dtype))).mean(axis=-1, keepdims=True)
    scales = lax.rsqrt(jnp.maximum(squares / target_rms**2, 2.0**-66))
    parts = [x * scales, *([jnp.log(target_rms / scales)] if add_log_stddev else [])]
    return jnp.concatenate(parts, axis=-1).astype(x.dtype)


def elementwise_product(x: Rows, out_features: int) -> Reduced:
    """Cuts each row into consecutive blocks, and multiplies them together.

    Args:
        x: Rows, `[..., width]`.
        out_features: The width of a block. It must divide that of `x`.

    Returns:
        The products, `[..., out_features]`.
    """
    return _split(x, out_features, neighbours=False).prod(axis=-2)


def sum_block(x: Rows, out_features: int, scale: float = 1.0) -> Reduced:
    """Cuts each row into consecutive blocks, and adds them together.

    Args:
        x: Rows, `[..., width]`.
        out_features: The width of a block. It must divide that of `x`.
        scale: Multiplies the sums.

    Returns:
        The sums, `[..., out_features]`.
    """
    return scale * _split(x, out_features, neighbours=False).sum(axis=-2)


def sum_group(x: Rows, sizes: Sequence[int]) -> Reduced:
    """Adds up each group of neighbouring features.

    Args:
        x: Rows, `[..., width]`.
        sizes: The number of features in each group. They must add up to the width of `x`.

    Returns:
        The sums, `[..., len(sizes)]`.
    """
    for size in sizes:
        check_size("A group's size", size)
    if sum(sizes) != x.shape[-1]:
        raise ValueError(f"sizes add up to {sum(sizes)}, expected x's width, {x.shape[-1]}.")
    if len(set(sizes)) == 1:
        return _split(x, len(sizes), neighbours=True).sum(axis=-1)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return jnp.zeros((*x.shape[:-1], len(sizes)), x.dtype).at[..., groups].add(x)


def permute(x: Rows, column_map: Sequence[int]) -> Rows:
    """Reorders the features of each row.

    Args:
        x: Rows, `[..., width]`.
        column_map: A permutation of `range(width)`. Output `i` is input `column_map[i]`.

    Returns:
        The reordered rows.
    """
    check_permutation(column_map, x.shape[-1])
    return jnp.take(x, np.asarray(column_map), axis=-1, unique_indices=True, mode="clip")


def dropout(
    x: Rows, proportion: float, key: PRNGKeyArray | None, *, per_frame: bool = False
) -> Rows:
    """Applies Kaldi's dropout, which scales at inference and not in training.

    Args:
        x: Rows, `[..., width]`.
        proportion: The chance of zeroing an element, from 0 to 1.
        key: Seeds the draws. `None` means inference, where `x` is multiplied by `1 - proportion`.
        per_frame: Whether to zero whole rows instead of single elements.

    Returns:
        An array shaped like `x`.
    """
    check_range("proportion", proportion, 0, 1)
    if key is None:
        return x * (1 - proportion)
    shape = (*x.shape[:-1], 1) if per_frame else x.shape
    return jnp.where(jax.random.bernoulli(key, jnp.float32(1 - proportion), shape), x, 0)


def inverted_dropout(x: Rows, rate: float, key: PRNGKeyArray | None) -> Rows:
    """Applies CNTK's and PyTorch's dropout, which scales in training and not at inference.

    Args:
        x: Rows, `[..., width]`.
        rate: The chance of zeroing an element, from 0 to below 1. The others are divided by
            `1 - rate`.
        key: Seeds the draws. `None` means inference, where `x` is returned as it is.

    Returns:
        An array shaped like `x`.
    """
    check_range("rate", rate, 0, 1, below=True)
    return x if key is None else dropout(x, rate, key) / (1 - rate)


def _split(x: Rows, out_features: int, neighbours: bool) -> Array:
    check_divides("out_features", out_features, "x's width", x.shape[-1])
    parts = x.shape[-1] // out_features
    return x.reshape(
        *x.shape[:-1], *((out_features, parts) if neighbours else (parts, out_features))
    )
