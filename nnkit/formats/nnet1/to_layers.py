"""The layer that does what a record describes."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnkit import layers
from nnkit.formats.nnet1.fields import Record
from nnkit.formats.nnet1.table import PATCH_SIZES, POOL_SIZES, projection_features
from nnkit.functional import LSTMSpec, unpack_kaldi
from nnkit.layers import nnet1
from nnkit.optim import UpdateOptions

KEPT_SETTINGS = "BiasLearnRateCoef", "GradClip"
"""Those that no layer holds. They stay in the metadata, for nnet1's optimiser and its file."""
LSTM_BOUNDS = {"cell_clip": "CellClip", "diff_clip": "DiffClip", "cell_diff_clip": "CellDiffClip"}

PLAIN_LAYERS: dict[str, type] = {
    "Sigmoid": layers.Sigmoid,
    "Tanh": layers.Tanh,
    "Softmax": layers.Softmax,
    "HiddenSoftmax": nnet1.HiddenSoftmax,
}
POOLING_LAYERS: dict[str, type] = {
    "MaxPoolingComponent": nnet1.MaxPooling,
    "AveragePoolingComponent": nnet1.AveragePooling,
}


def layer_of(record: Record) -> nnx.Module:
    """For a `RecurrentComponent`, the affine map of its input and its previous output."""
    return _MAKERS[record.kind](record)


def bound_of(settings: Mapping[str, float], name: str) -> float | None:
    """A bound that is not positive is off."""
    return bound if (bound := settings.get(name, 0)) > 0 else None


def recurrent_tanh(features: int, settings: Mapping[str, float]) -> layers.Tanh:
    bound = bound_of(settings, "DiffClip")
    return layers.Tanh(features) if bound is None else nnet1.ClippedTanh(features, diff_clip=bound)


def _update(record: Record, name: str = "LearnRateCoef") -> UpdateOptions:
    max_norm = bound_of(record.settings, "MaxNorm") or 0.0
    return UpdateOptions(learning_rate_factor=record.settings[name], max_norm=max_norm)


def _plain_training(record: Record) -> dict[str, Any]:
    return {"natural_gradient": False, "update": _update(record)}


def _affine(record: Record) -> nnx.Module:
    kind = layers.Affine if "bias" in record.weights else layers.Linear
    matrix = np.column_stack(list(record.weights.values()))
    return kind.from_matrix(matrix, **_plain_training(record))


def _convolution(record: Record) -> nnx.Module:
    size, step, stride = (record.settings[name] for name in PATCH_SIZES)
    shape = record.in_features, record.out_features, size, step, stride
    layer = nnet1.PatchConvolution(
        *shape, rngs=None, param_stddev=0.0, bias_stddev=0.0, update=_update(record)
    )
    layer.kernel, layer.bias = (
        nnx.Param(jnp.asarray(record.weights[name], jnp.float32)) for name in ("Filters", "Bias")
    )
    return layer


def _lstm(record: Record) -> nnx.Module:
    spec = LSTMSpec(
        record.in_features,
        record.settings["CellDim"],
        projection=projection_features(record),
        bidirectional=record.kind == "BlstmProjected",
        merge="sum" if record.summed else "concat",
        peepholes=True,
    )
    vector = np.concatenate([each.ravel() for each in record.weights.values()], dtype=np.float32)
    bounds = {option: bound_of(record.settings, name) for option, name in LSTM_BOUNDS.items()}
    return layers.LSTM.from_weights(
        unpack_kaldi(vector, spec),
        merge=spec.merge,
        update=_update(record),
        **bounds,
    )


def _parametric_relu(record: Record) -> nnx.Module:
    layer = nnet1.ParametricRelu(record.in_features)
    for slopes, name in ((layer.alphas, "Alpha"), (layer.betas, "Beta")):
        slopes.values.set_value(jnp.asarray(record.weights[name], jnp.float32))
        slopes.update = _update(record, f"{name}LearnRateCoef")
    return layer


def _pooling(record: Record) -> nnx.Module:
    sizes = (record.settings[name] for name in POOL_SIZES)
    return POOLING_LAYERS[record.kind](record.in_features, *sizes)


_MAKERS: dict[str, Callable[[Record], nnx.Module]] = {
    **dict.fromkeys(("AffineTransform", "LinearTransform", "RecurrentComponent"), _affine),
    **dict.fromkeys(("LstmProjected", "BlstmProjected"), _lstm),
    **dict.fromkeys(PLAIN_LAYERS, lambda record: PLAIN_LAYERS[record.kind](record.in_features)),
    **dict.fromkeys(POOLING_LAYERS, _pooling),
    "ConvolutionalComponent": _convolution,
    "ParametricRelu": _parametric_relu,
    "AddShift": lambda record: layers.PerElementOffset(
        record.in_features, offsets=record.weights["values"], **_plain_training(record)
    ),
    "Rescale": lambda record: layers.PerElementScale(
        record.in_features, scales=record.weights["values"], **_plain_training(record)
    ),
    "Dropout": lambda record: layers.InvertedDropout(
        record.in_features, record.settings["DropoutRate"]
    ),
    "LengthNormComponent": lambda record: layers.Normalize(
        record.in_features, target_rms=record.in_features**-0.5
    ),
    "Splice": lambda record: layers.Splice(record.in_features, record.integers),
    "Copy": lambda record: nnet1.Copy(record.in_features, [n - 1 for n in record.integers]),
    "BlockSoftmax": lambda record: nnet1.BlockSoftmax(record.integers),
}
