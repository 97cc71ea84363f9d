"""What every component has in common: a row in, a row out, and a mask for padding."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from nnkit._core.checks import check_range, check_size
from nnkit._core.host import filled, on_device
from nnkit.functional.intercept import Mask
from nnkit.functional.lstm.cell import LSTMState
from nnkit.layers.layer import Layer
from nnkit.layers.reminder import remind_of_rules
from nnkit.optim import UpdateOptions

PLAIN_UPDATE = UpdateOptions()


class Fixed(nnx.Variable):
    """A weight that is part of the model, but is not trained."""


class Place(NamedTuple):
    """Each frame's time, and the number of its sequence. Both broadcast against the rows."""

    times: Any
    sequences: Any

    @classmethod
    def of(cls, x: Float[Array, "*rows features"]) -> "Place":
        """Takes `x` to be `[batch, time, features]`, or one frame of each sequence."""
        sequences, *later = np.indices(x.shape[:-1] or (1,), sparse=True)
        return cls(later[-1] if later else np.zeros_like(sequences), sequences)


class Component(Layer):
    """A map of each frame on its own. Subclasses define `forward`.

    Attributes:
        placed: A call also takes `place`.
    """

    placed: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        # An inherited fast path would compute the parent's map instead.
        for each in cls.__mro__:
            if "on_columns" in vars(each):
                break
            if "forward" in vars(each) or "__call__" in vars(each):
                cls.on_columns = _through_call(cls.on_columns)
                break
        # Last, so that `Module` hides the new method from `nnx.tabulate` too.
        super().__init_subclass__(**options)

    def __init__(self, in_features: int, out_features: int | None = None):
        self.in_features = in_features
        self.out_features = in_features if out_features is None else out_features
        for name in ("in_features", "out_features"):
            check_size(f"{type(self).__name__}'s {name}", getattr(self, name))

    def __call__(
        self, x: Float[ArrayLike, "*rows in_features"], mask: ArrayLike | None = None
    ) -> Float[Array, "*rows out_features"]:
        """Maps the last axis of `x`.

        Args:
            x: Frames, with any leading axes.
            mask: True on the frames that are not padding, as from `nnkit.frame_mask`. Padding
                gives zeros, and reaches no statistic or gradient.
        """
        x, mask = self.checked(x, mask)
        y = masked(self.forward(masked(x, mask), mask), mask)
        remind_of_rules(self, y)
        return y

    def forward(
        self, x: Float[Array, "*rows in_features"], mask: Mask
    ) -> Float[Array, "*rows out_features"]:
        """The map itself, given an `x` that is zero on padding."""
        raise NotImplementedError

    def on_columns(
        self, x: Float[Array, "in_features batch"], mask: Mask, place: Place
    ) -> Float[Array, "out_features batch"]:
        """The map in the layout of a loop's step. On padding it may give anything finite."""
        options: dict[str, Any] = {"place": place} if self.placed else {}
        return self(x.T, mask, **options).T

    def checked(self, x: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Mask]:
        name = type(self).__name__
        if any(isinstance(each, LSTMState) for each in (*(x if type(x) is tuple else ()), mask)):
            raise ValueError(
                f"{name} got an LSTM's state. An LSTM returns (y, state); pass on only y."
            )
        x = jnp.asarray(x)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"{name}: x has shape {x.shape}, expected (..., {self.in_features}).")
        x = x.astype(jnp.result_type(float, x))
        if mask is None:
            return x, None
        mask = jnp.asarray(mask)
        if mask.shape != x.shape[:-1] or mask.dtype != bool:
            raise ValueError(
                f"{name}: mask is {mask.dtype} of shape {mask.shape}, expected bool of shape "
                f"{x.shape[:-1]}. nnkit.frame_mask(lengths, time) makes one from lengths."
            )
        return x, mask


def _through_call(inherited: Callable[..., Array]) -> Callable[..., Array]:
    def on_columns(self: Component, x: Array, mask: Mask, place: Any) -> Array:
        # Only a parent's `forward` passes no place, and it wants the parent's own map.
        if place is None:
            return inherited(self, x, mask, place)
        return Component.on_columns(self, x, mask, place)

    return on_columns


def masked(rows: Array, mask: Mask) -> Array:
    return rows if mask is None else jnp.where(mask[..., None], rows, 0)


def normal(
    name: str,
    shape: tuple[int, ...],
    mean: float,
    stddev: float,
    dtype: DTypeLike,
    rngs: nnx.Rngs | None,
) -> Array:
    """Initial weights. `name` is the deviation's argument, for errors."""
    check_range(name, stddev, 0)
    if not stddev:
        return filled(shape, mean, dtype)
    if rngs is None:
        raise ValueError(f"{name} is {stddev}, so the weights are random; pass rngs.")
    return mean + stddev * jax.random.normal(checked_rngs(rngs).params(), shape, dtype)


def checked_rngs(rngs: nnx.Rngs) -> nnx.Rngs:
    if not isinstance(rngs, nnx.Rngs):
        raise ValueError(f"rngs is of type {type(rngs).__name__}, expected nnx.Rngs(seed or key).")
    return rngs


def given(name: str, values: ArrayLike, ndim: int, dtype: DTypeLike) -> Array:
    """A copy of weights that the caller supplied."""
    values = on_device(values, dtype)
    if values.ndim != ndim or not values.size:
        expected = "a vector" if ndim == 1 else "a matrix"
        raise ValueError(f"{name} has shape {values.shape}, expected {expected}.")
    return values
