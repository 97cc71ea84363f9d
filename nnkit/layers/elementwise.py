"""Components whose weights are vectors: scales, offsets and constants."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from nnkit._core.checks import check_divides
from nnkit._core.host import filled
from nnkit.functional import (
    FisherOptions,
    constant_function,
    per_element_offset,
    per_element_scale,
    scale_and_offset,
)
from nnkit.functional.rows import Mask, valid_rows
from nnkit.layers.component import PLAIN_UPDATE, Component, Fixed, given, normal
from nnkit.layers.preconditioners import (
    Preconditioned,
    options_of,
    precondition_vector,
    vector_preconditioner,
    with_vector_hook,
)
from nnkit.optim import UpdateOptions


class PerElementScale(Component, Preconditioned):
    """Multiplies each feature by a trained scale, as Kaldi's PerElementScaleComponent does.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        scales: The initial scales, `[features]`. By default they are drawn.
        param_mean: The mean of the normal draw.
        param_stddev: Its standard deviation.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradient: `True` for
            Kaldi's settings, `False`, or a `nnkit.functional.FisherOptions`. By default it is off.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
    """

    preconditions_by_default = False
    default_natural_gradient = FisherOptions(8, update_period=10)

    def __init__(
        self,
        features: int,
        *,
        scales: ArrayLike | None = None,
        param_mean: float = 1.0,
        param_stddev: float = 0.0,
        natural_gradient: FisherOptions | bool | None = None,
        update: UpdateOptions = PLAIN_UPDATE,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ):
        super().__init__(features)
        if scales is None:
            scales = normal(
                "param_stddev", (features,), param_mean, param_stddev, param_dtype, rngs
            )
        self.scales, self.update = nnx.Param(given("scales", scales, 1, param_dtype)), update
        if self.scales.shape != (features,):
            raise ValueError(f"scales has shape {self.scales.shape}, expected ({features},).")
        if natural_gradient is None:
            natural_gradient = self.preconditions_by_default
        self.preconditioner = vector_preconditioner(
            self.scales, natural_gradient, self.default_natural_gradient
        )

    def _derived_arguments(self) -> dict[str, Any]:
        return {"natural_gradient": options_of(self.preconditioner)}

    def forward(self, x: Array, mask: Mask) -> Array:
        y = per_element_scale(x, self.scales[...])
        return with_vector_hook(self.preconditioner, y, mask, x)

    def precondition(self) -> None:
        precondition_vector(self.preconditioner, self.scales)


class NaturalGradientPerElementScale(PerElementScale):
    """A `PerElementScale` with natural gradient on by default, like Kaldi's of that name.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        scales: The initial scales, `[features]`. By default they are drawn.
        param_mean: The mean of the normal draw.
        param_stddev: Its standard deviation.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradient: `True` for
            Kaldi's settings, `False`, or a `nnkit.functional.FisherOptions`. By default it is on.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
    """

    preconditions_by_default = True


class PerElementOffset(Component, Preconditioned):
    """Adds a trained offset to each feature, as Kaldi's PerElementOffsetComponent does.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        block_features: The number of offsets, which are repeated along the frame (Kaldi's
            `block-dim`). It divides `features`. By default it is the length of `offsets`, or else
            `features`.
        offsets: The initial offsets, `[block_features]`. By default they are drawn.
        param_mean: The mean of the normal draw.
        param_stddev: Its standard deviation.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradient: `True` for
            Kaldi's settings, `False`, or a `nnkit.functional.FisherOptions`.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
    """

    default_natural_gradient = FisherOptions(20)

    def __init__(
        self,
        features: int,
        *,
        block_features: int | None = None,
        offsets: ArrayLike | None = None,
        param_mean: float = 0.0,
        param_stddev: float = 0.0,
        natural_gradient: FisherOptions | bool = True,
        update: UpdateOptions = PLAIN_UPDATE,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ):
        super().__init__(features)
        if offsets is None:
            shape = (_block(features, block_features),)
            offsets = normal("param_stddev", shape, param_mean, param_stddev, param_dtype, rngs)
        self.offsets, self.update = nnx.Param(given("offsets", offsets, 1, param_dtype)), update
        (width,) = self.offsets.shape
        check_divides("The length of offsets", width, "features", features)
        if block_features not in (None, width):
            raise ValueError(
                f"offsets has {width} values, expected block_features, {block_features}."
            )
        self.preconditioner = vector_preconditioner(
            self.offsets, natural_gradient, self.default_natural_gradient
        )

    def _derived_arguments(self) -> dict[str, Any]:
        return {
            "block_features": self.offsets.size,
            "natural_gradient": options_of(self.preconditioner),
        }

    def forward(self, x: Array, mask: Mask) -> Array:
        return with_vector_hook(self.preconditioner, per_element_offset(x, self.offsets[...]), mask)

    def precondition(self) -> None:
        precondition_vector(self.preconditioner, self.offsets)


class ScaleAndOffset(Component, Preconditioned):
    """Gives each feature a trained scale and offset, as Kaldi's ScaleAndOffsetComponent does.

    It starts as the identity. A scale below 1e-4 in magnitude acts as 1e-4, with its sign.

    Args:
        features: The width of the input and of the output (Kaldi's `dim`).
        block_features: The number of scales and of offsets, which are repeated along the frame
            (Kaldi's `block-dim`). It divides `features`, and by default equals it.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradients: `True` for
            Kaldi's settings, `False`, or a `nnkit.functional.FisherOptions`.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
    """

    default_natural_gradient = FisherOptions(20)

    def __init__(
        self,
        features: int,
        *,
        block_features: int | None = None,
        natural_gradient: FisherOptions | bool = True,
        update: UpdateOptions = PLAIN_UPDATE,
        param_dtype: DTypeLike = jnp.float32,
    ):
        super().__init__(features)
        width, self.update = _block(features, block_features), update
        self.scales = nnx.Param(filled(width, 1, param_dtype))
        self.offsets = nnx.Param(filled(width, 0, param_dtype))
        self.scale_preconditioner = vector_preconditioner(
            self.scales, natural_gradient, self.default_natural_gradient
        )
        self.offset_preconditioner = vector_preconditioner(
            self.offsets, natural_gradient, self.default_natural_gradient
        )

    def _derived_arguments(self) -> dict[str, Any]:
        return {
            "block_features": self.scales.size,
            "natural_gradient": options_of(self.scale_preconditioner),
        }

    def forward(self, x: Array, mask: Mask) -> Array:
        y = scale_and_offset(x, self.scales[...], self.offsets[...])
        y = with_vector_hook(self.scale_preconditioner, y, mask, x)
        return with_vector_hook(self.offset_preconditioner, y, mask)

    def precondition(self) -> None:
        precondition_vector(self.scale_preconditioner, self.scales)
        precondition_vector(self.offset_preconditioner, self.offsets)


class ConstantFunction(Component, Preconditioned):
    """Gives the same vector for every frame, as Kaldi's ConstantFunctionComponent does.

    Args:
        in_features: The width of the input, whose values are ignored.
        out_features: The length of the vector.
        output_mean: The mean of the vector's normal initial values.
        output_stddev: Their standard deviation.
        updatable: Whether the vector is trained (Kaldi's `is-updatable`). If not,
            `natural_gradient` and `update` have no effect.
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradient: `True` for
            Kaldi's settings, `False`, or a `nnkit.functional.FisherOptions`.
        update: The component's learning-rate factor, max-change and other settings for
            `nnkit.optim.kaldi_sgd`.
        param_dtype: The type of the weights.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
    """

    default_natural_gradient = FisherOptions(40, update_period=1)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        output_mean: float = 0.0,
        output_stddev: float = 0.0,
        updatable: bool = True,
        natural_gradient: FisherOptions | bool = True,
        update: UpdateOptions = PLAIN_UPDATE,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ):
        super().__init__(in_features, out_features)
        output = normal(
            "output_stddev", (out_features,), output_mean, output_stddev, param_dtype, rngs
        )
        self.output = nnx.Param(output) if updatable else Fixed(output)
        self.update = update if updatable else None
        self.preconditioner = vector_preconditioner(
            self.output, updatable and natural_gradient, self.default_natural_gradient
        )

    def _derived_arguments(self) -> dict[str, Any]:
        return {
            "updatable": isinstance(self.output, nnx.Param),
            "natural_gradient": options_of(self.preconditioner),
        }

    def forward(self, x: Array, mask: Mask) -> Array:
        # Tied to `x`, or under `vmap` its rows' derivatives would be added before they were seen.
        y = jnp.where(valid_rows(x, mask), constant_function(x, self.output[...]), 0)
        return with_vector_hook(self.preconditioner, y, mask)

    def precondition(self) -> None:
        precondition_vector(self.preconditioner, self.output)


class FixedScale(Component):
    """Multiplies each feature by a scale that is not trained, as Kaldi's FixedScaleComponent does.

    Args:
        scales: One for each feature, so their number is the layer's width. They are copied.
        param_dtype: The type of the weights.
    """

    def __init__(self, scales: ArrayLike, *, param_dtype: DTypeLike = jnp.float32):
        self.scales = Fixed(given("scales", scales, 1, param_dtype))
        super().__init__(self.scales.size)

    def _derived_arguments(self) -> dict[str, Any]:
        return {"scales": self.scales[...]}

    def forward(self, x: Array, mask: Mask) -> Array:
        return per_element_scale(x, self.scales[...])


class FixedBias(Component):
    """Adds a vector that is not trained, as Kaldi's FixedBiasComponent does.

    Args:
        bias: One value for each feature, so its length is the layer's width. It is copied.
        param_dtype: The type of the weights.
    """

    def __init__(self, bias: ArrayLike, *, param_dtype: DTypeLike = jnp.float32):
        self.bias = Fixed(given("bias", bias, 1, param_dtype))
        super().__init__(self.bias.size)

    def _derived_arguments(self) -> dict[str, Any]:
        return {"bias": self.bias[...]}

    def forward(self, x: Array, mask: Mask) -> Array:
        return per_element_offset(x, self.bias[...])


def _block(features: int, block_features: int | None) -> int:
    width = features if block_features is None else block_features
    check_divides("block_features", width, "features", features)
    return width
