"""Other systems' layouts of LSTM weights: PyTorch's names, cuDNN's buffer and Kaldi's vector.

Each direction is a rearrangement and nothing more, so the same calls convert gradients.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from nnkit._core.host import on_device
from nnkit.functional.lstm.cell import LSTMWeights
from nnkit.functional.lstm.weights import LSTMSpec, LSTMStack

Slot = tuple[int, int, str]
"""A weight's place in a stack: layer, direction and field."""

_TORCH_NAMES = {
    "input_kernel": "weight_ih",
    "recurrent_kernel": "weight_hh",
    "bias": "bias_ih",
    "recurrent_bias": "bias_hh",
    "projection": "weight_hr",
}
_CUDNN_GROUPS = (("input_kernel", "recurrent_kernel", "projection"), ("bias", "recurrent_bias"))
_KALDI_FIELDS = ("input_kernel", "recurrent_kernel", "bias", "peepholes", "projection")
_GATED_FIELDS = ("input_kernel", "recurrent_kernel", "bias")
# Kaldi stacks its gates as candidate, input, forget, output.
_TO_KALDI_GATES = (2, 0, 1, 3)
_FROM_KALDI_GATES = (1, 2, 0, 3)


def from_torch(state_dict: Mapping[str, ArrayLike]) -> LSTMStack:
    """Copies an LSTM's weights out of PyTorch's layout.

    Args:
        state_dict: Tensors or arrays under `torch.nn.LSTM`'s names, with no prefix, such as its
            `state_dict()`.

    Returns:
        The weights by layer, then by direction, with both of PyTorch's biases if it has them.

    Raises:
        ValueError: A weight is missing, unknown or of the wrong shape.
    """
    if not isinstance(state_dict, Mapping):
        kind = type(state_dict).__name__
        raise ValueError(f"state_dict is a {kind}, expected a mapping such as lstm.state_dict().")
    arrays = {name: _copy_array(value) for name, value in state_dict.items()}
    if "weight_ih_l0" not in arrays:
        raise ValueError(
            f"state_dict has no 'weight_ih_l0'; its keys start with {list(arrays)[:3]}. "
            "Pass the state dict of the torch.nn.LSTM itself, without a prefix."
        )
    first, projection = arrays["weight_ih_l0"], arrays.get("weight_hr_l0")
    if (recurrent := arrays.get("weight_hh_l0")) is not None and projection is None:
        for gates, kind in ((1, "RNN"), (3, "GRU")):
            if recurrent.ndim == 2 and len(recurrent) == gates * recurrent.shape[1]:
                raise ValueError(
                    f"state_dict is of a torch.nn.{kind}, expected that of a torch.nn.LSTM: "
                    f"'weight_hh_l0' has shape {recurrent.shape}, with {gates} gates and not 4."
                )
    if first.ndim != 2 or len(first) % 4:
        raise ValueError(
            f"state_dict['weight_ih_l0'] has shape {first.shape}, "
            "expected (4 * hidden_size, input_size)."
        )
    has_bias = any(name.startswith("bias_") for name in arrays)
    spec = LSTMSpec(
        first.shape[1],
        len(first) // 4,
        layers=sum(f"weight_ih_l{layer}" in arrays for layer in range(len(arrays))),
        projection=None if projection is None else len(projection),
        bidirectional=any(name.endswith("_reverse") for name in arrays),
        bias=has_bias,
        recurrent_bias=has_bias,
    )
    found = {}
    for slot, shape in _slots(spec, tuple(_TORCH_NAMES)):
        name = _torch_name(slot)
        if name not in arrays:
            raise ValueError(f"state_dict has no {name!r}, expected an array of shape {shape}.")
        found[slot] = arrays.pop(name)
        if found[slot].shape != shape:
            raise ValueError(
                f"state_dict[{name!r}] has shape {found[slot].shape}, expected {shape}."
            )
    if arrays:
        raise ValueError(f"state_dict has keys that this torch.nn.LSTM would not: {list(arrays)}.")
    return _assemble(spec, found)


