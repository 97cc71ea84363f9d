"""The fields of each type of component, for reading, writing and prototypes alike."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from nnkit import layers
from nnkit.formats.nnet1.fields import ComponentType, Initialiser, Record, Shape, Weight
from nnkit.functional.nnet1 import filter_shape, pooled_features

_PATCH = {"PatchDim": "patch_features", "PatchStep": "patch_step", "PatchStride": "patch_stride"}
_POOL = {"PoolSize": "pool_size", "PoolStep": "pool_step", "PoolStride": "pool_stride"}


def _gaussian(rng: np.random.Generator, options: Mapping[str, float], shape: Shape) -> np.ndarray:
    return options["ParamStddev"] * rng.normal(size=shape)


def _bias(rng: np.random.Generator, options: Mapping[str, float], shape: Shape) -> np.ndarray:
    return options["BiasMean"] + options["BiasRange"] * rng.uniform(-0.5, 0.5, shape)


def _constant(option: str) -> Initialiser:
    return lambda rng, options, shape: np.full(shape, options[option])


def _within(option: str) -> Initialiser:
    return lambda rng, options, shape: options[option] * rng.uniform(-1, 1, shape)


_uniform, _small = _within("ParamRange"), _within("ParamScale")


def _open_forget_gate(
    rng: np.random.Generator, options: Mapping[str, float], shape: Shape
) -> np.ndarray:
    return _uniform(rng, options, shape) + np.repeat([0, 0, 1, 0], shape[0] // 4)


def _as_stated(record: Record) -> int:
    return record.out_features


def _out_by_in(record: Record) -> Shape:
    return record.out_features, record.in_features


def _per_output(record: Record) -> Shape:
    return (record.out_features,)


def _filters(record: Record) -> Shape:
    sizes = (record.settings[name] for name in _PATCH)
    return filter_shape(record.in_features, record.out_features, *sizes)


def _pooled(record: Record) -> int:
    return pooled_features(record.in_features, *(record.settings[name] for name in _POOL))


def _branch_outputs(record: Record) -> int:
    taken = sum(branch[0].in_features for branch in record.branches)
    if taken != record.in_features:
        raise ValueError(f"Its networks take {taken} features, expected {record.in_features}.")
    return sum(branch[-1].out_features for branch in record.branches)


def _block_total(record: Record) -> int:
    if sum(record.integers) != record.in_features:
        raise ValueError(f"Its blocks total {sum(record.integers)}, expected {record.in_features}.")
    return record.in_features


def projection_features(record: Record) -> int:
    halved = record.kind == "BlstmProjected" and not record.summed
    return record.out_features // 2 if halved else record.out_features


def _direction(way: str, bias: Initialiser) -> tuple[Weight, ...]:
    def cells(record: Record) -> int:
        return record.settings["CellDim"]

    def matrix(name: str, shape: Callable[[Record], Shape]) -> Weight:
        return Weight(f"{way}.{name}", True, shape, _uniform)

    return (
        matrix("input_kernel", lambda record: (4 * cells(record), record.in_features)),
        matrix("recurrent_kernel", lambda record: (4 * cells(record), projection_features(record))),
        Weight(f"{way}.bias", False, lambda record: (4 * cells(record),), bias),
        *(
            Weight(f"{way}.{gate}_peephole", False, lambda record: (cells(record),), _uniform)
            for gate in ("input", "forget", "output")
        ),
        matrix("projection", lambda record: (projection_features(record), cells(record))),
    )


_RATE = {"LearnRateCoef": 1.0}
_RATES = _RATE | {"BiasLearnRateCoef": 1.0}
_KERNEL = Weight("kernel", True, _out_by_in, _gaussian)
_AFFINE = ComponentType(
    settings=_RATES | {"MaxNorm": 0.0},
    weights=(_KERNEL, Weight("bias", False, _per_output, _bias)),
    options={"ParamStddev": 0.1, "BiasMean": -2.0, "BiasRange": 2.0},
    out_features=_as_stated,
)
_LSTM = ComponentType(
    sizes=("CellDim",),
    settings=_RATES | {"CellClip": 50.0, "DiffClip": 1.0, "CellDiffClip": 0.0, "GradClip": 250.0},
    weights=_direction("forward", _uniform),
    options={"ParamRange": 0.1},
    out_features=_as_stated,
)
_PER_ELEMENT = ComponentType(
    settings=_RATE,
    weights=(Weight("values", False, _per_output, _constant("InitParam")),),
    options={"InitParam": 0.0},
)
_POOLING = ComponentType(sizes=tuple(_POOL), arguments=_POOL, out_features=_pooled)

TYPES: dict[str, ComponentType] = {
    "AffineTransform": _AFFINE,
    "LinearTransform": replace(
        _AFFINE, settings=_RATE, weights=(_KERNEL,), options={"ParamStddev": 0.1}
    ),
    "ConvolutionalComponent": replace(
        _AFFINE,
        sizes=tuple(_PATCH),
        arguments=_PATCH,
        weights=(
            Weight("Filters", True, _filters, _gaussian, labelled=True),
            Weight("Bias", False, lambda record: _filters(record)[:1], _bias, labelled=True),
        ),
    ),
    "LstmProjected": _LSTM,
    "BlstmProjected": replace(
        _LSTM,
        weights=_direction("forward", _open_forget_gate)
        + _direction("backward", _open_forget_gate),
        out_features=lambda record: projection_features(record) * (1 if record.summed else 2),
    ),
    "RecurrentComponent": ComponentType(
        settings={"GradClip": 0.0, "DiffClip": 0.0} | _RATES,
        weights=(
            Weight("input_kernel", True, _out_by_in, _small),
            Weight("recurrent_kernel", True, lambda record: 2 * _per_output(record), _small),
            Weight("bias", False, _per_output, _small),
        ),
        options={"ParamScale": 0.02},
        out_features=_as_stated,
    ),
    "ParametricRelu": ComponentType(
        settings={"AlphaLearnRateCoef": 0.0, "BetaLearnRateCoef": 0.0},
        weights=tuple(
            Weight(name, False, _per_output, _constant(name)) for name in ("Alpha", "Beta")
        ),
        options={"Alpha": 1.0, "Beta": 0.0},
    ),
    "AddShift": _PER_ELEMENT,
    "Rescale": _PER_ELEMENT,
    "MaxPoolingComponent": replace(_POOLING, layer=layers.nnet1.MaxPooling),
    "AveragePoolingComponent": replace(_POOLING, layer=layers.nnet1.AveragePooling),
    "Dropout": ComponentType(
        settings={"DropoutRate": 0.5},
        layer=layers.InvertedDropout,
        arguments={"DropoutRate": "rate"},
    ),
    "Splice": ComponentType(
        has_integers=True, out_features=lambda record: len(record.integers) * record.in_features
    ),
    "Copy": ComponentType(has_integers=True, out_features=lambda record: len(record.integers)),
    "BlockSoftmax": ComponentType(has_integers=True, out_features=_block_total),
    "ParallelComponent": ComponentType(has_branches=True, out_features=_branch_outputs),
    "LengthNormComponent": ComponentType(),
    **{
        layer.__name__: ComponentType(layer=layer)
        for layer in (layers.Sigmoid, layers.Tanh, layers.Softmax, layers.nnet1.HiddenSoftmax)
    },
}

_MARKERS_OF_2015 = {
    "<lstmprojectedstreams>": "LstmProjected",
    "<blstmprojectedstreams>": "BlstmProjected",
}
_KINDS = {f"<{kind.lower()}>": kind for kind in TYPES} | _MARKERS_OF_2015
SETTINGS_OF_2015 = {"DiffClip": 0.0, "GradClip": 0.0}
"""Where the defaults of the 2015 LSTMs differ from today's."""
_OLD_SETTINGS: dict[str, tuple[str, Callable[[float], float]]] = {
    "ClipGradient": ("GradClip", float),
    "DropoutRetention": ("DropoutRate", lambda retention: 1 - retention),
}


