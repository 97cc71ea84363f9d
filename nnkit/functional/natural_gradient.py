"""Kaldi's online natural gradient (Povey, Zhang and Khudanpur, 2015; arXiv:1410.7455).

The rows of a minibatch, X, have a running covariance estimate F = R' diag(d) R + rho I, where R has
a few orthonormal rows. Kaldi multiplies X by a smoothed inverse of F, and restores its Frobenius
norm. That map is linear, so nnkit applies it to the summed gradient instead. All it needs from the
rows is `FisherSums`, which add up over time steps, mapped axes and shared uses of a weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from nnkit._core.checks import check_range, check_size
from nnkit._core.host import filled, is_large_and_traced, on_device
from nnkit._core.sharding import vary_like
from nnkit._core.sizes import ceil_div
from nnkit._core.xla import stored_transpose
from nnkit.functional.affine_maps import blocks
from nnkit.functional.backward_hook import backward_hook
from nnkit.functional.intercept import Mask, Valid, sum_dtype, valid_rows
from nnkit.functional.windows import Frames, Rows, spliced_affine

WARM_UP_PASSES = 3
EAGER_STEPS = 10
MOST_FORGETTING = 0.9
LEAST_VARIANCE = 1e-10
LEAST_VARIANCE_RATIO = 5e-4


@dataclass(frozen=True)
class FisherOptions:
    """Kaldi's settings.

    Attributes:
        rank: The rows of R. It is lowered to one less than the dimension if need be.
        update_period: After the first steps, the estimate is updated once in this many.
        num_samples_history: How many rows it takes to forget all but 1/e of the estimate.
        alpha: How much of the mean variance is added to the estimate before it is inverted.
        frozen: Keep the estimate as it is after its warm-up.
        num_minibatches_history: If not 0, each update forgets one part in this many instead.
    """

    rank: int
    update_period: int = 4
    num_samples_history: float = 2000.0
    alpha: float = 4.0
    frozen: bool = False
    num_minibatches_history: float = 0.0

    def __post_init__(self) -> None:
        check_size("rank", self.rank)
        check_size("update_period", self.update_period)
        check_range("num_samples_history", self.num_samples_history, 1e-6, 1e6)
        check_range("alpha", self.alpha, 0)
        check_range("num_minibatches_history", self.num_minibatches_history or 2, 1 + 1e-6)


class Fisher(NamedTuple):
    """The estimate: R, d and rho, with how far its warm-up and its steps have come."""

    basis: Float[Array, "rank dimension"]
    variances: Float[Array, " rank"]
    floor: Float[Array, ""]
    warm_ups: Int[Array, ""]
    steps: Int[Array, ""]


class FisherSums(NamedTuple):
    """Of the valid rows X: their count, |X|^2, each |X r|^2 and, if an update is due, R X'X."""

    rows: Float[Array, ""]
    energy: Float[Array, ""]
    basis_energy: Float[Array, " rank"]
    product: Float[Array, "rank dimension"]


class Watch(NamedTuple):
    """What a backward pass needs to take `FisherSums`. They come out as `sink`'s gradient."""

    sink: FisherSums
    basis: Float[Array, "rank dimension"]
    updating: Bool[Array, ""]


class AffineWatch(NamedTuple):
    """For an affine map's inputs, with a 1 appended for any bias, and its output derivatives."""

    inputs: Watch
    outputs: Watch


def init_fisher(dimension: int, options: FisherOptions, dtype: DTypeLike = jnp.float32) -> Fisher:
    """Kaldi's starting point, whose basis vectors interleave. It is at least float32."""
    dtype = sum_dtype(jnp.result_type(dtype))
    check_size("dimension", dimension)
    rank = min(options.rank, dimension - 1)
    variances, floor = (filled(shape, LEAST_VARIANCE, dtype) for shape in (rank, ()))
    warm_ups, steps = (filled((), 0, jnp.int32) for _ in range(2))
    return Fisher(_interleaved_basis(rank, dimension, dtype), variances, floor, warm_ups, steps)


def watch(fisher: Fisher, options: FisherOptions) -> Watch:
    zeros = partial(jnp.zeros, dtype=fisher.basis.dtype)
    sink = FisherSums(zeros(()), zeros(()), zeros(len(fisher.basis)), zeros(fisher.basis.shape))
    return Watch(sink, fisher.basis, _updating(fisher, options))