def to_torch(stack: LSTMStack) -> dict[str, np.ndarray]:
    """Copies an LSTM's weights into PyTorch's layout.

    Args:
        stack: Weights by layer, then by direction.

    Returns:
        NumPy arrays under `torch.nn.LSTM`'s names. A stack with one bias gets zeros for the second.

    Raises:
        ValueError: The stack has something that PyTorch's LSTM lacks, such as peepholes.
    """
    spec = _cudnn_spec(_spec_of(stack), "torch.nn.LSTM")
    if spec.state_features > spec.hidden_features:
        raise ValueError("torch.nn.LSTM has no projection wider than the cell.")
    slots = _slots(spec, tuple(_TORCH_NAMES))
    return {
        _torch_name(slot): np.array(_weight_or_zeros(stack, slot, shape)) for slot, shape in slots
    }


def pack_cudnn(stack: LSTMStack) -> Float[Array, " size"]:
    """Flattens an LSTM's weights into cuDNN's buffer.

    Args:
        stack: Weights by layer, then by direction.

    Returns:
        One vector: all matrices by layer and direction, then all biases. A stack with one bias gets
        zeros for the second.

    Raises:
        ValueError: The stack has something that cuDNN's LSTM lacks, such as peepholes.
    """
    spec = _cudnn_spec(_spec_of(stack), "cuDNN's LSTM")
    slots = _slots(spec, *_CUDNN_GROUPS)
    return jnp.concatenate([_weight_or_zeros(stack, slot, shape).ravel() for slot, shape in slots])


def unpack_cudnn(buffer: ArrayLike, spec: LSTMSpec) -> LSTMStack:
    """Cuts cuDNN's buffer into an LSTM's weights; the inverse of `pack_cudnn`.

    Args:
        buffer: The values, in an array of any shape.
        spec: The stack's sizes and features. As in cuDNN, a projection as wide as the cell means
            none.

    Returns:
        The weights by layer, then by direction, with both biases if `spec` has either.

    Raises:
        ValueError: The number of values does not fit `spec`, or cuDNN has no such LSTM.
    """
    if spec.projection == spec.hidden_features:
        spec = dataclasses.replace(spec, projection=None)
    spec = _cudnn_spec(spec, "cuDNN's LSTM")
    return _assemble(spec, _cut(buffer, "buffer", spec, *_CUDNN_GROUPS))


def pack_kaldi(stack: LSTMStack) -> Float[Array, " size"]:
    """Flattens an LSTM's weights into the parameter vector of Kaldi's nnet1.

    Args:
        stack: Weights by layer, then by direction.

    Returns:
        One vector. By layer, then direction, it has the input and recurrent kernels, the bias, the
        peepholes and the projection. Gates are in Kaldi's order: candidate, input, forget, output.

    Raises:
        ValueError: The stack has layer norm.
    """
    spec = _kaldi_spec(_spec_of(stack))
    parts = []
    for (layer, direction, field), _ in _slots(spec, _KALDI_FIELDS):
        weight = getattr(stack[layer][direction], "total_bias" if field == "bias" else field)
        parts.append(_reorder_gates(field, weight, _TO_KALDI_GATES).ravel())
    return jnp.concatenate(parts)


def unpack_kaldi(vector: ArrayLike, spec: LSTMSpec) -> LSTMStack:
    """Cuts Kaldi's parameter vector into an LSTM's weights; the inverse of `pack_kaldi`.

    Args:
        vector: The values, in an array of any shape.
        spec: The stack's sizes and features.

    Returns:
        The weights by layer, then by direction, with at most one bias.

    Raises:
        ValueError: The number of values does not fit `spec`, or it has layer norm.
    """
    spec = _kaldi_spec(spec)
    parts = _cut(vector, "vector", spec, _KALDI_FIELDS).items()
    return _assemble(
        spec, {slot: _reorder_gates(slot[2], part, _FROM_KALDI_GATES) for slot, part in parts}
    )


