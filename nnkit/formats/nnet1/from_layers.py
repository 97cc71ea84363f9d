"""The records that do what a layer does."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from flax import nnx

from nnkit import layers
from nnkit.formats.nnet1.fields import Record
from nnkit.formats.nnet1.table import PATCH_SIZES, POOL_SIZES, TYPES, new_record
from nnkit.formats.nnet1.to_layers import LSTM_BOUNDS, PLAIN_LAYERS, POOLING_LAYERS
from nnkit.functional import LSTMWeights, pack_kaldi
from nnkit.layers import nnet1

AFFINE_LAYERS = layers.Affine, layers.NaturalGradientAffine, layers.Linear, layers.FixedAffine
_KINDS = {layer: kind for kind, layer in (PLAIN_LAYERS | POOLING_LAYERS).items()}


def obstacle(layer: nnx.Module) -> str | None:
    """Why nnet1 has no equivalent of a layer, if it has none."""
    # By exact type, since a subclass may compute something else.
    if type(layer) not in _CONVERTERS:
        return type(layer).__name__
    if isinstance(layer, layers.LSTM) and (layer.spec.layer_norm or layer.options.zoneout):
        return f"LSTM with {'layer norm' if layer.spec.layer_norm else 'zoneout'}"
    if isinstance(layer, layers.Normalize) and (
        layer.add_log_stddev or layer.block_features != layer.in_features
    ):
        return "Normalize with blocks or a log deviation"
    return None


def records_of(layer: Any) -> list[Record]:
    """For a layer with no `obstacle`. Settings that it does not hold have their defaults."""
    return _CONVERTERS[type(layer)](layer)


def make_record(
    kind: str, in_features: int, out_features: int, weights: Iterable[Any] = (), **settings: float
) -> Record:
    """`weights` are in the order of the file."""
    record = new_record(kind, in_features, out_features)
    record.settings |= settings
    for field, values in zip(TYPES[kind].weights, weights, strict=False):
        record.weights[field.name] = np.asarray(values[...], np.float32)
    return record


def copy_record(in_features: int, columns: Iterable[int]) -> Record:
    numbers = tuple(column + 1 for column in columns)
    return Record("Copy", in_features, len(numbers), integers=numbers)


def rate_of(module: Any) -> float:
    """A module without an `update` is not trained."""
    update = getattr(module, "update", None)
    return 0.0 if update is None else update.learning_rate_factor


def _like(layer: Any, kind: str, *weights: Any, **settings: float) -> list[Record]:
    return [make_record(kind, layer.in_features, layer.out_features, weights, **settings)]


def _affine(layer: Any) -> list[Record]:
    if layer.bias is None:
        return _like(layer, "LinearTransform", layer.kernel, LearnRateCoef=rate_of(layer))
    return _like(layer, "AffineTransform", layer.kernel, layer.bias, **_matrix_settings(layer))


def _matrix_settings(layer: Any) -> dict[str, float]:
    max_norm = layer.update.max_norm if hasattr(layer, "update") else 0.0
    return {"LearnRateCoef": rate_of(layer), "MaxNorm": max_norm}


def _per_element(kind: str, attribute: str) -> Callable[[Any], list[Record]]:
    def convert(layer: Any) -> list[Record]:
        # An offset may be one block, which a row repeats.
        values = np.resize(np.asarray(getattr(layer, attribute)[...]), layer.in_features)
        return _like(layer, kind, values, LearnRateCoef=rate_of(layer))

    return convert


def _convolution(layer: nnet1.PatchConvolution) -> list[Record]:
    sizes = layer.patch_features, layer.patch_step, layer.patch_stride
    settings = dict(zip(PATCH_SIZES, sizes, strict=True)) | _matrix_settings(layer)
    return _like(layer, "ConvolutionalComponent", layer.kernel, layer.bias, **settings)


def _pooling(layer: nnet1.Pooling) -> list[Record]:
    sizes = layer.pool_size, layer.pool_step, layer.pool_stride
    return _like(layer, _KINDS[type(layer)], **dict(zip(POOL_SIZES, sizes, strict=True)))


def _parametric_relu(layer: nnet1.ParametricRelu) -> list[Record]:
    rates = {"AlphaLearnRateCoef": rate_of(layer.alphas), "BetaLearnRateCoef": rate_of(layer.betas)}
    return _like(layer, "ParametricRelu", layer.alphas(), layer.betas(), **rates)


def _relu(layer: layers.RectifiedLinear) -> list[Record]:
    return _like(layer, "ParametricRelu", np.ones(layer.in_features), np.zeros(layer.in_features))


def _normalize(layer: layers.Normalize) -> list[Record]:
    records = _like(layer, "LengthNormComponent")
    length = layer.target_rms * math.sqrt(layer.in_features)
    if not math.isclose(length, 1):
        records += _like(layer, "Rescale", np.full(layer.in_features, length), LearnRateCoef=0)
    return records


def _with_integers(kind: str, attribute: str) -> Callable[[Any], list[Record]]:
    return lambda layer: [
        Record(kind, layer.in_features, layer.out_features, integers=getattr(layer, attribute))
    ]


def _lstm(lstm: layers.LSTM) -> list[Record]:
    spec, records = lstm.spec, []
    width = spec.directions * spec.state_features
    for depth, cells in enumerate(lstm.weights):
        if depth and lstm.dropout:
            widths = spec.out_features, spec.out_features
            records.append(make_record("Dropout", *widths, DropoutRate=lstm.dropout))
        record = make_record(
            "BlstmProjected" if spec.bidirectional else "LstmProjected",
            cells[0].in_features,
            width,
            CellDim=spec.hidden_features,
            LearnRateCoef=rate_of(lstm.cells[depth * spec.directions]),
        )
        for option, name in LSTM_BOUNDS.items():
            record.settings[name] = getattr(lstm.options, option) or 0.0
        rest = np.asarray(pack_kaldi([[_completed(cell) for cell in cells]]), np.float32)
        for field in TYPES[record.kind].weights:
            shape = field.shape(record)
            values, rest = np.split(rest, [math.prod(shape)])
            record.weights[field.name] = values.reshape(shape)
        records.append(record)
        if width != spec.out_features:
            # Today's Kaldi only concatenates the directions.
            adder = np.tile(np.eye(spec.out_features), 2)
            records.append(
                make_record("LinearTransform", width, len(adder), [adder], LearnRateCoef=0)
            )
    return records


def _completed(cell: LSTMWeights) -> LSTMWeights:
    """Kaldi's cell always has a bias, peepholes and a projection; these ones change nothing."""
    size = cell.hidden_features
    neutral: dict[str, Any] = {
        "bias": np.zeros(4 * size, np.float32),
        "peepholes": np.zeros((3, size), np.float32),
        "projection": np.eye(size, dtype=np.float32),
    }
    return cell._replace(**{k: each for k, each in neutral.items() if getattr(cell, k) is None})


