"""The ways in which an encoder can be told of padding, and what it may return."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit.functional import frame_mask
from nnkit.graph.user_code import (
    LENGTH_PARAMETERS,
    MaskShape,
    attention_mask,
    call_on_frames,
    column_mask,
    feature_mask,
    flax_mask_shape,
    parameters_of,
)

# From the lengths and the frames, to an argument.
Form = Callable[[Array, Array], Array]
Arguments = tuple[tuple[str, Form], ...]


class OutputError(ValueError):
    """An encoder returned something other than frames, or frames and their lengths."""


def as_lengths(lengths: Array, x: Array) -> Int[Array, " batch"]:
    return lengths


class AsMask(NamedTuple):
    """`[batch, time]`, unless it is `shaped` otherwise."""

    shaped: MaskShape | None = None

    def __call__(self, lengths: Array, x: Array) -> Array:
        if self.shaped is feature_mask:
            # An empty sequence keeps a frame, since a mean of none is NaN.
            lengths = jnp.maximum(lengths, 1)
        mask = frame_mask(lengths, x.shape[1])
        return self.shaped(mask, x) if self.shaped else mask


class Call(NamedTuple):
    """How to call an encoder.

    Attributes:
        multiple: The time axis is first padded to a multiple of this.
    """

    arguments: Arguments
    multiple: int = 1

    def __call__(
        self, encoder: Any, x: Array, lengths: Array, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "batch steps output"], Any]:
        """Its frames and their lengths, whose values are not checked."""
        if extra := -x.shape[1] % self.multiple:
            x = jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2))
        if type(encoder) is nnx.BatchNorm:
            return call_on_frames(encoder, [x], frame_mask(lengths, x.shape[1])), lengths
        options: dict[str, Any] = {name: form(lengths, x) for name, form in self.arguments}
        if "key" in parameters_of(encoder):
            options["key"] = key
        return _frames_and_lengths(encoder(x, **options), x, lengths)


def named_arguments(encoder: Any) -> list[Arguments]:
    """What its parameters ask for by their names, the likeliest first."""
    parameters = parameters_of(encoder)
    lengths = tuple((name, as_lengths) for name in LENGTH_PARAMETERS if name in parameters)[:1]
    if "mask" not in parameters:
        return [lengths]
    if lengths:
        return [lengths, (*lengths, ("mask", AsMask()))]
    own = feature_mask if isinstance(encoder, nnx.BatchNorm) else flax_mask_shape(encoder)
    # One that hands its mask on to Flax's layers, or multiplies by it, needs their kinds.
    shapes = (own, None) if own else (None, column_mask, attention_mask)
    masks: list[Arguments] = [(("mask", AsMask(shaped)),) for shaped in shapes]
    return [(), *masks] if flax_mask_shape(encoder) is feature_mask else masks


def other_arguments(encoder: Any) -> list[Arguments]:
    """Each other parameter that has no value, as if it were the lengths or the mask."""
    found: list[Arguments] = []
    for name, parameter in parameters_of(encoder).items():
        if parameter.kind == parameter.VAR_KEYWORD:
            found += [(("lengths", as_lengths),), (("mask", AsMask()),)]
        elif name not in ("key", "mask", *LENGTH_PARAMETERS) and (
            parameter.default is None or parameter.default is parameter.empty
        ):
            found += [((name, as_lengths),), ((name, AsMask()),)]
    return found


def _frames_and_lengths(result: Any, x: Array, lengths: Array) -> tuple[Array, Any]:
    encoded, *rest = result if isinstance(result, tuple | list) else (result,)
    if not isinstance(encoded, jax.Array | np.ndarray):
        raise OutputError(f"returned a {type(encoded).__name__}, expected frames first")
    if encoded.ndim < 2 or len(encoded) != len(x):
        raise OutputError(f"turned {x.shape} into {encoded.shape}, expected (batch, steps, width)")
    if rest and _are_integers(rest[0]):
        if (steps := jnp.asarray(rest[0])).shape != lengths.shape:
            raise OutputError(f"returned lengths of shape {steps.shape}, expected {lengths.shape}")
        return jnp.asarray(encoded), steps
    if encoded.shape[1] != x.shape[1]:
        raise OutputError(
            f"turned {x.shape} into {encoded.shape}. One that changes the number of frames has "
            "to return (frames, lengths), with an integer for each sequence"
        )
    return jnp.asarray(encoded), lengths


def _are_integers(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(each, int) for each in value)
    return jnp.issubdtype(getattr(value, "dtype", float), jnp.integer)
