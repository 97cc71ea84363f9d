"""Statistics of an activation, and the gradient that brings its dead or saturated units back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from nnkit._core.checks import check_range, check_size
from nnkit._core.host import filled
from nnkit._core.sharding import vary_like
from nnkit.functional import activations
from nnkit.functional.backward_hook import backward_hook
from nnkit.functional.intercept import Mask, Rows, Valid, along_rows, sum_dtype

Kind = Literal["sigmoid", "tanh", "relu", "softmax", "log_softmax"]
REPAIR_PROBABILITY = 0.5


class _Activation(NamedTuple):
    """`slope` and `outward`, the direction in which a unit saturates, are of the output."""

    function: Callable[[Array], Array]
    slope: Callable[[Array], Array] = jnp.zeros_like
    outward: Callable[[Array], Array] | None = None
    lower_threshold: float = 0.0


_ACTIVATIONS: dict[Kind, _Activation] = {
    "sigmoid": _Activation(activations.sigmoid, lambda y: y * (1 - y), lambda y: 2 * y - 1, 0.05),
    "tanh": _Activation(activations.tanh, lambda y: 1 - y * y, lambda y: y, 0.2),
    "relu": _Activation(activations.relu, jnp.sign, jnp.ones_like, 0.05),
    "softmax": _Activation(activations.softmax),
    "log_softmax": _Activation(activations.log_softmax),
}
RELU_UPPER_THRESHOLD = 0.95


@dataclass(frozen=True)
class RepairOptions:
    """Kaldi's settings, with its defaults.

    Attributes:
        kind: The activation.
        scale: The gradient added per frame to a unit in need of repair; recipes use 1e-5.
        lower_threshold: A unit is repaired while its mean slope is below this. By default 0.05,
            and 0.2 for tanh.
        upper_threshold: A ReLU is also repaired while its mean slope is above this, or 0.95.
        block_features: ReLU units this far apart pool their statistics, as in a convolution.
    """

    kind: Kind
    scale: float = 0.0
    lower_threshold: float | None = None
    upper_threshold: float | None = None
    block_features: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in _ACTIVATIONS:
            raise ValueError(f"kind is {self.kind!r}, expected one of {list(_ACTIVATIONS)}.")
        check_range("self_repair_scale", self.scale, 0, 0.1, below=True)
        if self.scale and _ACTIVATIONS[self.kind].outward is None:
            raise ValueError(f"{self.kind} has no self-repair.")
        if self.kind != "relu" and (self.upper_threshold, self.block_features) != (None, None):
            raise ValueError(
                f"{self.kind} has no upper_threshold or block_features; only relu does."
            )
        check_range("upper_threshold", self.upper, 0, 1)
        check_range("lower_threshold", self.lower, 0, self.upper)
        if self.block_features is not None:
            check_size("block_features", self.block_features)

    @property
    def lower(self) -> float:
        default = _ACTIVATIONS[self.kind].lower_threshold
        return default if self.lower_threshold is None else self.lower_threshold

    @property
    def upper(self) -> float:
        default = RELU_UPPER_THRESHOLD if self.kind == "relu" else 1.0
        return default if self.upper_threshold is None else self.upper_threshold


class ActivationSums(NamedTuple):
    """Sums over frames: of each unit's output, its slope, and its output's squared derivative."""

    frames: Float[Array, ""]
    values: Float[Array, " width"]
    slopes: Float[Array, " width"]
    squared_derivatives: Float[Array, " width"]

    @classmethod
    def zeros(cls, width: int) -> "ActivationSums":
        return cls(*(filled(shape, 0, jnp.float32) for shape in ((), width, width, width)))


def repair_strengths(
    sums: ActivationSums, fires: ArrayLike, options: RepairOptions
) -> Float[Array, " width"]:
    """How hard to push each unit. `fires` should be true on a random half of minibatches."""
    slopes = sums.slopes
    if options.block_features is not None:
        pooled = slopes.reshape(-1, options.block_features).mean(axis=0)
        slopes = jnp.tile(pooled, len(slopes) // options.block_features)
    lower, upper = options.lower * sums.frames, options.upper * sums.frames
    # The signs are the opposite of Kaldi's, whose derivatives are of an objective to maximise.
    if options.kind == "relu":
        needs = jnp.select([slopes <= lower, slopes > upper], [-1.0, 1.0], 0.0)
    else:
        needs = jnp.where(slopes < lower, 1.0, 0.0)
    return jnp.where((sums.frames > 0) & fires, needs * options.scale / REPAIR_PROBABILITY, 0)


def repaired_activation(
    kind: Kind,
    x: Rows,
    mask: Mask = None,
    *,
    strengths: Float[Array, " width"] | None = None,
    sink: ActivationSums | None = None,
    store: ArrayLike = True,
) -> Rows:
    """Applies an activation, with self-repair and statistics in its backward pass.

    Args:
        kind: The activation.
        x: Frames.
        mask: True on the frames that are not padding.
        strengths: From `repair_strengths`; `None` for no repair.
        sink: Zeros, whose gradient will be this call's sums.
        store: Whether to take those sums. If not, they are zero.
    """
    activation = _ACTIVATIONS[kind]
    if strengths is not None:
        x = backward_hook(
            partial(_push, activation), x, mask, None, (activation.function(x), strengths)
        )
    y = activation.function(x)
    return (
        y
        if sink is None
        else backward_hook(partial(_add_up, activation), y, mask, sink, (y, store))
    )


def _push(
    activation: _Activation, derivative: Rows, valid: Valid, context: tuple[Rows, Array]
) -> tuple[Rows, None]:
    y, strengths = context
    assert activation.outward is not None
    return derivative + jnp.where(valid, along_rows(strengths, y) * activation.outward(y), 0), None


def _add_up(
    activation: _Activation, derivative: Rows, valid: Valid, context: tuple[Rows, Array]
) -> tuple[Rows, ActivationSums]:
    y, store = context

    def total(rows: Array) -> Array:
        rows = jnp.where(valid, rows, 0).reshape(-1, y.shape[-1])
        return rows.sum(axis=0, dtype=jnp.float32)

    def add_up() -> ActivationSums:
        squares = jnp.square(derivative.astype(sum_dtype(y.dtype)))
        frames = valid.sum(dtype=jnp.float32)
        return ActivationSums(frames, total(y), total(activation.slope(y)), total(squares))

    zeros = vary_like(derivative, ActivationSums.zeros(y.shape[-1]))
    return derivative, lax.cond(store, add_up, lambda: zeros)
