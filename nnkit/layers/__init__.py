"""Flax NNX modules. They own parameters and state, and leave the maths to `nnkit.functional`."""

import functools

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
from nnkit.layers.clipping import ClipGradient, NoOp
from nnkit.layers.component import Component, Fixed
from nnkit.layers.composite import Composite
from nnkit.layers.dropout import Dropout, InvertedDropout
from nnkit.layers.elementwise import (
    ConstantFunction,
    FixedBias,
    FixedScale,
    NaturalGradientPerElementScale,
    PerElementOffset,
    PerElementScale,
    ScaleAndOffset,
)
from nnkit.layers.gmm import GMMLogLikelihood
from nnkit.layers.groups import ElementwiseProduct, Permute, Pnorm, SumBlock, SumGroup
from nnkit.layers.lstm import LSTM
from nnkit.layers.preconditioners import NaturalGradient
from nnkit.layers.rules import RuleState
from nnkit.layers.vector import Vector

__all__ = [
    "LSTM",
    "Affine",
    "BatchNorm",
    "BlockAffine",
    "Clip",
    "ClipGradient",
    "Component",
    "Composite",
    "ConstantFunction",
    "Cosine",
    "Dropout",
    "ElementwiseProduct",
    "Exp",
    "Fixed",
    "FixedAffine",
    "FixedBias",
    "FixedScale",
    "GMMLogLikelihood",
    "Hardmax",
    "InvertedDropout",
    "Linear",
    "Log",
    "LogSoftmax",
    "NaturalGradient",
    "NaturalGradientAffine",
    "NaturalGradientPerElementScale",
    "NaturalGradientRepeatedAffine",
    "NoOp",
    "PerElementOffset",
    "PerElementScale",
    "Permute",
    "Pnorm",
    "ReLU",
    "RectifiedLinear",
    "RepeatedAffine",
    "RuleState",
    "ScaleAndOffset",
    "Sigmoid",
    "Softmax",
    "SumBlock",
    "SumGroup",
    "Tanh",
    "Vector",
]


@functools.cache
def builtin_layers() -> dict[str, type]:
    """The layers that a config or a model file can name."""
    kinds = {name: globals()[name] for name in __all__ if name != "Component"}
    return {
        name: kind for name, kind in kinds.items() if issubclass(kind, Component | LSTM | Vector)
    }


def is_builtin(module: object) -> bool:
    children = module.components if isinstance(module, Composite) else ()
    return type(module) in builtin_layers().values() and all(map(is_builtin, children))
