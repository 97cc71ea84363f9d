"""Flax NNX modules. They own parameters and state, and leave the maths to `nnkit.functional`."""

import functools
import inspect
from typing import TypeVar

from nnkit.layers import nnet1
from nnkit.layers.activations import (
    Clip,
    Cosine,
    Exp,
    Hardmax,
    Log,
    LogSoftmax,
    RectifiedLinear,
    ReLU,
    Sigmoid,
    Softmax,
    Tanh,
)
from nnkit.layers.affine import (
    Affine,
    BlockAffine,
    FixedAffine,
    Linear,
    NaturalGradientAffine,
    NaturalGradientRepeatedAffine,
    RepeatedAffine,
)
from nnkit.layers.batch_norm import BatchNorm
from nnkit.layers.clipping import BackpropTruncation, ClipGradient, NoOp
from nnkit.layers.component import Component, Fixed
from nnkit.layers.composite import Composite
from nnkit.layers.dropout import (
    Dropout,
    DropoutMask,
    GeneralDropout,
    InvertedDropout,
    SpecAugmentTimeMask,
)
from nnkit.layers.elementwise import (
    ConstantFunction,
    FixedBias,
    FixedScale,
    NaturalGradientPerElementScale,
    PerElementOffset,
    PerElementScale,
    ScaleAndOffset,
)
from nnkit.layers.gates import GruNonlinearity, LstmNonlinearity, OutputGruNonlinearity
from nnkit.layers.gmm import GMMLogLikelihood
from nnkit.layers.groups import ElementwiseProduct, Normalize, Permute, Pnorm, SumBlock, SumGroup
from nnkit.layers.layer import Layer
from nnkit.layers.lstm import LSTM
from nnkit.layers.preconditioners import NaturalGradient
from nnkit.layers.rules import RuleState
from nnkit.layers.vector import Vector
from nnkit.layers.windows import (
    RestrictedAttention,
    Splice,
    StatisticsExtraction,
    StatisticsPooling,
    Tdnn,
    TimeHeightConvolution,
)

__all__ = [
    "LSTM",
    "Affine",
    "BackpropTruncation",
    "BatchNorm",
    "BlockAffine",
    "Clip",
    "ClipGradient",
    "Component",
    "Composite",
    "ConstantFunction",
    "Cosine",
    "Dropout",
    "DropoutMask",
    "ElementwiseProduct",
    "Exp",
    "Fixed",
    "FixedAffine",
    "FixedBias",
    "FixedScale",
    "GMMLogLikelihood",
    "GeneralDropout",
    "GruNonlinearity",
    "Hardmax",
    "InvertedDropout",
    "Linear",
    "Log",
    "LogSoftmax",
    "LstmNonlinearity",
    "NaturalGradient",
    "NaturalGradientAffine",
    "NaturalGradientPerElementScale",
    "NaturalGradientRepeatedAffine",
    "NoOp",
    "Normalize",
    "OutputGruNonlinearity",
    "PerElementOffset",
    "PerElementScale",
    "Permute",
    "Pnorm",
    "ReLU",
    "RectifiedLinear",
    "RepeatedAffine",
    "RestrictedAttention",
    "RuleState",
    "ScaleAndOffset",
    "Sigmoid",
    "Softmax",
    "SpecAugmentTimeMask",
    "Splice",
    "StatisticsExtraction",
    "StatisticsPooling",
    "SumBlock",
    "SumGroup",
    "Tanh",
    "Tdnn",
    "TimeHeightConvolution",
    "Vector",
    "register",
]

ComponentClass = TypeVar("ComponentClass", bound=type[Component])


_registered: dict[str, type] = {}


def register(kind: ComponentClass) -> ComponentClass:
    """Lets configs and model files name a `Component` of your own, like one of nnkit's.

    Use it as a class decorator. A file holds what the layer's `constructor_arguments` gives: by
    default, each argument that it keeps in an attribute of the same name. The arguments'
    annotations say which values are valid. A later class of the same name replaces this one.

    Args:
        kind: A subclass of `Component`. Files know it by its `__name__`.

    Returns:
        The same class.

    Raises:
        ValueError: If it is no `Component`, has the name of one of nnkit's layers, or takes an
            argument that is not named and annotated.
    """
    if not (isinstance(kind, type) and issubclass(kind, Component)):
        raise ValueError(f"{kind!r} is not a subclass of nnkit.layers.Component.")
    if kind.__name__ in _shipped_layers():
        raise ValueError(f"nnkit already has a layer named {kind.__name__}; choose another name.")
    for each in [*inspect.signature(kind.__init__).parameters.values()][1:]:
        if each.annotation is each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise ValueError(
                f"{kind.__name__} takes {each}, but a file holds only named, annotated arguments."
            )
    _registered[kind.__name__] = kind
    return kind


def builtin_layers() -> dict[str, type]:
    """The layers that a config or a model file can name."""
    return _shipped_layers() | _registered


@functools.cache
def _shipped_layers() -> dict[str, type]:
    kinds = {name: globals()[name] for name in __all__ if name not in ("Component", "register")}
    kinds |= {name: getattr(nnet1, name) for name in nnet1.__all__}
    return {name: kind for name, kind in kinds.items() if issubclass(kind, Layer)}


def is_builtin(module: object) -> bool:
    children = module.components if isinstance(module, Composite) else ()
    return type(module) in builtin_layers().values() and all(map(is_builtin, children))