def _copy_array(value: Any) -> Array:
    if hasattr(value, "detach"):
        # NumPy's own conversion refuses a PyTorch parameter, and bfloat16.
        value = jnp.from_dlpack(value.detach().cpu().contiguous())
    return jnp.array(value)


def _spec_of(stack: LSTMStack) -> LSTMSpec:
    """How the directions merge shows only in what the next layer takes."""
    first = LSTMSpec.of(stack[:1])
    summed = len(stack) > 1 and any(cell.in_features == first.state_features for cell in stack[1])
    return LSTMSpec.of(stack, "sum" if summed else "concat")


def _cudnn_spec(spec: LSTMSpec, system: str) -> LSTMSpec:
    lacking = {
        "peepholes": spec.peepholes,
        "layer norm": spec.layer_norm,
        "summed directions": spec.bidirectional and spec.merge == "sum",
        "projection as wide as the cell": spec.projection == spec.hidden_features,
    }
    if any(lacking.values()):
        features = " and no ".join(name for name, used in lacking.items() if used)
        raise ValueError(f"{system} has no {features}.")
    has_bias = spec.bias or spec.recurrent_bias
    return dataclasses.replace(spec, bias=has_bias, recurrent_bias=has_bias)


def _kaldi_spec(spec: LSTMSpec) -> LSTMSpec:
    if spec.layer_norm:
        raise ValueError("Kaldi's LSTM has no layer norm.")
    return dataclasses.replace(spec, bias=spec.bias or spec.recurrent_bias, recurrent_bias=False)


def _slots(spec: LSTMSpec, *groups: tuple[str, ...]) -> Iterator[tuple[Slot, tuple[int, ...]]]:
    """Each group's weights by layer, direction and field, one group after another."""
    for fields in groups:
        for layer in range(spec.layers):
            shapes = spec.shapes(layer)
            for direction in range(spec.directions):
                for field in fields:
                    if field in shapes:
                        yield (layer, direction, field), shapes[field]


def _cut(flat: ArrayLike, name: str, spec: LSTMSpec, *groups: tuple[str, ...]) -> dict[Slot, Any]:
    """A NumPy array stays one, since JAX would compile each cut."""
    flat = (flat if isinstance(flat, np.ndarray) else jnp.asarray(flat)).ravel()
    if flat.size != spec.parameter_count:
        raise ValueError(
            f"{name} has {flat.size} values, expected {spec.parameter_count} for {spec}."
        )
    parts, start = {}, 0
    for slot, shape in _slots(spec, *groups):
        parts[slot] = flat[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return parts


def _assemble(spec: LSTMSpec, parts: Mapping[Slot, Array]) -> LSTMStack:
    def cell(layer: int, direction: int) -> LSTMWeights:
        return LSTMWeights(
            **{field: on_device(parts[layer, direction, field]) for field in spec.shapes(layer)}
        )

    return [[cell(layer, way) for way in range(spec.directions)] for layer in range(spec.layers)]


def _weight_or_zeros(stack: LSTMStack, slot: Slot, shape: tuple[int, ...]) -> Array:
    layer, direction, field = slot
    weights = stack[layer][direction]
    weight = getattr(weights, field)
    return jnp.zeros(shape, weights.input_kernel.dtype) if weight is None else weight


def _torch_name(slot: Slot) -> str:
    layer, direction, field = slot
    return f"{_TORCH_NAMES[field]}_l{layer}{'_reverse' if direction else ''}"


def _reorder_gates(field: str, weight: Array, order: tuple[int, ...]) -> Array:
    if field not in _GATED_FIELDS:
        return weight
    return weight.reshape(4, -1)[np.array(order)].reshape(weight.shape)
