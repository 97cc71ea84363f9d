"""What follows from a component's values, where its fields and its layer's arguments differ."""

import itertools
from typing import Any

import numpy as np

from nnkit import layers as L
from nnkit.formats.nnet3.fields import Values


def matrix_sizes(values: Values) -> Values:
    """A config may give a matrix whose last column is the bias, or no weights at all."""
    more, kernel = {}, values.get("kernel")
    if (matrix := values.get("matrix")) is not None:
        kernel = matrix[:, :-1]
        more = {"matrix": None, "kernel": kernel, "bias": matrix[:, -1:].ravel()}
    if kernel is None:
        return {}
    repeats, parts = values.get("repeats", 1), len(values.get("time_offsets") or [0])
    columns = kernel.shape[1] * repeats * values.get("blocks", 1) // parts
    return more | {"in_features": columns, "out_features": len(kernel) * repeats}


def tdnn(values: Values) -> Values:
    use_bias = len(values["bias"]) > 0 if "bias" in values else values.get("use_bias", True)
    unused = () if use_bias else ("bias", "bias_mean", "bias_stddev")
    return matrix_sizes(values) | {"use_bias": use_bias} | dict.fromkeys(unused)


def random_values(values: Values, *shape: int) -> np.ndarray:
    return values["generator"].normal(size=shape)


def fixed_affine(values: Values) -> Values:
    if "kernel" in values:
        matrix = np.column_stack([values["kernel"], values["bias"]])
    elif (matrix := values.get("matrix")) is None:
        matrix = random_values(values, values["out_features"], values["in_features"] + 1)
    return dict.fromkeys(("kernel", "bias", "in_features", "out_features")) | {"matrix": matrix}


def length_of(array: str, name: str) -> Any:
    return lambda values: {name: values[array].shape[-1]} if array in values else {}


def lstm(values: Values) -> Values:
    if "repair" not in values:
        return {}
    if values["repair"].shape != (10,):
        raise ValueError("<SelfRepairConfig> does not have 10 values.")
    sigmoid, _, tanh, _, _, scale = values["repair"][:6].tolist()
    repair = {"sigmoid_threshold": sigmoid, "tanh_threshold": tanh, "self_repair_scale": scale}
    return repair | {"repair": None, "cell_features": values["peepholes"].shape[1]}


def describe_lstm(layer: L.LstmNonlinearity) -> Values:
    options = [repair.options for repair in layer.repairs]
    return {"repair": [each.lower for each in options] + [each.scale for each in options]}


def gru_sizes(values: Values) -> Values:
    names = "cell_features", "recurrent_features"
    return dict(zip(names, values["kernel"].shape, strict=True)) if "kernel" in values else {}


def convolution(values: Values) -> Values:
    more: Values = dict.fromkeys(("time_offsets", "height_offsets", "init_unit"))
    offsets = values.get("offsets") or itertools.product(
        values["time_offsets"], values["height_offsets"]
    )
    more["offsets"] = offsets = [tuple(pair) for pair in offsets]
    if "kernel" in values:
        rows, columns = values["kernel"].shape
        return more | {"filters_out": rows, "filters_in": columns // len(offsets)}
    offsets.sort()
    if values.get("init_unit"):
        if (0, 0) not in offsets or values["filters_in"] != values["filters_out"]:
            raise ValueError("init-unit needs the offset 0,0, and as many filters out as in.")
        size = values["filters_in"]
        more["kernel"] = np.eye(size, size * len(offsets), size * offsets.index((0, 0)))
    return more


def convolution_gradient(values: Values) -> L.NaturalGradient:
    return L.TimeHeightConvolution.default_natural_gradient(
        values["filters_in"] * len(values["offsets"])
    )


def attention(values: Values) -> Values:
    unset = (
        name for name in ("left_required", "right_required", "key_scale") if values.get(name, 0) < 0
    )
    return dict.fromkeys(unset)


def matrix_gradient(_: Values) -> L.NaturalGradient:
    return L.NaturalGradient()
