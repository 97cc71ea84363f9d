"""Calling whatever serves as an encoder."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit._core.checks import is_traced
from nnkit.functional.sequences import zero_padding
from nnkit.graph import Network
from nnkit.graph.build.encoder_calls import Call, OutputError, named_arguments, parameters_of
from nnkit.graph.build.encoder_probe import MASK_ADVICE, verified_call
from nnkit.layers.structure import overrides

_KNOWN_TYPES = nnx.Linear, nnx.Embed, nnx.Dropout, nnx.BatchNorm, nnx.MultiHeadAttention


def run_encoder(
    encoder: Any,
    features: Float[Array, "batch time *features"],
    lengths: Int[Array, " batch"],
    key: PRNGKeyArray | None,
    check: bool,
) -> tuple[Float[Array, "batch steps output"], Int[Array, " batch"]]:
    """Its frames, zero on padding, and their lengths. See `Transducer` for what it may be."""
    if not overrides(encoder, nnx.Sequential, "__call__"):
        # One at a time, since it would hand the lengths to its first layer alone.
        for index, layer in enumerate(encoder.layers):
            own_key = None if key is None else jax.random.fold_in(key, index)
            features, lengths = run_encoder(layer, features, lengths, own_key, check)
        return features, lengths
    if isinstance(encoder, Network):
        result = encoder(features, lengths, key=key)
        if len(result.outputs) != 1:
            raise ValueError(f"The encoder has outputs {list(result.outputs)}, expected one.")
        return next(iter(result.outputs.values())), result.lengths
    try:
        call = verified_call(encoder, features) if check and not _is_known(encoder) else None
        encoded, steps = _called(call, encoder, zero_padding(features, lengths), lengths, key)
        if not is_traced(steps) and (steps > encoded.shape[1]).any():
            raise OutputError(f"returned lengths {steps.tolist()} for {encoded.shape[1]} steps")
    except OutputError as error:
        name = getattr(encoder, "__name__", type(encoder).__name__)
        raise ValueError(f"The encoder, a {name}, {error}.") from None
    # A convolution's formula gives a negative length for a sequence shorter than its window.
    steps = jnp.clip(steps, 0, encoded.shape[1])
    return zero_padding(encoded, steps), steps


def _is_known(encoder: Any) -> bool:
    return type(encoder) in _KNOWN_TYPES or type(encoder).__module__.startswith("nnkit.layers.")


def _called(
    call: Call | None, encoder: Any, x: Array, lengths: Array, key: PRNGKeyArray | None
) -> tuple[Array, Array]:
    """Without a verified `call`, it gets the arguments that it names."""
    if call is not None:
        return call(encoder, x, lengths, key)
    required = {
        name
        for name, each in parameters_of(encoder).items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    choices = [(required - {"key", *dict(each)}, each) for each in named_arguments(encoder)]
    missing, arguments = min(choices, key=lambda choice: len(choice[0]))
    if missing:
        raise OutputError(
            f"is missing a required argument: {min(missing)!r}. Besides its input, it can take "
            "lengths, seq_lengths, mask and key"
        )
    try:
        return Call(arguments)(encoder, x, lengths, key)
    except Exception as error:
        if "mask" in dict(arguments) and not _is_known(encoder):
            error.add_note(f"nnkit called the encoder with a mask. {MASK_ADVICE}.")
        raise
