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
from nnkit.functional import LSTMState
from nnkit.functional.rows import Mask
from nnkit.layers.layer import Layer
from nnkit.layers.plain_gradients import warn_if_rules_are_off
from nnkit.optim import UpdateOptions

PLAIN_UPDATE = UpdateOptions()


class Fixed(nnx.Variable):
    """An NNX variable for a weight that is part of the model, but is not trained."""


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
    """The base of the layers that map each frame on its own, like Kaldi's simple components.

    A subclass defines `forward`. This class checks shapes, and keeps padding out of the result and
    the gradients.

    Args:
        in_features: The width of an input frame.
        out_features: The width of an output frame; by default `in_features`.

    Attributes:
        placed: Whether a call also takes `place`, each frame's time and sequence number. A network
            passes it to the layers that set this.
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
        """Applies the layer to each frame, which is a vector along the last axis of `x`.

        Args:
            x: Frames, `[*rows, in_features]`, with any leading axes.
            mask: `[*rows]`, true on the frames that are not padding, as from `nnkit.frame_mask`.
                Padding reaches no statistic or gradient. By default no frame is padding.

        Returns:
            The outputs, `[*rows, out_features]`, which are zero on padding.

        Raises:
            ValueError: If `x` has another width, or `mask` is not boolean or has another shape.
        """
        x, mask = self.checked(x, mask)
        y = masked(self.forward(masked(x, mask), mask), mask)
        warn_if_rules_are_off(self, y)
        return y

    def forward(
        self, x: Float[Array, "*rows in_features"], mask: Mask
    ) -> Float[Array, "*rows out_features"]:
        """Computes the layer's map. Subclasses define it, and users call the layer instead.

        Args:
            x: Frames, `[*rows, in_features]`, already checked and zero on padding.
            mask: `[*rows]`, true on the frames that are not padding. `None` means that none is
                padding.

        Returns:
            The outputs, `[*rows, out_features]`. The caller zeroes their padding.
        """
        raise NotImplementedError

    def on_columns(
        self, x: Float[Array, "in_features batch"], mask: Mask, place: Place
    ) -> Float[Array, "out_features batch"]:
        """Computes the map for one step of a network's loop, where each frame is a column.

        By default it transposes and calls the layer. An override only saves that work.

        Args:
            x: One frame of each sequence, `[in_features, batch]`.
            mask: `[batch]`, true on the frames that are not padding, or `None` if none is padding.
            place: Each frame's time and sequence number.

        Returns:
            The outputs, `[out_features, batch]`. On padding they may be anything finite.
        """
        options: dict[str, Any] = {"place": place} if self.placed else {}
        return self(x.T, mask, **options).T

    def checked(self, x: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Mask]:
        """Checks the arguments of a call, for a subclass that defines its own `__call__`.

        Args:
            x: Frames, `[*rows, in_features]`.
            mask: `[*rows]`, true on the frames that are not padding. `None` means that none is
                padding.

        Returns:
            `x` as a floating-point JAX array, and `mask` as a JAX array or `None`.

        Raises:
            ValueError: If either has the wrong shape or type.
        """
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