def fisher_sums(rows: Float[Array, "*rows width"], mask: Mask, watch: Watch) -> FisherSums:
    """Sums over `rows`. If they are one short of the estimate's dimension, each ends with a 1."""
    basis, width = watch.basis, rows.shape[-1]
    valid = valid_rows(rows, mask).reshape(-1, 1)
    rows = jnp.where(valid, rows.reshape(-1, width), 0).astype(basis.dtype)
    count, has_one = valid.sum(dtype=basis.dtype), basis.shape[1] > width
    along = _matmul(rows, basis[:, :width].T)
    if has_one:
        along += jnp.where(valid, basis[None, :, width], 0)

    def product() -> Array:
        of_rows = _matmul(stored_transpose(along), rows)
        return jnp.hstack([of_rows, along.sum(axis=0)[:, None]]) if has_one else of_rows

    return FisherSums(
        count,
        jnp.square(rows).sum() + has_one * count,
        jnp.square(along).sum(axis=0),
        lax.cond(watch.updating, product, lambda: vary_like(along, jnp.zeros_like(basis))),
    )


def watch_affine(
    x: Float[Array, "*rows in_features"],
    y: Float[Array, "*rows out_features"],
    mask: Mask,
    watch: AffineWatch,
) -> Float[Array, "*rows out_features"]:
    """Returns `y`, an affine map of `x`, and takes both sides' sums in the backward pass."""
    return backward_hook(_affine_sums, y, mask, (watch.inputs.sink, watch.outputs.sink), (x, watch))


def watch_spliced(
    offsets: Sequence[int], frames: Frames, y: Rows, mask: Mask, watch: AffineWatch
) -> Rows:
    """`watch_affine` for a `spliced_affine`, without putting its inputs side by side."""

    def sums(derivative: Array, valid: Valid, context: tuple) -> tuple:
        (data, first, stop), (inputs, outputs) = context
        seen = frames._replace(data=data.astype(inputs.basis.dtype), first=first, stop=stop)
        width, count = len(offsets) * data.shape[2], valid.sum(dtype=inputs.basis.dtype)
        has_one = inputs.basis.shape[1] > width

        def along_basis(basis: Array) -> Array:
            one = basis[:, width] if has_one else None
            along = spliced_affine(offsets, seen, basis[:, :width], one, precision="highest")
            return jnp.where(valid, along, 0)

        basis, zeros = vary_like(derivative, (inputs.basis, inputs.sink.product))
        along, pull_back = jax.vjp(along_basis, basis)
        squares = seen._replace(data=jnp.square(seen.data).sum(axis=2, keepdims=True))
        of_inputs = FisherSums(
            count,
            jnp.where(valid, sum(map(squares.at, offsets)), 0).sum() + has_one * count,
            jnp.square(along).sum(axis=(0, 1)),
            lax.cond(inputs.updating, lambda: pull_back(along)[0], lambda: zeros),
        )
        return derivative, (of_inputs, fisher_sums(derivative, valid[..., 0], outputs))

    context = (frames.data, frames.first, frames.stop), watch
    frames = frames._replace(data=None, first=None, stop=None)
    return backward_hook(sums, y, mask, (watch.inputs.sink, watch.outputs.sink), context)


def watch_vector(
    y: Float[Array, "*rows width"],
    mask: Mask,
    watch: Watch,
    factor: Float[Array, "*rows width"] | None = None,
) -> Float[Array, "*rows width"]:
    """Returns `y`, and takes the sums of a vector's gradient from each row, or block of a row.

    That gradient is `y`'s derivative for an offset, and the derivative times `factor` for a scale.
    """
    return backward_hook(_vector_sums, y, mask, watch.sink, (factor, watch))


def precondition(
    gradient: Float[Array, "n dimension"], fisher: Fisher, sums: FisherSums, options: FisherOptions
) -> Float[Array, "n dimension"]:
    """Gives any linear combinations of the rows behind `sums` what Kaldi would give the rows."""
    shrunk, scale = shrink(gradient, fisher, sums, options)
    return (scale * shrunk).astype(gradient.dtype)


def shrink(
    gradient: Float[Array, "n dimension"], fisher: Fisher, sums: FisherSums, options: FisherOptions
) -> tuple[Float[Array, "n dimension"], Float[Array, ""]]:
    """`precondition` in two parts: the shrunken rows, and the scale that restores their norm."""
    dimension = fisher.basis.shape[1]
    smoothed = (
        fisher.floor * (1 + options.alpha) + options.alpha * fisher.variances.sum() / dimension
    )
    kept = smoothed / (smoothed + fisher.variances)
    outside = jnp.maximum(sums.energy - sums.basis_energy.sum(), 0)
    remaining = outside + jnp.vdot(kept**2, sums.basis_energy, precision="highest")
    scale = jnp.where(remaining > 0, jnp.sqrt(sums.energy / remaining), 1)
    rows = gradient.astype(fisher.basis.dtype)
    removed = _matmul(_matmul(rows, fisher.basis.T) * (1 - kept)[None], fisher.basis)
    # With no rows, the gradient came from elsewhere, such as a penalty on the weights.
    return jnp.where(sums.rows > 0, rows - removed, rows), scale


