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
from nnkit.functional import FisherOptions, affine, block_affine, repeated_affine, watch_affine
from nnkit.functional.rows import Mask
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
        bias_stddev: By default 1, but 0 in the repeated components and `TimeHeightConvolution`.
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
    """A component with a trained `kernel`, and perhaps a `bias`."""

    def _create_weights(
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
        dtype = options.get("param_dtype", jnp.float32)
        stddev = options.get("param_stddev", shape[1] ** -0.5)
        self.kernel = nnx.Param(normal("param_stddev", shape, 0.0, stddev, dtype, rngs))
        bias = None
        if bias_stddev is not None:
            mean, stddev = options.get("bias_mean", 0.0), options.get("bias_stddev", bias_stddev)
            bias = nnx.Param(normal("bias_stddev", shape[:1], mean, stddev, dtype, rngs))
        self.bias = bias

    def _apply(self, function: Any, x: Any) -> Array:
        bias = None if self.bias is None else self.bias[...]
        return function(x, self.kernel[...], bias, dtype=self.dtype, precision=self.precision)


class PreconditionedMatrix(MatrixComponent, Preconditioned):
    """A component whose kernel and bias can have natural gradient on both sides."""

    def _create_preconditioner(
        self, natural_gradient: NaturalGradient | bool, default: NaturalGradient
    ) -> None:
        options = chosen_options(natural_gradient, default)
        self.preconditioner = options and AffinePreconditioner(
            [self.kernel[...]], self.bias is not None, options
        )

    def _derived_arguments(self) -> dict[str, Any]:
        return {"natural_gradient": options_of(self.preconditioner)}

    def precondition(self) -> None:
        if self.preconditioner is not None:
            self.preconditioner.apply([self.kernel], self.bias)


class Affine(PreconditionedMatrix):
    """The affine map `x @ kernel.T + bias`, as in Kaldi's AffineComponent.

    `kernel` is `[out_features, in_features]`, as in Kaldi and PyTorch. Flax's is the transpose.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The width of an output frame (Kaldi's `output-dim`).
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradients: `True` for
            Kaldi's settings, `False`, or a `NaturalGradient`. By default it is off.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
        **options: Any of `param_stddev`, the deviation of the kernel's normal initial values (by
            default one over the root of its number of columns), `bias_mean` and `bias_stddev` (0
            and 1 by default) of the bias's, `update` for `nnkit.optim.kaldi_sgd`, `dtype` of the
            product's operands and output (by default their common type), `param_dtype` of the
            weights (float32), and `precision` as in `jax.lax.dot`.

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from nnkit import layers
        >>> layer = layers.Affine(3, 2, rngs=nnx.Rngs(0))
        >>> layer(np.ones((4, 10, 3))).shape
        (4, 10, 2)

        A matrix's last column is the bias, and padding gives zeros.

        >>> layer = layers.Affine.from_matrix([[1.0, 2.0, 0.5]])
        >>> layer(np.ones((2, 2)), mask=np.array([True, False])).tolist()
        [[3.5], [0.0]]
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
        self._create_weights(
            (out_features, in_features), 1.0 if self.has_bias else None, options, rngs
        )
        if natural_gradient is None:
            natural_gradient = self.preconditions_by_default
        self._create_preconditioner(natural_gradient, self.default_natural_gradient)

    @classmethod
    def from_matrix(cls, matrix: ArrayLike, **options: Any) -> Self:
        """Makes a layer with the given weights, like Kaldi's `matrix=` option.

        Args:
            matrix: `[out_features, in_features + 1]`, whose last column is the bias. For `Linear`
                it has no such column. It is copied.
            **options: The constructor's `natural_gradient`, `update`, `dtype`, `param_dtype` and
                `precision`.

        Returns:
            The new layer.

        Raises:
            ValueError: If `matrix` is empty or does not have two axes.
        """
        dtype = options.get("param_dtype", jnp.float32)
        kernel, bias = _kernel_and_bias(matrix, cls.has_bias, dtype)
        layer = cls(
            kernel.shape[1], len(kernel), rngs=None, **starting_at_zero(cls.has_bias), **options
        )
        layer.kernel.set_value(kernel)
        if layer.bias is not None:
            layer.bias.set_value(bias)
        return layer

    def forward(self, x: Array, mask: Mask) -> Array:
        y = self._apply(affine, x)
        hook = self.preconditioner and self.preconditioner.active_hook()
        return y if hook is None else watch_affine(x, y, mask, hook)


class NaturalGradientAffine(Affine):
    """An `Affine` with natural gradient on by default, like Kaldi's component of that name.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The width of an output frame (Kaldi's `output-dim`).
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradients: `True` for
            Kaldi's settings, `False`, or a `NaturalGradient`. By default it is on.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
        **options: Any of `param_stddev`, the deviation of the kernel's normal initial values (by
            default one over the root of its number of columns), `bias_mean` and `bias_stddev` (0
            and 1 by default) of the bias's, `update` for `nnkit.optim.kaldi_sgd`, `dtype` of the
            product's operands and output (by default their common type), `param_dtype` of the
            weights (float32), and `precision` as in `jax.lax.dot`.
    """

    preconditions_by_default = True


class Linear(NaturalGradientAffine):
    """The linear map `x @ kernel.T`, with no bias, as in Kaldi's LinearComponent.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The width of an output frame (Kaldi's `output-dim`).
        natural_gradient: Whether `nnkit.value_and_grad` preconditions the gradients: `True` for
            Kaldi's settings, `False`, or a `NaturalGradient`. By default it is on.
        rngs: Supplies the `params` stream that draws the weights. It may be `None` if they start
            with a deviation of 0.
        **options: Any of `param_stddev`, the deviation of the kernel's normal initial values (by
            default one over the root of its number of columns), `update` for
            `nnkit.optim.kaldi_sgd`, `dtype` of the product's operands and output (by default their
            common type), `param_dtype` of the weights (float32), and `precision` as in
            `jax.lax.dot`.
    """

    has_bias = False


class FixedAffine(Component):
    """An affine map that is not trained, such as an LDA transform: Kaldi's FixedAffineComponent.

    Args:
        matrix: `[out_features, in_features + 1]`, whose last column is the bias. It is copied.
        dtype: The type of the product's operands and of the output; by default their common type.
        param_dtype: The type of the weights.
        precision: The precision of the product, as in `jax.lax.dot`.
    """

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

    def _derived_arguments(self) -> dict[str, Any]:
        return {"matrix": side_by_side([self.kernel], self.bias)}

    def forward(self, x: Array, mask: Mask) -> Array:
        return affine(
            x, self.kernel[...], self.bias[...], dtype=self.dtype, precision=self.precision
        )


class BlockAffine(MatrixComponent):
    """A block-diagonal affine map, as in Kaldi's BlockAffineComponent.

    `kernel` holds the blocks one below another: it is `[out_features, in_features // blocks]`.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The width of an output frame (Kaldi's `output-dim`).
        blocks: The number of blocks (Kaldi's `num-blocks`). It divides both widths.
        rngs: Supplies the `params` stream that draws the weights.
        **options: Any of `param_stddev`, the deviation of the kernel's normal initial values (by
            default one over the root of its number of columns), `bias_mean` and `bias_stddev` (0
            and 1 by default) of the bias's, `update` for `nnkit.optim.kaldi_sgd`, `dtype` of the
            product's operands and output (by default their common type), `param_dtype` of the
            weights (float32), and `precision` as in `jax.lax.dot`.
    """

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
        self._create_weights((out_features, in_features // blocks), 1.0, options, rngs)

    def _derived_arguments(self) -> dict[str, Any]:
        return {"blocks": self.in_features // self.kernel.shape[1]}

    def forward(self, x: Array, mask: Mask) -> Array:
        return self._apply(block_affine, x)


class RepeatedAffine(MatrixComponent):
    """Applies one affine map to each block of a frame, as Kaldi's RepeatedAffineComponent does.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The width of an output frame (Kaldi's `output-dim`).
        repeats: The number of blocks that share the map (Kaldi's `num-repeats`). It divides both
            widths.
        rngs: Supplies the `params` stream that draws the weights.
        **options: Any of `param_stddev`, the deviation of the kernel's normal initial values (by
            default one over the root of its number of columns), `bias_mean` and `bias_stddev`
            (0 by default) of the bias's, `update` for `nnkit.optim.kaldi_sgd`, `dtype` of the
            product's operands and output (by default their common type), `param_dtype` of the
            weights (float32), and `precision` as in `jax.lax.dot`.
    """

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
        self._create_weights((out_features // repeats, in_features // repeats), 0.0, options, rngs)

    def _derived_arguments(self) -> dict[str, Any]:
        return {"repeats": self.in_features // self.kernel.shape[1]}

    def forward(self, x: Array, mask: Mask) -> Array:
        return self._apply(repeated_affine, x)


class NaturalGradientRepeatedAffine(RepeatedAffine, Preconditioned):
    """A `RepeatedAffine` with natural gradient, like Kaldi's component of that name.

    It preconditions the rows of its summed gradient, with fixed settings.

    Args:
        in_features: The width of an input frame (Kaldi's `input-dim`).
        out_features: The width of an output frame (Kaldi's `output-dim`).
        repeats: The number of blocks that share the map (Kaldi's `num-repeats`). It divides both
            widths.
        rngs: Supplies the `params` stream that draws the weights.
        **options: Any of `param_stddev`, the deviation of the kernel's normal initial values (by
            default one over the root of its number of columns), `bias_mean` and `bias_stddev`
            (0 by default) of the bias's, `update` for `nnkit.optim.kaldi_sgd`, `dtype` of the
            product's operands and output (by default their common type), `param_dtype` of the
            weights (float32), and `precision` as in `jax.lax.dot`.
    """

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


def starting_at_zero(has_bias: bool) -> dict[str, Any]:
    """The options with which a layer draws no weights."""
    return {"param_stddev": 0.0} | ({"bias_stddev": 0.0} if has_bias else {})


def _kernel_and_bias(matrix: Any, has_bias: bool, dtype: DTypeLike) -> tuple[Array, Array]:
    """Copies. Without a bias, the second means nothing."""
    if not (isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.size):
        matrix = given("matrix", matrix, 2, dtype)
    kernel = matrix[:, :-1] if has_bias else matrix
    return on_device(kernel, dtype), on_device(matrix[:, -1], dtype)


def _check_parts(layer: Component, name: str, parts: int) -> None:
    check_divides(name, parts, "in_features", layer.in_features)
    check_divides(name, parts, "out_features", layer.out_features)
