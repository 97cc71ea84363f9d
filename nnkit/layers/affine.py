"""Components with a matrix. Each `kernel` is `[out, in]`."""

from typing import Any, Self, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from nnkit._core.checks import check_divides
from nnkit._core.host import on_device
from nnkit.functional.affine_maps import affine, block_affine, repeated_affine
from nnkit.functional.intercept import Mask
from nnkit.functional.natural_gradient import FisherOptions, watch_affine
from nnkit.layers.component import PLAIN_UPDATE, Component, Fixed, given, normal
from nnkit.layers.preconditioners import (
    AffinePreconditioner,
    NaturalGradient,
    Preconditioned,
    Preconditioner,
    chosen_options,
    options_of,
    set_side_by_side,
    side_by_side,
)
from nnkit.optim import UpdateOptions


class MatrixOptions(TypedDict, total=False):
    """The options of every trainable component with a matrix.

    Attributes:
        param_stddev: Of the kernel's normal start; by default one over the root of its width.
        bias_mean: Of the bias's normal start; by default 0.
        bias_stddev: By default 1, except in the repeated components, where it is 0.
        update: How `nnkit.optim.kaldi_sgd` treats this component.
        dtype: The type of the product's operands and of the output; by default their common type.
        param_dtype: The type of the weights; by default float32.
        precision: The precision of the product, as in `jax.lax.dot`.
    """

    param_stddev: float
    bias_mean: float
    bias_stddev: float
    update: UpdateOptions
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: jax.lax.PrecisionLike


class MatrixComponent(Component):
    def create_weights(
        self,
        shape: tuple[int, int],
        bias_stddev: float | None,
        options: MatrixOptions,
        rngs: nnx.Rngs | None,
    ) -> None:
        """Draws a kernel and, unless the default `bias_stddev` is `None`, a bias."""
        known = set(MatrixOptions.__annotations__)
        if bias_stddev is None:
            known -= {"bias_mean", "bias_stddev"}
        if unknown := sorted(set(options) - known):
            raise TypeError(
                f"{type(self).__name__} has no option {unknown[0]!r}; it has {sorted(known)}."
            )
        self.update = options.get("update", PLAIN_UPDATE)
        self.dtype, self.precision = options.get("dtype"), options.get("precision")
        dtype, stddev = (
            options.get("param_dtype", jnp.float32),
            options.get("param_stddev", shape[1] ** -0.5),
        )
        self.kernel = nnx.Param(normal("param_stddev", shape, 0.0, stddev, dtype, rngs))
        bias = None
        if bias_stddev is not None:
            mean, stddev = options.get("bias_mean", 0.0), options.get("bias_stddev", bias_stddev)
            bias = nnx.Param(normal("bias_stddev", shape[:1], mean, stddev, dtype, rngs))
        self.bias = bias

    def apply(self, function: Any, x: Any) -> Array:
        bias = None if self.bias is None else self.bias[...]
        return function(x, self.kernel[...], bias, dtype=self.dtype, precision=self.precision)


class PreconditionedMatrix(MatrixComponent, Preconditioned):
    """A component whose kernel and bias can have natural gradient on both sides."""

    def create_preconditioner(
        self, natural_gradient: NaturalGradient | bool, default: NaturalGradient
    ) -> None:
        """Sets up natural gradient for the weights, unless it is off.

        Args:
            natural_gradient: The constructor's argument.
            default: The settings that `True` stands for.
        """
        options = chosen_options(natural_gradient, default)
        self.preconditioner = options and AffinePreconditioner(
            [self.kernel[...]], self.bias is not None, options
        )

    def constructor_arguments(self) -> dict[str, Any]:
        settings = {"natural_gradient": options_of(self.preconditioner)}
        return super().constructor_arguments() | settings

    def precondition(self) -> None:
        if self.preconditioner is not None:
            self.preconditioner.apply([self.kernel], self.bias)


