"""Flax NNX modules. They own parameters and state, and leave the maths to `nnkit.functional`."""

import functools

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
]


@functools.cache
def builtin_layers() -> dict[str, type]:
    """The layers that a config or a model file can name."""
    kinds = {name: globals()[name] for name in __all__ if name != "Component"}
    kinds |= {name: getattr(nnet1, name) for name in nnet1.__all__}
    return {
        name: kind for name, kind in kinds.items() if issubclass(kind, Component | LSTM | Vector)
    }


def is_builtin(module: object) -> bool:
    children = module.components if isinstance(module, Composite) else ()
    return type(module) in builtin_layers().values() and all(map(is_builtin, children))