def needs_warm_up(fisher: Fisher, sums: FisherSums) -> Bool[Array, ""]:
    """Whether these rows must be summed again, after `advance_fisher`, before they are used."""
    return (fisher.warm_ups < WARM_UP_PASSES) & _usable(sums)


def advance_fisher(fisher: Fisher, sums: FisherSums, options: FisherOptions) -> Fisher:
    """Takes a warm-up pass or a step. No rows, or rows that are not finite, change nothing."""
    rank, usable = len(fisher.basis), _usable(sums)
    warming = needs_warm_up(fisher, sums)
    updated = fisher
    if rank:
        due = usable & _updating(fisher, options)
        updated = lax.cond(due, partial(_update, options=options), lambda old, _: old, fisher, sums)
    # More passes over fewer rows than the rank would find no more directions.
    warm_ups = jnp.where(sums.rows <= rank, WARM_UP_PASSES, fisher.warm_ups + 1)
    return updated._replace(
        warm_ups=jnp.where(warming, warm_ups, fisher.warm_ups),
        steps=jnp.where(usable & ~warming, fisher.steps + 1, fisher.steps),
    )


def warmed_up(fisher: Fisher, rows: Float[Array, "n dimension"], options: FisherOptions) -> Fisher:
    """Takes any warm-up passes that are due, for rows that are at hand."""

    def summed(fisher: Fisher) -> tuple[Fisher, FisherSums]:
        return fisher, fisher_sums(rows, None, watch(fisher, options))

    return lax.while_loop(
        lambda each: needs_warm_up(*each),
        lambda each: summed(advance_fisher(*each, options)),
        summed(fisher),
    )[0]


def _interleaved_basis(rank: int, dimension: int, dtype: DTypeLike) -> Array:
    """Row `r` has every `rank`th column from `r` on, the first of them 1.1 times the others."""
    xp: Any = jnp if is_large_and_traced((rank, dimension)) else np
    rows, columns = xp.arange(rank)[:, None], xp.arange(dimension)[None]
    norms = xp.sqrt(ceil_div(dimension - rows, max(rank, 1)) - 1 + 1.1**2)
    entries = xp.where(columns == rows, (1.1 / norms).astype(dtype), (1 / norms).astype(dtype))
    return on_device(entries * (columns % max(rank, 1) == rows))


def _update(fisher: Fisher, sums: FisherSums, options: FisherOptions) -> Fisher:
    """One step of subspace iteration on the blend of the estimate with the rows' covariance."""
    basis, variances, floor = fisher[:3]
    rank, dimension = basis.shape
    forgetting = jnp.minimum(-jnp.expm1(-sums.rows / options.num_samples_history), MOST_FORGETTING)
    if options.num_minibatches_history:
        forgetting = 1 / options.num_minibatches_history
    new, old = forgetting / sums.rows, 1 - forgetting
    image = new * sums.product + old * (variances + floor)[:, None] * basis
    # Kaldi takes eigenvectors of image @ image.T, then repairs the orthogonality that this loses.
    vectors, values, _ = jnp.linalg.svd(image.T, full_matrices=False)
    values = jnp.maximum(values, old * floor)
    trace = new * sums.energy + old * (dimension * floor + variances.sum())
    floor = (trace - values.sum()) / (dimension - rank)
    least = jnp.maximum(LEAST_VARIANCE, LEAST_VARIANCE_RATIO * values.max())
    return fisher._replace(
        basis=vectors.T,
        variances=jnp.maximum(values - floor, least),
        floor=jnp.maximum(floor, least),
    )


def _updating(fisher: Fisher, options: FisherOptions) -> Bool[Array, ""]:
    due = (fisher.steps <= EAGER_STEPS) | (
        (fisher.steps - EAGER_STEPS) % options.update_period == 0
    )
    return (fisher.warm_ups < WARM_UP_PASSES) | (due & (not options.frozen))


def _usable(sums: FisherSums) -> Bool[Array, ""]:
    return (sums.rows > 0) & jnp.isfinite(sums.energy)


def _affine_sums(derivative: Array, valid: Valid, context: tuple[Array, AffineWatch]) -> tuple:
    x, watch = context
    mask = valid[..., 0]
    return derivative, (
        fisher_sums(x, mask, watch.inputs),
        fisher_sums(derivative, mask, watch.outputs),
    )


def _vector_sums(derivative: Array, valid: Valid, context: tuple[Array | None, Watch]) -> tuple:
    factor, watch = context
    rows = blocks(derivative if factor is None else derivative * factor, watch.basis.shape[1])
    return derivative, fisher_sums(rows, valid, watch)


def _matmul(left: Array, right: Array) -> Array:
    # Preconditioning subtracts nearly equal numbers, so a GPU's TF32 is too coarse.
    return jnp.matmul(left, right, precision="highest")
