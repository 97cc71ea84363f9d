"""Arrays that are made on the host. `jax.numpy` would compile a program for each new shape."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.checks import is_traced

# A CPU device uses memory with this alignment where it lies.
ALIGNMENT = 64
SMALL = 1 << 16


def filled(shape: int | tuple[int, ...], value: float, dtype: DTypeLike) -> Array:
    """`jnp.full`."""
    shape = shape if isinstance(shape, tuple) else (shape,)
    if is_large_and_traced(shape):
        return jnp.full(shape, value, dtype)
    array = aligned_zeros(shape, jax.dtypes.canonicalize_dtype(dtype))
    if value:
        array[...] = value
    return jax.device_put(array)


def on_device(values: Any, dtype: DTypeLike | None = None) -> Array:
    """`jnp.array`, and so a copy."""
    strong = isinstance(values, jax.Array) and not jax.typeof(values).weak_type
    if strong and (dtype is None or values.dtype == dtype):
        return jax.device_put(values, may_alias=False)
    if not isinstance(values, np.ndarray):
        return jnp.array(values, dtype)
    dtype = jax.dtypes.canonicalize_dtype(values.dtype if dtype is None else dtype)
    if values.size > SMALL and not any(values.strides):
        return filled(values.shape, values.flat[0], dtype)
    array = aligned_zeros(values.shape, dtype)
    array[...] = values
    return jax.device_put(array)


def is_large_and_traced(shape: tuple[int, ...]) -> bool:
    """Under `eval_shape`, such an array must not be allocated."""
    return math.prod(shape) > SMALL and is_traced(jax.device_put(np.int32(0)))


def placeholder(shape: Sequence[int]) -> np.ndarray:
    """Zeros that take no memory, even once they are put `on_device` under `eval_shape`."""
    return np.broadcast_to(np.float32(0), shape)


def zero_key() -> PRNGKeyArray:
    """`jax.random.key(0)`, with JAX's default generator."""
    return jax.random.wrap_key_data(filled(2, 0, jnp.uint32), impl="threefry2x32")


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`jax.device_put` will not copy these on a CPU, so they must not change afterwards."""
    kind = np.dtype(dtype)
    size = math.prod(shape) * kind.itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(kind).reshape(shape)
