"""Natural gradient as training rules: for one side of a weight, and for a whole affine map."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from nnkit._core.budget import reserve
from nnkit.functional import (
    AffineWatch,
    Fisher,
    FisherOptions,
    Watch,
    natural_gradient,
    watch_vector,
)
from nnkit.functional.rows import Mask
from nnkit.layers.module import Module
from nnkit.layers.rules import Rule, RuleState

Options = TypeVar("Options", FisherOptions, "NaturalGradient")


class Preconditioned:
    """The base of the modules that can apply natural gradient to their own weights' gradients."""

    def precondition(self) -> None:
        """Applies natural gradient, if it is on. Only `nnkit.value_and_grad` calls this.

        It is called on a copy whose parameters hold their gradients, and changes those in place.
        """
        raise NotImplementedError


class Preconditioner(Rule):
    """One Fisher estimate."""

    def __init__(self, dimension: int, options: FisherOptions, dtype: DTypeLike):
        reserve(min(options.rank, dimension) * dimension)
        super().__init__(natural_gradient.init_fisher(dimension, options, dtype))
        self.options = options

    @property
    def can_warm_up(self) -> bool:
        return True

    def make_hook(self, state: Fisher, key: PRNGKeyArray) -> Watch:
        return natural_gradient.watch(state, self.options)

    def is_warming_up(self, state: Fisher, hook: Watch) -> Bool[Array, ""]:
        return natural_gradient.needs_warm_up(state, hook.sink)

    def advance(self, state: Fisher, hook: Watch) -> Fisher:
        return natural_gradient.advance_fisher(state, hook.sink, self.options)

    def summary(self) -> dict[str, Array]:
        fisher = self.state.get_value()
        return {"steps": fisher.steps, "variances": fisher.variances, "floor": fisher.floor}

    def apply(self, gradient: Float[Array, "... n dimension"]) -> Float[Array, "... n dimension"]:
        precondition = partial(natural_gradient.precondition, options=self.options)
        return self.per_layer(precondition)(
            gradient, self.state.get_value(), self.active_hook().sink
        )

    def shrink_own_rows(self, rows: Float[Array, "... n dimension"]) -> tuple[Array, Array]:
        """For an estimate that is of a gradient's own rows: those shrunk, and their scale."""

        def shrink(rows: Array, fisher: Fisher) -> tuple:
            fisher = natural_gradient.warmed_up(fisher, rows, self.options)
            hook = natural_gradient.watch(fisher, self.options)
            sums = natural_gradient.fisher_sums(rows, None, hook)
            shrunk, scale = natural_gradient.shrink(rows, fisher, sums, self.options)
            return fisher, hook._replace(sink=sums), shrunk, scale[None, None]

        fisher, hook, shrunk, scale = self.per_layer(shrink)(rows, self.state.get_value())
        self.state.set_value(fisher)
        self.hook = RuleState(hook)
        return shrunk.astype(rows.dtype), scale.astype(rows.dtype)

    def apply_to_own_rows(self, rows: Float[Array, "... n dimension"]) -> Array:
        return jnp.multiply(*self.shrink_own_rows(rows))


