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
from nnkit.functional.rows import Mask, Rows, Valid, along_rows, sum_dtype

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
    """The settings of Kaldi's self-repair of dead or saturated units, with its defaults.

    Attributes:
        kind: The activation: `"sigmoid"`, `"tanh"`, `"relu"`, or, with statistics but no repair,
            `"softmax"` or `"log_softmax"`.
        scale: The gradient added per frame to a unit in need of repair; recipes use 1e-5.
        lower_threshold: A unit is repaired while its mean slope is below this. By default 0.05, and
            0.2 for tanh.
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
        """The lower threshold, with the activation's default filled in."""
        default = _ACTIVATIONS[self.kind].lower_threshold
        return default if self.lower_threshold is None else self.lower_threshold

    @property
    def upper(self) -> float:
        """The upper threshold, with the activation's default filled in."""
        default = RELU_UPPER_THRESHOLD if self.kind == "relu" else 1.0
        return default if self.upper_threshold is None else self.upper_threshold


class ActivationSums(NamedTuple):
    """The statistics of an activation's units, as sums over frames.

    Attributes:
        frames: The number of frames.
        values: Of each unit's output, `[width]`.
        slopes: Of the activation's slope at each unit, `[width]`.
        squared_derivatives: Of the square of the loss's derivative at each unit's output,
            `[width]`.
    """

    frames: Float[Array, ""]
    values: Float[Array, " width"]
    slopes: Float[Array, " width"]
    squared_derivatives: Float[Array, " width"]

    @classmethod
    def zeros(cls, width: int) -> "ActivationSums":
        """Makes empty sums, such as the accumulator that `repaired_activation` takes.

        Args:
            width: The number of units.

        Returns:
            Zeros, in float32.
        """
        return cls(*(filled(shape, 0, jnp.float32) for shape in ((), width, width, width)))


def repair_strengths(
    sums: ActivationSums, fires: ArrayLike, options: RepairOptions
) -> Float[Array, " width"]:
    """Decides how hard self-repair pushes each unit in this minibatch.

    Args:
        sums: The statistics of the minibatches so far.
        fires: Whether to repair now. It should be true on a random half of minibatches, which the
            strengths allow for.
        options: The activation, its thresholds and the scale.

    Returns:
        Strengths for `repaired_activation`, `[width]`. A healthy unit's is zero.
    """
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
        kind: The activation, as in `RepairOptions`.
        x: Frames, `[..., width]`.
        mask: True on the frames that are not padding, `[...]`; `None` if none is.
        strengths: From `repair_strengths`; `None` for no repair.
        sink: A statistics accumulator, from `ActivationSums.zeros`. Differentiate with respect to
            it too, and its gradient is this call's sums.
        store: Whether to take those sums. If not, they are zero.

    Returns:
        The activation of `x`, with the same shape.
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
