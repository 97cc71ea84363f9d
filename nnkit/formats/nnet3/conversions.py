"""Where a component's fields and its layer's arguments differ, the one from the other.

Those named `write_` are a `ComponentType`'s `before_writing`, and the rest its `after_reading`.
Values from a config, unlike a file's, have a `generator` to draw weights with.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from nnkit._core.budget import check_values
from nnkit._core.checks import check_range
from nnkit.formats.nnet3.fields import Values

MAX_TAPS = 10_000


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


def write_tdnn(values: Values) -> Values:
    return {} if values["use_bias"] else {"bias": np.zeros(0)}


def fixed_affine(values: Values) -> Values:
    if "kernel" in values:
        matrix = np.column_stack([values["kernel"], values["bias"]])
    elif (matrix := values.get("matrix")) is None:
        shape = values["out_features"], values["in_features"] + 1
        matrix = values["generator"].normal(size=shape)
    return dict.fromkeys(("kernel", "bias", "in_features", "out_features")) | {"matrix": matrix}


def fixed_vector(name: str) -> Callable[[Values], Values]:
    def convert(values: Values) -> Values:
        if (vector := values.get(name)) is None:
            shape, value = (values["features"],), values.get("scale")
            draw = values["generator"].normal
            vector = draw(size=shape) if value is None else np.full(shape, value)
        return {name: vector, "features": None, "scale": None}

    return convert


def length_of(array: str, name: str) -> Callable[[Values], Values]:
    return lambda values: {name: len(values[array])} if array in values else {}


def per_element_offset(values: Values) -> Values:
    return {} if "features" in values else length_of("offsets", "features")(values)


def scale_and_offset(values: Values) -> Values:
    if "scales" not in values:
        return {}
    # A file does not keep the update period that Kaldi sets after a config.
    return {"block_features": len(values["scales"]), "ng.update_period": 1}


def lstm(values: Values) -> Values:
    if "repair" not in values:
        return {}
    if values["repair"].shape != (10,):
        raise ValueError("<SelfRepairConfig> does not have 10 values.")
    sigmoid, _, tanh, _, _, scale = values["repair"][:6].tolist()
    repair = {"sigmoid_threshold": sigmoid, "tanh_threshold": tanh, "self_repair_scale": scale}
    return repair | {"repair": None, "cell_features": values["peepholes"].shape[1]}


def write_lstm(values: Values) -> Values:
    sigmoid, tanh = values["sigmoid_threshold"], values["tanh_threshold"]
    return {"repair": [sigmoid, sigmoid, tanh, sigmoid, tanh, *5 * [values["self_repair_scale"]]]}


def gru_sizes(values: Values) -> Values:
    names = "cell_features", "recurrent_features"
    return dict(zip(names, values["kernel"].shape, strict=True)) if "kernel" in values else {}


def convolution(values: Values) -> Values:
    if "generator" in values:
        _check_convolution(values)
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


def _check_convolution(values: Values) -> None:
    """Its taps are listed, and a unit kernel is made, before the layer can count its weights."""
    taps = len(values.get("offsets", ())) or math.prod(
        len(values[name]) for name in ("time_offsets", "height_offsets")
    )
    check_range("The number of offsets", taps, 1, MAX_TAPS)
    check_values(taps * values["filters_in"] * values["filters_out"])


def attention(values: Values) -> Values:
    unset = (
        name for name in ("left_required", "right_required", "key_scale") if values.get(name, 0) < 0
    )
    return dict.fromkeys(unset)


def write_normalize(values: Values) -> Values:
    return {"block_features": None} if values["block_features"] == values["features"] else {}


def write_general_dropout(values: Values) -> Values:
    return {} if values["specaugment_max_proportion"] else {"specaugment_max_regions": 1}


def composite(values: Values) -> Values:
    """Its `components` have been read, each as a `FileComponent`."""
    layers, metadata = ([part[index] for part in values["components"]] for index in (0, 1))
    return {"components": layers, "metadata.components": metadata}


def write_composite(values: Values) -> Values:
    return {"components": len(values["components"]), "max_rows": values["max_rows"] or 0}
