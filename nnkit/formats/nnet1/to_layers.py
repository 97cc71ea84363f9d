"""The layer that does what a record describes."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnkit import layers
from nnkit._core.host import zero_key
from nnkit.formats.nnet1.fields import Record
from nnkit.formats.nnet1.table import TYPES, projection_features
from nnkit.formats.reading import layer_with_weights
from nnkit.functional import LSTMSpec, unpack_kaldi
from nnkit.layers import nnet1
from nnkit.optim import UpdateOptions

METADATA_SETTINGS = "BiasLearnRateCoef", "GradClip"
"""Those that no layer holds. They stay in the metadata, for nnet1's optimiser and its file."""
LSTM_BOUNDS = {"cell_clip": "CellClip", "diff_clip": "DiffClip", "cell_diff_clip": "CellDiffClip"}


def layer_of(record: Record) -> nnx.Module:
    """For a `RecurrentComponent`, the affine map of its input and its previous output."""
    if (layer := TYPES[record.kind].layer) is not None:
        return layer(record.in_features, **_arguments(record))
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


def _arguments(record: Record) -> dict[str, Any]:
    return {name: record.settings[each] for each, name in TYPES[record.kind].arguments.items()}


def _convolution(record: Record) -> nnx.Module:
    widths = {"in_features": record.in_features, "out_features": record.out_features}
    arguments = widths | _arguments(record) | {"update": _update(record)}
    weights = {"kernel": record.weights["Filters"], "bias": record.weights["Bias"]}
    return layer_with_weights(nnet1.PatchConvolution, arguments, weights, nnx.Rngs(zero_key()))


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
    weights = unpack_kaldi(vector, spec)
    return layers.LSTM.from_weights(weights, merge=spec.merge, update=_update(record), **bounds)


def _parametric_relu(record: Record) -> nnx.Module:
    layer = nnet1.ParametricRelu(record.in_features)
    for slopes, name in ((layer.alphas, "Alpha"), (layer.betas, "Beta")):
        slopes.values.set_value(jnp.asarray(record.weights[name], jnp.float32))
        slopes.update = _update(record, f"{name}LearnRateCoef")
    return layer


_MAKERS: dict[str, Callable[[Record], nnx.Module]] = {
    **dict.fromkeys(("AffineTransform", "LinearTransform", "RecurrentComponent"), _affine),
    **dict.fromkeys(("LstmProjected", "BlstmProjected"), _lstm),
    "ConvolutionalComponent": _convolution,
    "ParametricRelu": _parametric_relu,
    "AddShift": lambda record: layers.PerElementOffset(
        record.in_features, offsets=record.weights["values"], **_plain_training(record)
    ),
    "Rescale": lambda record: layers.PerElementScale(
        record.in_features, scales=record.weights["values"], **_plain_training(record)
    ),
    "LengthNormComponent": lambda record: layers.Normalize(
        record.in_features, target_rms=record.in_features**-0.5
    ),
    "Splice": lambda record: layers.Splice(record.in_features, record.integers),
    "Copy": lambda record: nnet1.Copy(record.in_features, [n - 1 for n in record.integers]),
    "BlockSoftmax": lambda record: nnet1.BlockSoftmax(record.integers),
}
