"""Components that leave values alone and change derivatives."""

import math
from typing import Any

from jaxtyping import Array

from nnkit.functional.clipping import ClipOptions, clip_gradient, scale_gradient
from nnkit.functional.intercept import Mask
from nnkit.layers.component import Component
from nnkit.layers.rules import ClipCounter


class NoOp(Component):
    """The identity, with its derivative multiplied by `backprop_scale`."""

    def __init__(self, features: int, *, backprop_scale: float = 1.0):
        super().__init__(features)
        if not math.isfinite(backprop_scale):
            raise ValueError(f"backprop_scale is {backprop_scale}, expected a finite number.")
        self.backprop_scale = backprop_scale

    def forward(self, x: Array, mask: Mask) -> Array:
        return scale_gradient(x, self.backprop_scale)


class ClipGradient(Component):
    """The identity, with its derivative clipped. `options` are the fields of `ClipOptions`.

    It clips under any gradient. It counts and repairs under `nnkit.value_and_grad`.
    """

    def __init__(self, features: int, **options: Any):
        super().__init__(features)
        self.counter = ClipCounter(ClipOptions(**options))

    def forward(self, x: Array, mask: Mask) -> Array:
        sink, strength = self.counter.opened() or (None, None)
        return clip_gradient(x, self.counter.options, mask, repair=strength, sink=sink)