_CONVERTERS: dict[type, Callable[[Any], list[Record]]] = {
    **dict.fromkeys(AFFINE_LAYERS, _affine),
    **dict.fromkeys(PLAIN_LAYERS.values(), lambda layer: _like(layer, _KINDS[type(layer)])),
    **dict.fromkeys(POOLING_LAYERS.values(), _pooling),
    **dict.fromkeys(
        (layers.PerElementScale, layers.NaturalGradientPerElementScale, layers.FixedScale),
        _per_element("Rescale", "scales"),
    ),
    **dict.fromkeys(
        (nnet1.Copy, layers.Permute),
        lambda layer: [copy_record(layer.in_features, layer.column_map)],
    ),
    layers.PerElementOffset: _per_element("AddShift", "offsets"),
    layers.FixedBias: _per_element("AddShift", "bias"),
    layers.InvertedDropout: lambda layer: _like(layer, "Dropout", DropoutRate=layer.rate),
    layers.LSTM: _lstm,
    layers.Normalize: _normalize,
    layers.RectifiedLinear: _relu,
    layers.Splice: _with_integers("Splice", "offsets"),
    nnet1.BlockSoftmax: _with_integers("BlockSoftmax", "sizes"),
    nnet1.ClippedTanh: lambda layer: _like(layer, "Tanh"),
    nnet1.ParametricRelu: _parametric_relu,
    nnet1.PatchConvolution: _convolution,
}
