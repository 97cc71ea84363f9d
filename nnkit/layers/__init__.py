"""Flax NNX modules. They own parameters and state, and leave the maths to `nnkit.functional`."""

from nnkit.layers.activations import (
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

__all__ = [
    "LSTM",
    "Affine",
    "BlockAffine",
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
]
