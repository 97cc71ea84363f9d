"""Functions of a row that have no weights. Rows lie along the last axis."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit._core.checks import check_divides, check_permutation, check_range, check_size
from nnkit.functional.intercept import Rows, sum_dtype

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
    """Floored at 1e-20, so that its log is finite. The derivative ignores the floor."""
    y = jax.nn.softmax(x)
    return y + lax.stop_gradient(jnp.maximum(SOFTMAX_FLOOR - y, 0))


@jax.custom_jvp
def hardmax(x: Rows) -> Rows:
    """One at each row's first maximum, and zero elsewhere. Differentiating it is an error."""
    return jax.nn.one_hot(x.argmax(axis=-1), x.shape[-1], dtype=x.dtype)


@hardmax.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError(
        "Hardmax cannot be differentiated. Use it only for evaluation, or pass its input "
        "through jax.lax.stop_gradient."
    )


@jax.custom_jvp
def clip_straight_through(value: Array, bound: float) -> Array:
    return jnp.clip(value, -bound, bound)


@clip_straight_through.defjvp
def _(primals: tuple[Array, float], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return clip_straight_through(*primals), tangents[0]


def pnorm(x: Rows, out_features: int) -> Reduced:
    """The 2-norm of each group of neighbours. At zero, its derivative is zero."""
    squares = jnp.square(_split(x, out_features, neighbours=True)).sum(axis=-1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def normalise(x: Rows, target_rms: float = 1.0, add_log_stddev: bool = False) -> Array:
    """Scales each row to `target_rms`, and may append the log of its former root mean square."""
    squares = jnp.square(x.astype(sum_dtype(x.dtype))).mean(axis=-1, keepdims=True)
    scales = lax.rsqrt(jnp.maximum(squares / target_rms**2, 2.0**-66))
    parts = [x * scales, *([jnp.log(target_rms / scales)] if add_log_stddev else [])]
    return jnp.concatenate(parts, axis=-1).astype(x.dtype)


def elementwise_product(x: Rows, out_features: int) -> Reduced:
    """The product of a row's consecutive blocks of `out_features`."""
    return _split(x, out_features, neighbours=False).prod(axis=-2)


def sum_block(x: Rows, out_features: int, scale: float = 1.0) -> Reduced:
    """`scale` times the sum of a row's consecutive blocks of `out_features`."""
    return scale * _split(x, out_features, neighbours=False).sum(axis=-2)


def sum_group(x: Rows, sizes: Sequence[int]) -> Reduced:
    """The sum of each group of neighbours, given the groups' sizes."""
    for size in sizes:
        check_size("A group's size", size)
    if sum(sizes) != x.shape[-1]:
        raise ValueError(f"sizes add up to {sum(sizes)}, expected x's width, {x.shape[-1]}.")
    if len(set(sizes)) == 1:
        return _split(x, len(sizes), neighbours=True).sum(axis=-1)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return jnp.zeros((*x.shape[:-1], len(sizes)), x.dtype).at[..., groups].add(x)


def permute(x: Rows, column_map: Sequence[int]) -> Rows:
    """Output `i` is input `column_map[i]`."""
    check_permutation(column_map, x.shape[-1])
    return jnp.take(x, np.asarray(column_map), axis=-1, unique_indices=True, mode="clip")


def dropout(
    x: Rows, proportion: float, key: PRNGKeyArray | None, *, per_frame: bool = False
) -> Rows:
    """Kaldi's: zeroes elements or whole rows; without a key, scales by `1 - proportion` instead."""
    check_range("proportion", proportion, 0, 1)
    if key is None:
        return x * (1 - proportion)
    shape = (*x.shape[:-1], 1) if per_frame else x.shape
    return jnp.where(jax.random.bernoulli(key, jnp.float32(1 - proportion), shape), x, 0)


def inverted_dropout(x: Rows, rate: float, key: PRNGKeyArray | None) -> Rows:
    """CNTK's: zeroes elements and scales the rest up; without a key, returns `x`."""
    check_range("rate", rate, 0, 1, below=True)
    return x if key is None else dropout(x, rate, key) / (1 - rate)


def _split(x: Rows, out_features: int, neighbours: bool) -> Array:
    check_divides("out_features", out_features, "x's width", x.shape[-1])
    parts = x.shape[-1] // out_features
    return x.reshape(
        *x.shape[:-1], *((out_features, parts) if neighbours else (parts, out_features))
    )
