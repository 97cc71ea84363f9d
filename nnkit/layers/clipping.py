"""Components that leave values alone and change derivatives."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from nnkit._core.checks import check_range, check_size
from nnkit.functional import ClipOptions, clip_gradient, scale_gradient, truncate_gradient
from nnkit.functional.rows import Mask
from nnkit.layers.component import Component, Place, masked
from nnkit.layers.rules import ClipCounter


class NoOp(Component):
    """The identity, with its derivative scaled, as in Kaldi's NoOpComponent.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        backprop_scale: What the derivative is multiplied by. Zero stops the gradient.
    """

    def __init__(self, features: int, *, backprop_scale: float = 1.0):
        super().__init__(features)
        if not math.isfinite(backprop_scale):
            raise ValueError(f"backprop_scale is {backprop_scale}, expected a finite number.")
        self.backprop_scale = backprop_scale

    def forward(self, x: Array, mask: Mask) -> Array:
        return scale_gradient(x, self.backprop_scale)


class ClipGradient(Component):
    """The identity, with its derivative clipped, as in Kaldi's ClipGradientComponent.

    It clips under any gradient. It counts and repairs only under `nnkit.value_and_grad`.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        **options: The fields of `nnkit.functional.ClipOptions`. `threshold` (15) bounds each
            element or, with `by_norm`, each frame's norm. In that mode, once more than
            `repair_threshold` (0.01) of the frames have been clipped, self-repair pulls the inputs'
            magnitudes down to `repair_target` (0) with a strength of `repair_scale` (1).
    """

    def __init__(self, features: int, **options: Any):
        super().__init__(features)
        self.counter = ClipCounter(ClipOptions(**options))

    def _derived_arguments(self) -> dict[str, Any]:
        return dataclasses.asdict(self.counter.options)

    def forward(self, x: Array, mask: Mask) -> Array:
        counter = self.counter
        accumulator, strength = counter.active_hook() or (None, None)
        axes = counter.repair_axes()
        return clip_gradient(x, counter.options, mask, repair=strength, sink=accumulator, axes=axes)


class BackpropTruncation(Component):
    """Limits backpropagation through a recurrence, as Kaldi's BackpropTruncationComponent does.

    It multiplies its input by `scale`, and clips each frame's derivative by its norm. At regular
    boundaries, whose times differ between sequences, a large derivative is dropped instead.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        scale: What the values, and so the derivatives, are multiplied by.
        clipping_threshold: The largest norm of a frame's derivative; 0 means any.
        zeroing_threshold: On a boundary, a derivative with a larger norm is set to zero; 0 means
            never.
        zeroing_interval: The number of frames from one boundary to the next.
        recurrence_interval: The delay of its loop, in frames. A boundary is this many frames long,
            so that the loop cannot step over it.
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
        """Scales the frames, and truncates their derivatives in the backward pass.

        Args:
            x: Frames, `[*rows, in_features]`.
            mask: `[*rows]`, true on the frames that are not padding. `None` means that none is
                padding.
            place: Each frame's time and sequence number, which a network passes. By default they
                are read off the axes of `x`, as `[batch, time]` or `[batch]`.

        Returns:
            The outputs, `[*rows, out_features]`, which are zero on padding.
        """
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
