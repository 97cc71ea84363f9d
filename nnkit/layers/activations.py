"""Activation functions. Under `nnkit.value_and_grad`, an `Activation` keeps statistics."""

import dataclasses
from typing import Any, ClassVar

from jaxtyping import Array

from nnkit._core.checks import check_divides, check_range
from nnkit.functional import RepairOptions, activations
from nnkit.functional.rows import Mask
from nnkit.functional.self_repair import Kind
from nnkit.layers.component import Component, Place
from nnkit.layers.rules import SelfRepair


class Activation(Component):
    """An activation that keeps statistics, and may repair its dead or saturated units."""

    kind: ClassVar[Kind]

    def __init__(
        self,
        features: int,
        *,
        self_repair_scale: float = 0.0,
        lower_threshold: float | None = None,
        upper_threshold: float | None = None,
        block_features: int | None = None,
    ):
        super().__init__(features)
        options = RepairOptions(
            self.kind, self_repair_scale, lower_threshold, upper_threshold, block_features
        )
        if block_features is not None:
            check_divides("block_features", block_features, "features", features)
        self.repair = SelfRepair(features, options)

    def _derived_arguments(self) -> dict[str, Any]:
        options = dataclasses.asdict(self.repair.options)
        del options["kind"]
        return {"self_repair_scale": options.pop("scale"), **options}

    def forward(self, x: Array, mask: Mask) -> Array:
        return self.repair.activate(x, mask)

    def on_columns(self, x: Array, mask: Mask, place: Place) -> Array:
        if "softmax" in self.kind:
            return super().on_columns(x, mask, place)
        return self.repair.activate_columns(x, mask)


class Sigmoid(Activation):
    """The logistic function `1 / (1 + exp(-x))`, as in Kaldi's SigmoidComponent and CNTK's Sigmoid.

    Under `nnkit.value_and_grad` it keeps each unit's statistics, and self-repair pulls a saturated
    unit's input towards zero.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        self_repair_scale: The gradient added per frame, on average, to a unit that needs repair
            (Kaldi's `self-repair-scale`). It is below 0.1; recipes use 1e-5, and 0 turns repair
            off.
        lower_threshold: A unit is repaired while its mean slope is below this (Kaldi's
            `self-repair-lower-threshold`); by default 0.05.
        upper_threshold: Must be `None`; only `RectifiedLinear` has one.
        block_features: Must be `None`; only `RectifiedLinear` pools statistics.
    """

    kind = "sigmoid"


class Tanh(Activation):
    """The hyperbolic tangent, as in Kaldi's TanhComponent and CNTK's Tanh.

    Under `nnkit.value_and_grad` it keeps each unit's statistics, and self-repair pulls a saturated
    unit's input towards zero.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        self_repair_scale: The gradient added per frame, on average, to a unit that needs repair
            (Kaldi's `self-repair-scale`). It is below 0.1; recipes use 1e-5, and 0 turns repair
            off.
        lower_threshold: A unit is repaired while its mean slope is below this (Kaldi's
            `self-repair-lower-threshold`); by default 0.2.
        upper_threshold: Must be `None`; only `RectifiedLinear` has one.
        block_features: Must be `None`; only `RectifiedLinear` pools statistics.
    """

    kind = "tanh"


class RectifiedLinear(Activation):
    """The rectifier `max(x, 0)`, as in Kaldi's RectifiedLinearComponent. `ReLU` is the same class.

    Under `nnkit.value_and_grad` it keeps each unit's statistics, and self-repair raises a unit that
    is hardly ever on, and lowers one that is hardly ever off.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        self_repair_scale: The gradient added per frame, on average, to a unit that needs repair
            (Kaldi's `self-repair-scale`). It is below 0.1; recipes use 1e-5, and 0 turns repair
            off.
        lower_threshold: A unit is raised while it is on for no more than this share of frames; by
            default 0.05.
        upper_threshold: A unit is lowered while it is on for more than this share of frames; by
            default 0.95.
        block_features: Units this far apart pool their statistics, as after a convolution (Kaldi's
            `block-dim`). It divides `features`. By default none do.
    """

    kind = "relu"


class Softmax(Activation):
    """The softmax of each whole frame, floored at 1e-20 as in Kaldi's SoftmaxComponent.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        self_repair_scale: Must be 0, since it has no self-repair.
        lower_threshold: Has no effect, for the same reason.
        upper_threshold: Must be `None`; only `RectifiedLinear` has one.
        block_features: Must be `None`; only `RectifiedLinear` pools statistics.
    """

    kind = "softmax"


class LogSoftmax(Activation):
    """The logarithm of each whole frame's softmax, as in Kaldi's LogSoftmaxComponent.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        self_repair_scale: Must be 0, since it has no self-repair.
        lower_threshold: Has no effect, for the same reason.
        upper_threshold: Must be `None`; only `RectifiedLinear` has one.
        block_features: Must be `None`; only `RectifiedLinear` pools statistics.
    """

    kind = "log_softmax"


ReLU = RectifiedLinear


class Clip(Component):
    """Bounds each value's magnitude. Derivatives pass straight through, as in Kaldi's LSTM cell.

    Args:
        features: The width of the input and of the output.
        bound: Values are clipped to `[-bound, bound]`.
    """

    def __init__(self, features: int, bound: float):
        super().__init__(features)
        check_range("bound", bound, 0)
        self.bound = bound

    def on_columns(self, x: Array, mask: Mask, place: Place) -> Array:
        return self.forward(x, None)

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.clip_straight_through(x, self.bound)


class Weightless(Component):
    """An activation with no settings or statistics."""

    def __init__(self, features: int):
        super().__init__(features)


class Log(Weightless):
    """The natural logarithm of each value, like CNTK's Log but with no floor.

    Args:
        features: The width of the input and of the output.
    """

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.log(x)


class Exp(Weightless):
    """The exponential of each value, as in CNTK's Exp.

    Args:
        features: The width of the input and of the output.
    """

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.exp(x)


class Cosine(Weightless):
    """The cosine of each value, in radians, as in CNTK's Cosine.

    Args:
        features: The width of the input and of the output.
    """

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.cosine(x)


class Hardmax(Weightless):
    """Gives one at each frame's first maximum and zero elsewhere, as CNTK's Hardmax does.

    Differentiating through it raises a `TypeError`.

    Args:
        features: The width of the input and of the output.
    """

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.hardmax(x)
