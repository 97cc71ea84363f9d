"""Activations. Under `nnkit.value_and_grad`, the first five keep statistics."""

import dataclasses
from typing import Any, ClassVar

from jaxtyping import Array

from nnkit._core.checks import check_divides, check_range
from nnkit.functional import activations
from nnkit.functional.intercept import Mask
from nnkit.functional.self_repair import Kind, RepairOptions
from nnkit.layers.component import Component, Place
from nnkit.layers.rules import SelfRepair


class Activation(Component):
    """See `RepairOptions` for the settings. Self-repair is off at a scale of 0."""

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

    def constructor_arguments(self) -> dict[str, Any]:
        options = dataclasses.asdict(self.repair.options)
        del options["kind"]
        scale = {"self_repair_scale": options.pop("scale")}
        return super().constructor_arguments() | scale | options

    def forward(self, x: Array, mask: Mask) -> Array:
        return self.repair.activate(x, mask)

    def on_columns(self, x: Array, mask: Mask, place: Place) -> Array:
        if "softmax" in self.kind:
            return super().on_columns(x, mask, place)
        return self.repair.activate_columns(x, mask)


class Sigmoid(Activation):
    """Self-repair pulls a saturated unit's input towards zero."""

    kind = "sigmoid"


class Tanh(Activation):
    """Self-repair pulls a saturated unit's input towards zero."""

    kind = "tanh"


class RectifiedLinear(Activation):
    """Self-repair raises a unit that is hardly ever on, and lowers one that hardly ever is off."""

    kind = "relu"


class Softmax(Activation):
    """Over whole rows, floored at 1e-20."""

    kind = "softmax"


class LogSoftmax(Activation):
    """Over whole rows."""

    kind = "log_softmax"


ReLU = RectifiedLinear


class Clip(Component):
    """Bounds each value's magnitude. Derivatives pass straight through, as in Kaldi's LSTM cell."""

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
    """The natural logarithm, with no floor."""

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.log(x)


class Exp(Weightless):
    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.exp(x)


class Cosine(Weightless):
    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.cosine(x)


class Hardmax(Weightless):
    """One at each row's first maximum. Differentiating through it is an error."""

    def forward(self, x: Array, mask: Mask) -> Array:
        return activations.hardmax(x)
