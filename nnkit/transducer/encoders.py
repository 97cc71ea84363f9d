"""Calling whatever serves as an encoder."""

import inspect
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit.functional.sequences import frame_mask, zero_padding
from nnkit.graph import Network
from nnkit.graph.user_code import call_on_frames
from nnkit.layers.component import Component

# Ours, and Flax's.
_LENGTH_PARAMETERS = ("lengths", "seq_lengths")


def run_encoder(
    encoder: nnx.Module,
    features: Float[Array, "batch time features"],
    lengths: Int[Array, " batch"],
    key: PRNGKeyArray | None,
) -> tuple[Float[Array, "batch steps output"], Int[Array, " batch"]]:
    """Its frames, zero on padding, and their lengths. See `Transducer` for what it may be."""
    if isinstance(encoder, Network):
        result = encoder(features, lengths, key=key)
        if len(result.outputs) != 1:
            raise ValueError(f"The encoder has outputs {list(result.outputs)}, expected one.")
        return next(iter(result.outputs.values())), result.lengths
    result = _call(encoder, features, lengths, key)
    encoded, *rest = result if isinstance(result, tuple) else (result,)
    if rest and jnp.issubdtype(getattr(rest[0], "dtype", float), jnp.integer):
        lengths = rest[0]
    elif encoded.shape[:-1] != features.shape[:-1]:
        raise ValueError(
            f"The encoder turned {features.shape} into {encoded.shape}. One that changes the "
            "number of frames has to return (frames, lengths)."
        )
    return zero_padding(encoded, lengths), lengths


def _call(encoder: Any, features: Array, lengths: Array, key: PRNGKeyArray | None) -> Any:
    mask = frame_mask(lengths, features.shape[1])
    if isinstance(encoder, Component):
        return encoder(features, mask)
    parameters = inspect.signature(encoder).parameters
    required = [
        name
        for name, each in parameters.items()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    names = [name for name in _LENGTH_PARAMETERS if name in parameters] + required[1:2]
    if not names:
        return call_on_frames(encoder, [features], mask)
    options = {names[0]: lengths} | ({"key": key} if "key" in parameters else {})
    return encoder(zero_padding(features, lengths), **options)
