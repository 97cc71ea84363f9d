"""The records that do what a layer does."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from flax import nnx

from nnkit import layers
from nnkit.formats.nnet1.fields import Record
from nnkit.formats.nnet1.table import TYPES, new_record
from nnkit.formats.nnet1.to_layers import LSTM_BOUNDS
from nnkit.functional import LSTMWeights, pack_kaldi
from nnkit.layers import nnet1

AFFINE_LAYERS = layers.Affine, layers.NaturalGradientAffine, layers.Linear, layers.FixedAffine


def why_unsupported(layer: nnx.Module) -> str | None:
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
    """For a layer with no `why_unsupported`. Settings that it does not hold have their defaults."""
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


def rate_factor(module: Any) -> float:
    """A module without an `update` is not trained."""
    update = getattr(module, "update", None)
    return 0.0 if update is None else update.learning_rate_factor


def _record(layer: Any, kind: str, *weights: Any, **settings: float) -> list[Record]:
    """One record with the layer's widths, and the settings that are its arguments."""
    arguments = layer.constructor_arguments()
    settings |= {each: arguments[name] for each, name in TYPES[kind].arguments.items()}
    return [make_record(kind, layer.in_features, layer.out_features, weights, **settings)]


def _affine(layer: Any) -> list[Record]:
    if layer.bias is None:
        return _record(layer, "LinearTransform", layer.kernel, LearnRateCoef=rate_factor(layer))
    return _record(layer, "AffineTransform", layer.kernel, layer.bias, **_matrix_settings(layer))


def _matrix_settings(layer: Any) -> dict[str, float]:
    max_norm = layer.update.max_norm if hasattr(layer, "update") else 0.0
    return {"LearnRateCoef": rate_factor(layer), "MaxNorm": max_norm}


def _per_element(kind: str, attribute: str) -> Callable[[Any], list[Record]]:
    def convert(layer: Any) -> list[Record]:
        # An offset may be one block, which a row repeats.
        values = np.resize(np.asarray(getattr(layer, attribute)[...]), layer.in_features)
        return _record(layer, kind, values, LearnRateCoef=rate_factor(layer))

    return convert


def _convolution(layer: nnet1.PatchConvolution) -> list[Record]:
    settings = _matrix_settings(layer)
    return _record(layer, "ConvolutionalComponent", layer.kernel, layer.bias, **settings)


def _parametric_relu(layer: nnet1.ParametricRelu) -> list[Record]:
    rates = {
        "AlphaLearnRateCoef": rate_factor(layer.alphas),
        "BetaLearnRateCoef": rate_factor(layer.betas),
    }
    return _record(layer, "ParametricRelu", layer.alphas(), layer.betas(), **rates)


def _relu(layer: layers.RectifiedLinear) -> list[Record]:
    return _record(layer, "ParametricRelu", np.ones(layer.in_features), np.zeros(layer.in_features))


def _normalize(layer: layers.Normalize) -> list[Record]:
    records = _record(layer, "LengthNormComponent")
    length = layer.target_rms * math.sqrt(layer.in_features)
    if not math.isclose(length, 1):
        records += _record(layer, "Rescale", np.full(layer.in_features, length), LearnRateCoef=0)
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
            LearnRateCoef=rate_factor(lstm.cells[depth * spec.directions]),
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
    **{each.layer: partial(_record, kind=kind) for kind, each in TYPES.items() if each.layer},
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
    layers.LSTM: _lstm,
    layers.Normalize: _normalize,
    layers.RectifiedLinear: _relu,
    layers.Splice: _with_integers("Splice", "offsets"),
    nnet1.BlockSoftmax: _with_integers("BlockSoftmax", "sizes"),
    nnet1.ClippedTanh: partial(_record, kind="Tanh"),
    nnet1.ParametricRelu: _parametric_relu,
    nnet1.PatchConvolution: _convolution,
}
