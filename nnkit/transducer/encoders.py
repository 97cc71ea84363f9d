"""Calling whatever serves as an encoder."""

import inspect
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit.functional.sequences import frame_mask, zero_padding
from nnkit.graph import Network
from nnkit.graph.user_code import call_on_frames, takes_mask
from nnkit.layers.component import Component

# Ours, and Flax's.
_LENGTH_PARAMETERS = ("lengths", "seq_lengths")


def run_encoder(
    encoder: Any,
    features: Float[Array, "batch time *features"],
    lengths: Int[Array, " batch"],
    key: PRNGKeyArray | None,
) -> tuple[Float[Array, "batch steps output"], Int[Array, " batch"]]:
    """Its frames, zero on padding, and their lengths. See `Transducer` for what it may be."""
    if isinstance(encoder, nnx.Sequential):
        # One at a time, since it would hand the lengths to its first layer alone.
        for index, layer in enumerate(encoder.layers):
            own_key = None if key is None else jax.random.fold_in(key, index)
            features, lengths = run_encoder(layer, features, lengths, own_key)
        return features, lengths
    if isinstance(encoder, Network):
        result = encoder(features, lengths, key=key)
        if len(result.outputs) != 1:
            raise ValueError(f"The encoder has outputs {list(result.outputs)}, expected one.")
        return next(iter(result.outputs.values())), result.lengths
    result = _call(encoder, zero_padding(features, lengths), lengths, key)
    encoded, *rest = result if isinstance(result, tuple) else (result,)
    if rest and jnp.issubdtype(getattr(rest[0], "dtype", float), jnp.integer):
        lengths = rest[0]
    elif encoded.shape[:2] != features.shape[:2]:
        raise ValueError(
            f"The encoder turned {features.shape} into {encoded.shape}. One that changes the "
            "number of frames has to return (frames, lengths)."
        )
    return zero_padding(encoded, lengths), lengths


def _call(encoder: Any, features: Array, lengths: Array, key: PRNGKeyArray | None) -> Any:
    mask = frame_mask(lengths, features.shape[1])
    if isinstance(encoder, Component):
        return encoder(features, mask)
    if isinstance(encoder, nnx.MultiHeadAttention):
        return encoder(features, mask=mask[:, None, None])
    parameters = inspect.signature(encoder).parameters
    call = partial(encoder, key=key) if "key" in parameters else encoder
    if name := next((each for each in _LENGTH_PARAMETERS if each in parameters), None):
        return call(features, **{name: lengths})
    if takes_mask(encoder):
        return call_on_frames(encoder, [features], mask)
    try:
        inspect.signature(call).bind(features)
    except TypeError as error:
        raise ValueError(
            f"The encoder, a {type(encoder).__name__}, is {error}. Besides its input, it can "
            "take lengths, seq_lengths, mask and key."
        ) from error
    return call(features)
