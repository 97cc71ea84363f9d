"""Natural gradient as training rules: for one side of a weight, and for a whole affine map."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from nnkit.functional import natural_gradient
from nnkit.functional.natural_gradient import AffineWatch, Fisher, FisherOptions, Watch
from nnkit.layers.rules import Rule


class Preconditioned:
    """A module whose gradients `nnkit.value_and_grad` hands back to it."""

    def precondition(self) -> None:
        """Called on a copy whose parameters hold their gradients, to change those in place."""
        raise NotImplementedError


class Preconditioner(Rule):
    """One Fisher estimate."""

    def __init__(self, dimension: int, options: FisherOptions, dtype: DTypeLike):
        super().__init__(natural_gradient.init_fisher(dimension, options, dtype))
        self.options = options

    @property
    def can_warm_up(self) -> bool:
        return True

    def open(self, state: Fisher, key: PRNGKeyArray) -> Watch:
        return natural_gradient.watch(state, self.options)

    def warming(self, state: Fisher, tap: Watch) -> Bool[Array, ""]:
        return natural_gradient.needs_warm_up(state, tap.sink)

    def advance(self, state: Fisher, tap: Watch) -> Fisher:
        return natural_gradient.advance_fisher(state, tap.sink, self.options)

    def summary(self) -> dict[str, Array]:
        fisher = self.state.get_value()
        return {"steps": fisher.steps, "variances": fisher.variances, "floor": fisher.floor}

    def apply(self, gradient: Float[Array, "... n dimension"]) -> Float[Array, "... n dimension"]:
        precondition = partial(natural_gradient.precondition, options=self.options)
        return self.per_layer(precondition)(gradient, self.state.get_value(), self.opened().sink)

    def apply_to_vector(self, gradient: nnx.Variable) -> None:
        gradient.set_value(self.apply(gradient[..., None, :])[..., 0, :])

    def observe(self, rows: Float[Array, "... n dimension"]) -> None:
        """Takes the sums from `rows`, for an estimate that is of the gradient's own rows."""
        assert self.tap is not None
        sums = self.per_layer(natural_gradient.fisher_sums)(rows, None, self.opened())
        self.tap.set_value(self.opened()._replace(sink=sums))


@dataclass(frozen=True, kw_only=True)
class NaturalGradient:
    """Kaldi's settings for an affine map. See `FisherOptions` for the last three.

    Attributes:
        rank_in: By default 20, or half the input width if that is less.
        rank_out: By default 80, or half the output width if that is less.
    """

    rank_in: int | None = None
    rank_out: int | None = None
    update_period: int = 4
    num_samples_history: float = 2000.0
    alpha: float = 4.0

    @classmethod
    def of(cls, setting: "NaturalGradient | bool") -> "NaturalGradient | None":
        if isinstance(setting, bool):
            return cls() if setting else None
        if not isinstance(setting, NaturalGradient):
            raise ValueError(
                f"natural_gradient is {setting!r}, expected a bool or a NaturalGradient."
            )
        return setting

    def side(self, rank: int | None, most: int, features: int) -> FisherOptions:
        rank = min(most, (features + 1) // 2) if rank is None else rank
        return FisherOptions(rank, self.update_period, self.num_samples_history, self.alpha)


class AffinePreconditioner(nnx.Module):
    """The estimates for an affine map's inputs and for its output derivatives."""

    def __init__(self, kernels: Sequence[Array], bias: bool, options: NaturalGradient):
        ins, outs, dtype = (
            sum(kernel.shape[1] for kernel in kernels),
            len(kernels[0]),
            kernels[0].dtype,
        )
        self.settings = options
        self.inputs = Preconditioner(ins + bias, options.side(options.rank_in, 20, ins), dtype)
        self.outputs = Preconditioner(outs, options.side(options.rank_out, 80, outs), dtype)

    def opened(self) -> AffineWatch | None:
        if self.inputs.tap is None:
            return None
        return AffineWatch(self.inputs.opened(), self.outputs.opened())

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
