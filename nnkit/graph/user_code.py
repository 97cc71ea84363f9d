"""Calling a user's own module or function, which may know nothing of padding."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from nnkit.functional.intercept import Mask
from nnkit.modules import copy_of, modules_of_type

# Their `mask` picks features within a frame, not frames.
_FRAME_NORMS = nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm


def call_on_frames(module: Any, inputs: list[Array], mask: Mask) -> Any:
    """Padding becomes copies of a real frame, since zeros can give a NaN gradient."""
    if mask is None:
        return module(*inputs)
    any_valid, first = mask.any(), mask.argmax()

    def filled(x: Array) -> Array:
        frame = jnp.where(any_valid, lax.stop_gradient(x.reshape(-1, x.shape[-1])[first]), 1)
        return jnp.where(mask[..., None], x, jnp.broadcast_to(frame, x.shape))

    statistics = [
        (each, each.get_value()) for each in modules_of_type(module, nnx.BatchStat).values()
    ]
    options = {"mask": (mask | ~any_valid)[..., None]} if takes_mask(module) else {}
    y = module(*map(filled, inputs), **options)
    for variable, old in statistics:
        if variable.get_value() is not old:
            variable.set_value(jnp.where(any_valid, variable[...], old))
    return y


def first_result(result: Any) -> Array:
    return result[0] if isinstance(result, tuple) else result


def traced_width(call: Any, module: Any, inputs: Sequence[int], declared: int | None) -> int:
    """The width that user code gives, found without running it."""
    frames = [jax.ShapeDtypeStruct((2, 3, width), jnp.float32) for width in inputs]
    try:
        shape = jax.eval_shape(lambda *xs: call(copy_of(module, buffers=False), *xs), *frames).shape
    except Exception as error:
        raise ValueError(f"fails on frames: {type(error).__name__}: {error}") from error
    if len(shape) != 3 or shape[:2] != (2, 3) or declared not in (None, shape[2]):
        expected = f"(2, 3, {declared or 'features'})"
        raise ValueError(f"gives shape {shape} for 2 sequences of 3 frames, expected {expected}.")
    return shape[2]


def takes_mask(module: Any) -> bool:
    try:
        parameters = inspect.signature(getattr(module, "function", module)).parameters
    except ValueError:
        return False
    return "mask" in parameters and not isinstance(module, _FRAME_NORMS)