class Affine(PreconditionedMatrix):
    """`x @ kernel.T + bias`. See `MatrixOptions`.

    `natural_gradient` is `True` for Kaldi's settings, `False`, or a `NaturalGradient`.
    """

    has_bias = True
    preconditions_by_default = False
    default_natural_gradient = NaturalGradient()

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        natural_gradient: NaturalGradient | bool | None = None,
        rngs: nnx.Rngs | None,
        **options: Unpack[MatrixOptions],
    ):
        super().__init__(in_features, out_features)
        self.create_weights(
            (out_features, in_features), 1.0 if self.has_bias else None, options, rngs
        )
        if natural_gradient is None:
            natural_gradient = self.preconditions_by_default
        self.create_preconditioner(natural_gradient, self.default_natural_gradient)

    @classmethod
    def from_matrix(cls, matrix: ArrayLike, **options: Any) -> Self:
        """Starts from a matrix whose last column is the bias, if this component has one."""
        dtype = options.get("param_dtype", jnp.float32)
        kernel, bias = _kernel_and_bias(matrix, cls.has_bias, dtype)
        zeros = {"param_stddev": 0.0} | ({"bias_stddev": 0.0} if cls.has_bias else {})
        layer = cls(kernel.shape[1], len(kernel), rngs=None, **zeros, **options)
        layer.kernel.set_value(kernel)
        if layer.bias is not None:
            layer.bias.set_value(bias)
        return layer

    def forward(self, x: Array, mask: Mask) -> Array:
        y = self.apply(affine, x)
        hook = self.preconditioner and self.preconditioner.active_hook()
        return y if hook is None else watch_affine(x, y, mask, hook)


class NaturalGradientAffine(Affine):
    """`Affine` with natural gradient on by default."""

    preconditions_by_default = True


class Linear(NaturalGradientAffine):
    """`x @ kernel.T`, with natural gradient on by default."""

    has_bias = False


class FixedAffine(Component):
    """An affine map that is not trained. The last column of `matrix` is the bias."""

    def __init__(
        self,
        matrix: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
    ):
        kernel, bias = _kernel_and_bias(matrix, True, param_dtype)
        super().__init__(kernel.shape[1], len(kernel))
        self.kernel, self.bias = Fixed(kernel), Fixed(bias)
        self.dtype, self.precision = dtype, precision

    def constructor_arguments(self) -> dict[str, Any]:
        return super().constructor_arguments() | {"matrix": side_by_side([self.kernel], self.bias)}

    def forward(self, x: Array, mask: Mask) -> Array:
        return affine(
            x, self.kernel[...], self.bias[...], dtype=self.dtype, precision=self.precision
        )


class BlockAffine(MatrixComponent):
    """A block-diagonal affine map. `kernel` holds the blocks one below another."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        blocks: int,
        *,
        rngs: nnx.Rngs,
        **options: Unpack[MatrixOptions],
    ):
        super().__init__(in_features, out_features)
        _check_parts(self, "blocks", blocks)
        self.create_weights((out_features, in_features // blocks), 1.0, options, rngs)

    def constructor_arguments(self) -> dict[str, Any]:
        settings = {"blocks": self.in_features // self.kernel.shape[1]}
        return super().constructor_arguments() | settings

    def forward(self, x: Array, mask: Mask) -> Array:
        return self.apply(block_affine, x)


class RepeatedAffine(MatrixComponent):
    """One affine map, applied to each of a row's `repeats` consecutive blocks."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        repeats: int,
        *,
        rngs: nnx.Rngs,
        **options: Unpack[MatrixOptions],
    ):
        super().__init__(in_features, out_features)
        _check_parts(self, "repeats", repeats)
        self.create_weights((out_features // repeats, in_features // repeats), 0.0, options, rngs)

    def constructor_arguments(self) -> dict[str, Any]:
        repeats = self.in_features // self.kernel.shape[1]
        return super().constructor_arguments() | {"repeats": repeats}

    def forward(self, x: Array, mask: Mask) -> Array:
        return self.apply(repeated_affine, x)


class NaturalGradientRepeatedAffine(RepeatedAffine, Preconditioned):
    """`RepeatedAffine` that preconditions the rows of its summed gradient."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        repeats: int,
        *,
        rngs: nnx.Rngs,
        **options: Unpack[MatrixOptions],
    ):
        super().__init__(in_features, out_features, repeats, rngs=rngs, **options)
        width = in_features // repeats
        fisher = FisherOptions(max(min(40, width // 2), 1))
        self.preconditioner = Preconditioner(width + 1, fisher, self.kernel.dtype)

    def precondition(self) -> None:
        gradient = self.preconditioner.apply_to_own_rows(side_by_side([self.kernel], self.bias))
        set_side_by_side([self.kernel], self.bias, gradient)


def _kernel_and_bias(matrix: Any, has_bias: bool, dtype: DTypeLike) -> tuple[Array, Array]:
    """Copies. Without a bias, the second means nothing."""
    if not (isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.size):
        matrix = given("matrix", matrix, 2, dtype)
    kernel = matrix[:, :-1] if has_bias else matrix
    return on_device(kernel, dtype), on_device(matrix[:, -1], dtype)


def _check_parts(layer: Component, name: str, parts: int) -> None:
    check_divides(name, parts, "in_features", layer.in_features)
    check_divides(name, parts, "out_features", layer.out_features)