def type_named(marker: str) -> str | None:
    """The type that a token names, in any case and by its present or its old name."""
    return _KINDS.get(marker.lower())


def type_of_2015(marker: str, words: Iterable[str]) -> ComponentType | None:
    """The type that a prototype's line asks for, if it has an old marker and no later token."""
    kind = _MARKERS_OF_2015.get(marker.lower())
    later = {f"<{name}>" for name in (*_LSTM.settings, *_LSTM.options)}
    if kind is None or later.intersection(words):
        return None
    return replace(
        TYPES[kind],
        settings={**_LSTM.settings, **SETTINGS_OF_2015},
        weights=tuple(weight._replace(initialise=_small) for weight in TYPES[kind].weights),
        options={"ParamScale": 0.02},
    )


def setting_tokens(kind: str) -> list[str]:
    """Those that may come before a component's data, old spellings included."""
    names = [*TYPES[kind].sizes, *TYPES[kind].settings]
    names += [old for old, (new, _) in _OLD_SETTINGS.items() if new in names]
    return [f"<{name}>" for name in names]


def store_setting(record: Record, name: str, value: float) -> None:
    if name in _OLD_SETTINGS:
        name, convert = _OLD_SETTINGS[name]
        value = convert(value)
    record.settings[name] = value


def new_record(kind: str, in_features: int, out_features: int) -> Record:
    """With the default settings, and no data yet."""
    return Record(kind, in_features, out_features, dict(TYPES[kind].settings))