@dataclass(frozen=True, kw_only=True)
class NaturalGradient:
    """The settings of natural gradient for an affine map, with Kaldi's names and defaults.

    The map has two estimates of the Fisher matrix's factors: one of the covariance of its inputs,
    and one of that of its output derivatives. Each is of low rank, plus a multiple of the identity.

    Attributes:
        rank_in: The rank of the inputs' estimate. By default 20, or half the input width if that is
            less.
        rank_out: The rank of the derivatives' estimate. By default 80, or half the output width if
            that is less.
        update_period: After the first steps, the estimates are updated on one minibatch in this
            many.
        num_samples_history: The number of frames after which an estimate has decayed to 1/e.
        alpha: How many times its mean variance is added to an estimate before it is inverted. More
            is nearer to the plain gradient.
        alpha_out: The same for the derivatives' estimate; by default `alpha`.
        num_minibatches_history: If not 0, each update forgets one part in this many, and
            `num_samples_history` is not used.
    """

    rank_in: int | None = None
    rank_out: int | None = None
    update_period: int = 4
    num_samples_history: float = 2000.0
    alpha: float = 4.0
    alpha_out: float | None = None
    num_minibatches_history: float = 0.0

    def sides(self, ins: int, outs: int) -> tuple[FisherOptions, FisherOptions]:
        """Works out the settings of each of the two estimates, for a map of a given size.

        Args:
            ins: The width of the map's input, without its bias.
            outs: The width of its output.

        Returns:
            The settings for the inputs' estimate, and those for the output derivatives'.
        """
        inputs = FisherOptions(
            min(20, (ins + 1) // 2) if self.rank_in is None else self.rank_in,
            self.update_period,
            self.num_samples_history,
            self.alpha,
            num_minibatches_history=self.num_minibatches_history,
        )
        rank = min(80, (outs + 1) // 2) if self.rank_out is None else self.rank_out
        alpha = self.alpha if self.alpha_out is None else self.alpha_out
        return inputs, replace(inputs, rank=rank, alpha=alpha)


class AffinePreconditioner(Module):
    """The estimates for an affine map's inputs and for its output derivatives."""

    def __init__(self, kernels: Sequence[Array], bias: bool, options: NaturalGradient):
        ins, outs = sum(kernel.shape[1] for kernel in kernels), len(kernels[0])
        self.options = options
        inputs, outputs = options.sides(ins, outs)
        self.inputs = Preconditioner(ins + bias, inputs, kernels[0].dtype)
        self.outputs = Preconditioner(outs, outputs, kernels[0].dtype)

    def active_hook(self) -> AffineWatch | None:
        if self.inputs.hook is None:
            return None
        return AffineWatch(self.inputs.active_hook(), self.outputs.active_hook())

    def apply(self, kernels: Sequence[nnx.Variable], bias: nnx.Variable | None) -> None:
        """Changes the gradients of kernels that stand side by side, and of their bias."""
        gradient = self.inputs.apply(side_by_side(kernels, bias))
        set_side_by_side(kernels, bias, self.outputs.apply(gradient.mT).mT)


def side_by_side(kernels: Sequence[nnx.Variable], bias: nnx.Variable | None) -> Array:
    columns = [kernel[...] for kernel in kernels] + ([] if bias is None else [bias[..., None]])
    return jnp.concatenate(columns, axis=-1)


def set_side_by_side(
    kernels: Sequence[nnx.Variable], bias: nnx.Variable | None, matrix: Array
) -> None:
    for kernel in kernels:
        part, matrix = jnp.split(matrix, [kernel.shape[-1]], axis=-1)
        kernel.set_value(part)
    if bias is not None:
        bias.set_value(matrix[..., 0])


def chosen_options(natural_gradient: Options | bool, default: Options) -> Options | None:
    """What a layer's `natural_gradient` argument asks for. `None` if it is off."""
    if isinstance(natural_gradient, bool):
        return default if natural_gradient else None
    if not isinstance(natural_gradient, kind := type(default)):
        raise ValueError(
            f"natural_gradient is {natural_gradient!r}, expected a bool or a {kind.__name__}."
        )
    return natural_gradient


def options_of(preconditioner: Preconditioner | AffinePreconditioner | None) -> Any:
    """The `natural_gradient` argument that gives such a preconditioner."""
    return False if preconditioner is None else preconditioner.options


def vector_preconditioner(
    vector: nnx.Variable, natural_gradient: FisherOptions | bool, default: FisherOptions
) -> Preconditioner | None:
    options = chosen_options(natural_gradient, default)
    return options and Preconditioner(vector.shape[-1], options, vector.dtype)


def with_vector_hook(
    preconditioner: Preconditioner | None, y: Array, mask: Mask, factor: Array | None = None
) -> Array:
    """Returns `y`. In the backward pass, a preconditioner that is on gathers its statistics."""
    hook = preconditioner and preconditioner.active_hook()
    return y if hook is None else watch_vector(y, mask, hook, factor)


def precondition_vector(preconditioner: Preconditioner | None, gradient: nnx.Variable) -> None:
    if preconditioner is not None:
        gradient.set_value(preconditioner.apply(gradient[..., None, :])[..., 0, :])
