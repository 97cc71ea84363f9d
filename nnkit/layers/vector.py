"""A weight that stands alone, as a parameter or constant node of a network does."""

from typing import Self

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from nnkit._core.checks import check_size
from nnkit.layers.component import PLAIN_UPDATE, Fixed, given, normal
from nnkit.layers.layer import Layer
from nnkit.optim import UpdateOptions


class Vector(Layer):
    """A vector of weights that takes no input, as a network's parameter or constant node has.

    Args:
        features: The number of values.
        mean: The mean of their normal initial values.
        stddev: The standard deviation of those.
        updatable: Whether they are trained.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
    """

    def __init__(
        self,
        features: int,
        *,
        mean: float = 0.0,
        stddev: float = 0.0,
        updatable: bool = True,
        update: UpdateOptions = PLAIN_UPDATE,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ):
        check_size("features", features)
        self.features, self.mean, self.stddev = features, mean, stddev
        self.updatable, self.update = updatable, update
        values = normal("stddev", (features,), mean, stddev, param_dtype, rngs)
        self.values = nnx.Param(values) if updatable else Fixed(values)

    @classmethod
    def from_values(
        cls, values: ArrayLike, *, updatable: bool = True, param_dtype: DTypeLike = jnp.float32
    ) -> Self:
        """Makes a vector with the given values.

        If it is trained and is ever initialised again, the draw has their mean and deviation.

        Args:
            values: The numbers, `[features]`. They are copied.
            updatable: Whether they are trained.
            param_dtype: The type of the weights.

        Returns:
            The new vector.

        Raises:
            ValueError: If `values` is empty or does not have one axis.
        """
        values = given("values", values, 1, param_dtype)
        vector = cls(len(values), updatable=updatable, param_dtype=param_dtype)
        vector.values.set_value(values)
        if updatable:
            vector.mean, vector.stddev = float(values.mean()), float(values.std())
        return vector

    def __call__(self) -> Float[Array, " features"]:
        """Reads the vector's current values.

        Returns:
            The values, `[features]`.
        """
        return self.values[...]
