"""Calling a user's own module or function, which may know nothing of padding."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from nnkit._core.modules import copy_of, modules_of_type
from nnkit.functional import frame_mask
from nnkit.functional.rows import Mask

# Their `mask` picks features, not frames.
FEATURE_NORMS = nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm
# Ours, and Flax's.
LENGTH_PARAMETERS = "lengths", "seq_lengths"
# The others are the second parameters of Flax's layers.
_NEVER_LENGTHS = "mask", "inputs_k", "out_sharding", "use_running_average"
_TRIAL_ROWS = 2, 3

# From a mask of frames and the frames themselves, to the mask that a module takes.
MaskShape = Callable[[Array, Array], Array]


class Function(nnx.Module):
    """A user's function, as a component."""

    def __init__(self, function: Callable):
        self.function = function

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.function(*inputs, **options)


def parameters_of(module: Any) -> dict[str, inspect.Parameter]:
    """Those after its first input."""
    try:
        signature = inspect.signature(module.function if isinstance(module, Function) else module)
    except ValueError:
        return {}
    return dict([*signature.parameters.items()][1:])


def column_mask(mask: Array, x: Array) -> Array:
    """A mask of frames as `nnx.BatchNorm` takes it, or to multiply frames by."""
    return mask[..., None]


def attention_mask(mask: Array, x: Array) -> Array:
    return mask[..., None, None, :]


def feature_mask(mask: Array, x: Array) -> Array:
    return jnp.broadcast_to(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x.shape)


def flax_mask_shape(module: Any) -> MaskShape | None:
    """For those of Flax's layers that have their own kind of mask."""
    if isinstance(module, nnx.MultiHeadAttention):
        return attention_mask
    return feature_mask if isinstance(module, FEATURE_NORMS) else None


def call_on_frames(module: Any, inputs: list[Array], mask: Mask) -> Any:
    """Padding becomes copies of a real frame, since zeros can give a NaN gradient."""
    parameter = None if isinstance(module, FEATURE_NORMS) else parameters_of(module).get("mask")
    if mask is None and (parameter is None or parameter.default is not parameter.empty):
        return module(*inputs)
    mask = jnp.ones(inputs[0].shape[:-1], bool) if mask is None else mask
    any_valid, first = mask.any(), mask.argmax()

    def filled(x: Array) -> Array:
        frame = jnp.where(any_valid, lax.stop_gradient(x.reshape(-1, x.shape[-1])[first]), 1)
        return jnp.where(mask[..., None], x, jnp.broadcast_to(frame, x.shape))

    statistics = [
        (each, each.get_value()) for each in modules_of_type(module, nnx.BatchStat).values()
    ]
    options = {} if parameter is None else {"mask": _shaped_mask(mask | ~any_valid, module, inputs)}
    y = module(*map(filled, inputs), **options)
    for variable, old in statistics:
        if variable.get_value() is not old:
            variable.set_value(jnp.where(any_valid, variable[...], old))
    return y


def call_on_sequences(module: Any, x: Array, lengths: Array, by_name: bool) -> Array:
    """Gives it the lengths or the mask that it names. `x` is zero on padding.

    Args:
        by_name: Otherwise a second positional parameter gets the lengths, unless it is `mask`.
    """
    parameters, options = parameters_of(module), {}
    second = next(iter(parameters.values()), None)
    positional = second is not None and second.kind < second.KEYWORD_ONLY and not by_name
    positional = positional and next(iter(parameters)) not in _NEVER_LENGTHS
    if not positional:
        options = {name: lengths for name in LENGTH_PARAMETERS if name in parameters}
    if "mask" in parameters and not isinstance(module, nnx.LayerNorm | nnx.RMSNorm):
        # Where each sequence has its own means, one of no frames would be NaN.
        per_sequence = not modules_of_type(module, nnx.BatchStat)
        mask = frame_mask(jnp.maximum(lengths, per_sequence | ~lengths.any()), x.shape[1])
        options["mask"] = _shaped_mask(mask, module, [x], positional, list(options))
    return _first_result(module(x, *[lengths] * positional, **options))


def traced_width(call: Any, module: Any, inputs: Sequence[int], declared: int | None) -> int:
    """The width that user code gives, found without running it."""
    frames = [jax.ShapeDtypeStruct((*_TRIAL_ROWS, width), jnp.float32) for width in inputs]
    try:
        shape = jax.eval_shape(lambda *xs: call(copy_of(module, buffers=False), *xs), *frames).shape
    except Exception as error:
        raise ValueError(f"fails on frames: {type(error).__name__}: {error}") from error
    if len(shape) != 3 or shape[:2] != _TRIAL_ROWS or declared not in (None, shape[2]):
        expected = f"(2, 3, {declared or 'features'})"
        raise ValueError(f"gives shape {shape} for 2 sequences of 3 frames, expected {expected}.")
    return shape[2]


def _first_result(result: Any) -> Array:
    return result[0] if isinstance(result, tuple) else result


def _shaped_mask(
    mask: Array, module: Any, inputs: list[Array], positional: bool = False, named: Sequence = ()
) -> Array:
    """`[batch, time]`, unless the module can only take one of Flax's kinds of mask.

    Args:
        positional: It takes the lengths after its inputs, and likewise by the `named` keywords.
    """
    if shaped := flax_mask_shape(module):
        return shaped(mask, inputs[0])

    def takes(shape: tuple[int, ...]) -> bool:
        def call(trial: Any, *xs: Array) -> Array:
            lengths = jnp.full(_TRIAL_ROWS[0], _TRIAL_ROWS[1])
            options = dict.fromkeys(named, lengths) | {"mask": jnp.ones(shape, bool)}
            return _first_result(trial(*xs, *[lengths] * positional, **options))

        try:
            return bool(traced_width(call, module, [x.shape[-1] for x in inputs], None))
        except ValueError:
            return False

    return mask if takes(_TRIAL_ROWS) or not takes((*_TRIAL_ROWS, 1)) else mask[..., None]
