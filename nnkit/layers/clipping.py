"""Components that leave values alone and change derivatives."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from nnkit._core.checks import check_range, check_size
from nnkit.functional.clipping import ClipOptions, clip_gradient, scale_gradient, truncate_gradient
from nnkit.functional.intercept import Mask
from nnkit.layers.component import Component, Place, masked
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

    def constructor_arguments(self) -> dict[str, Any]:
        return super().constructor_arguments() | dataclasses.asdict(self.counter.options)

    def forward(self, x: Array, mask: Mask) -> Array:
        counter = self.counter
        accumulator, strength = counter.active_hook() or (None, None)
        axes = counter.repair_axes()
        return clip_gradient(x, counter.options, mask, repair=strength, sink=accumulator, axes=axes)


class BackpropTruncation(Component):
    """Multiplies by `scale`, and clips each frame's derivative by its norm.

    Every `zeroing_interval` frames, a derivative above `zeroing_threshold` is dropped instead.
    `recurrence_interval` is its loop's delay. A threshold of 0 means none.
    """

    placed = True

    def __init__(
        self,
        features: int,
        *,
        scale: float = 1.0,
        clipping_threshold: float = 30.0,
        zeroing_threshold: float = 15.0,
        zeroing_interval: int = 20,
        recurrence_interval: int = 1,
    ):
        super().__init__(features)
        check_range("scale", scale, 0)
        check_range("clipping_threshold", clipping_threshold, 0)
        check_range("zeroing_threshold", zeroing_threshold, 0)
        check_size("zeroing_interval", zeroing_interval)
        check_size("recurrence_interval", recurrence_interval)
        self.scale, self.clipping_threshold = scale, clipping_threshold
        self.zeroing_threshold, self.zeroing_interval = zeroing_threshold, zeroing_interval
        self.recurrence_interval = recurrence_interval

    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, place: Place | None = None
    ) -> Array:
        x, mask = self.checked(x, mask)
        return masked(self._truncated(masked(x, mask), place or Place.of(x), -1), mask)

    def on_columns(self, x: Array, mask: Mask, place: Place) -> Array:
        return self._truncated(x, place, 0)

    def _truncated(self, x: Array, place: Place, axis: int) -> Array:
        # Each sequence has its boundaries at other times, so that none is always cut.
        phase = (place.times - place.sequences) % self.zeroing_interval
        boundary = jnp.asarray(phase < self.recurrence_interval).reshape(phase.shape[: x.ndim - 1])
        thresholds = self.clipping_threshold, self.zeroing_threshold
        return self.scale * truncate_gradient(x, boundary, *thresholds, axis)
