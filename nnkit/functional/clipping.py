"""Identity functions that change the derivative: Kaldi's NoOp and ClipGradient."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from nnkit._core.checks import check_range
from nnkit._core.host import filled
from nnkit._core.sharding import vary_like
from nnkit._core.xla import in_backward_pass
from nnkit.functional.backward_hook import backward_hook
from nnkit.functional.rows import Mask, Rows, Valid, sum_dtype
from nnkit.functional.self_repair import REPAIR_PROBABILITY

LARGE_UNIT = 2.0**64


@dataclass(frozen=True, kw_only=True)
class ClipOptions:
    """The settings of Kaldi's ClipGradientComponent, with its defaults.

    Attributes:
        threshold: The bound. Zero blocks the derivative altogether.
        by_norm: Bound each frame's norm, not each element. Only this mode counts and repairs.
        repair_threshold: Self-repair starts once more than this share of frames has been clipped.
        repair_target: Self-repair pulls the inputs' magnitudes down to this.
        repair_scale: Its strength, relative to the derivative's norm times the share clipped.
    """

    threshold: float = 15.0
    by_norm: bool = False
    repair_threshold: float = 0.01
    repair_target: float = 0.0
    repair_scale: float = 1.0

    def __post_init__(self) -> None:
        for name in ("threshold", "repair_threshold", "repair_target", "repair_scale"):
            check_range(name, getattr(self, name), 0)


class ClipCounts(NamedTuple):
    """How often a derivative has been clipped by its norm.

    Attributes:
        frames: The number of frames seen.
        clipped: The number of those whose derivative was clipped.
    """

    frames: Float[Array, ""]
    clipped: Float[Array, ""]

    @classmethod
    def zeros(cls) -> "ClipCounts":
        """Makes empty counts, such as the accumulator that `clip_gradient` takes.

        Returns:
            Two float32 zeros.
        """
        return cls(filled((), 0, jnp.float32), filled((), 0, jnp.float32))

    @property
    def proportion(self) -> Float[Array, ""]:
        """The share of the frames that were clipped, or 0 if there are none."""
        return self.clipped / jnp.where(self.frames > 0, self.frames, 1)


def scale_gradient(x: Rows, scale: float) -> Rows:
    """Leaves values as they are, and multiplies their derivative.

    Args:
        x: Rows, `[..., width]`.
        scale: The multiplier. Zero stops the gradient.

    Returns:
        The values of `x`.
    """
    if scale in (0, 1):
        return x if scale else lax.stop_gradient(x)
    return backward_hook(lambda derivative, *_: (scale * derivative, None), x)


def clip_elements(x: Rows, bound: float | None) -> Rows:
    """Returns `x`, and bounds each element of its derivative, unless `bound` is `None`."""
    if bound is None:
        return x
    return backward_hook(lambda each, *_: (jnp.clip(each, -bound, bound), None), x)


def clip_gradient(
    x: Rows,
    options: ClipOptions,
    mask: Mask = None,
    *,
    repair: ArrayLike | None = None,
    sink: ClipCounts | None = None,
    axes: tuple = (),
) -> Rows:
    """Leaves frames as they are, and clips their derivative as Kaldi's ClipGradientComponent does.

    Args:
        x: Frames, `[..., width]`.
        options: How to clip.
        mask: True on the frames that are not padding, `[...]`; `None` if none is.
        repair: The strength of self-repair, from `clip_repair_strength`; `None` for no repair.
        sink: A statistics accumulator, from `ClipCounts.zeros()`. Differentiate with respect to it
            too, and its gradient is this call's counts.
        axes: The named axes that the rows are split over. Self-repair is scaled by all the rows.

    Returns:
        The values of `x`, with zeros on padding.
    """
    context = None if repair is None or not options.by_norm else (x, repair)
    return backward_hook(partial(_clip, options, axes), x, mask, sink, context)


def clip_repair_strength(counts: ClipCounts, fires: ArrayLike, options: ClipOptions) -> Array:
    """Decides how hard self-repair pulls the inputs of `clip_gradient` down in this minibatch.

    Args:
        counts: The counts of the minibatches so far.
        fires: Whether to repair now. It should be true on a random half of minibatches, which the
            strength allows for.
        options: The threshold and scale of self-repair.

    Returns:
        A scalar for `clip_gradient`'s `repair`. It is zero unless enough frames have been clipped.
    """
    needed = (counts.proportion > options.repair_threshold) & fires
    return jnp.where(needed, options.repair_scale * counts.proportion / REPAIR_PROBABILITY, 0)


def _clip(
    options: ClipOptions,
    axes: tuple,
    derivative: Rows,
    valid: Valid,
    context: tuple[Rows, Array] | None,
) -> tuple[Rows, ClipCounts]:
    threshold, no_counts = options.threshold, vary_like(derivative, ClipCounts.zeros())
    if threshold == 0:
        return jnp.zeros_like(derivative), no_counts
    if not options.by_norm:
        return jnp.clip(derivative, -threshold, threshold), no_counts
    derivative = derivative.astype(sum_dtype(derivative.dtype))
    norms = _norms(derivative)
    # The square of an exploding derivative overflows; it is then measured in larger units.
    norms = lax.cond(
        jnp.isinf(norms).any(), lambda: LARGE_UNIT * _norms(derivative / LARGE_UNIT), lambda: norms
    )
    counts = ClipCounts(valid.sum(), (norms > threshold).sum())
    factors = threshold / jnp.maximum(norms, threshold)
    if context is None:
        return derivative * factors, counts
    x, strength = context
    clipped_norms, target = norms * factors, options.repair_target

    def summed(values: Array) -> Array:
        return lax.psum(values.sum(), axes)

    total = summed(clipped_norms)
    repairs = (strength > 0) & (total > 0)
    x = in_backward_pass(x, valid & repairs).astype(derivative.dtype)
    excess = x - jnp.clip(x, -target, target) if target else x

    def weights() -> tuple[Array, Array]:
        """Of the derivative and the excess, in a sum that keeps the mean row norm."""
        excess_norms = _norms(excess)
        weight = strength * _ratio(total, summed(excess_norms))
        cross = factors * (derivative * excess).sum(axis=-1, keepdims=True)
        squares = clipped_norms**2 + 2 * weight * cross + (weight * excess_norms) ** 2
        scale = _ratio(total, summed(jnp.sqrt(jnp.maximum(squares, 0))))
        return scale, scale * weight

    unrepaired = jnp.ones_like(total), jnp.zeros_like(strength * total)
    scale, weight = lax.cond(repairs, weights, lambda: unrepaired)
    # The sign is the opposite of Kaldi's, whose derivatives are of an objective to maximise.
    return derivative * (scale * factors) + weight * excess, counts


def _norms(rows: Array, axis: int = -1) -> Array:
    return jnp.sqrt(jnp.square(rows).sum(axis, keepdims=True))


def _ratio(numerator: Array, denominator: Array) -> Array:
    return jnp.where(denominator == 0, 0, numerator / denominator)


def truncate_gradient(
    x: Array, boundary: Array, clipping_threshold: float, zeroing_threshold: float, axis: int = -1
) -> Array:
    """Leaves frames as they are, and limits their derivative as Kaldi's BackpropTruncation does.

    Args:
        x: Frames, with their features on `axis`.
        boundary: True for the frames whose derivative may be dropped. It is shaped like `x` without
            `axis`.
        clipping_threshold: The largest norm of a frame's derivative; 0 for no limit.
        zeroing_threshold: On a boundary, a derivative with a larger norm than this becomes zero; 0
            for no limit.
        axis: The axis of the features.

    Returns:
        The values of `x`.
    """

    def truncate(derivative: Array, valid: Valid, boundary: Array) -> tuple[Array, None]:
        norms = _norms(derivative.astype(sum_dtype(derivative.dtype)), axis)
        factors = jnp.minimum((clipping_threshold or 1e10) / norms, 1)
        dropped = jnp.expand_dims(boundary, axis) & (norms > (zeroing_threshold or 1e10))
        return derivative * jnp.where(dropped, 0, factors), None

    return backward_hook(truncate, x, context=boundary)
