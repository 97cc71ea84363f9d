"""Kaldi's online natural gradient (Povey, Zhang and Khudanpur, 2015; arXiv:1410.7455).

The rows of a minibatch, X, have a running covariance estimate F = R' diag(d) R + rho I, where R has
a few orthonormal rows. Kaldi multiplies X by a smoothed inverse of F, and restores its Frobenius
norm. That map is linear, so nnkit applies it to the summed gradient instead. All it needs from the
rows is `FisherSums`, which add up over time steps, mapped axes and shared uses of a weight.
Backward hooks gather them: the `watch_*` functions, whose state is a `Watch`.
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
from nnkit.functional.rows import Mask, Valid, sum_dtype, valid_rows
from nnkit.functional.windows import Frames, Sequences, spliced_affine

WARM_UP_PASSES = 3
EAGER_STEPS = 10
MAX_FORGETTING = 0.9
MIN_VARIANCE = 1e-10
MIN_VARIANCE_RATIO = 5e-4


@dataclass(frozen=True)
class FisherOptions:
    """The settings of Kaldi's online natural gradient, for one side of a weight matrix.

    Attributes:
        rank: The number of directions that the estimate keeps. It is lowered to one less than the
            dimension if need be.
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
    """A running low-rank estimate of the covariance of a layer's inputs or output derivatives.

    It is `basis.T @ diag(variances) @ basis + floor * I`: one factor of the Fisher matrix.

    Attributes:
        basis: Orthonormal rows, `[rank, dimension]`; R in Povey et al. (2015).
        variances: The variance along each of them beyond `floor`, `[rank]`; d in the paper.
        floor: The variance in every other direction; rho in the paper.
        warm_ups: The passes over the first minibatch so far. The estimate is ready at 3.
        steps: The minibatches since then.
    """

    basis: Float[Array, "rank dimension"]
    variances: Float[Array, " rank"]
    floor: Float[Array, ""]
    warm_ups: Int[Array, ""]
    steps: Int[Array, ""]


class FisherSums(NamedTuple):
    """The statistics that natural gradient needs from a minibatch's valid rows, X.

    Those of several sets of rows add up.

    Attributes:
        rows: The number of rows.
        energy: The sum of the squares of X.
        basis_energy: The sum of the squares of X along each row of the estimate's basis, `[rank]`.
        product: `basis @ X.T @ X`, `[rank, dimension]`, if the estimate is due an update; otherwise
            zeros.
    """

    rows: Float[Array, ""]
    energy: Float[Array, ""]
    basis_energy: Float[Array, " rank"]
    product: Float[Array, "rank dimension"]


class Watch(NamedTuple):
    """The state of a backward hook that gathers `FisherSums`. `watch` makes one.

    Attributes:
        sink: The statistics accumulator: zeros. Differentiate with respect to it too, and its
            gradient is the sums.
        basis: The estimate's basis, `[rank, dimension]`.
        updating: Whether the estimate is due an update, which needs `FisherSums.product`.
    """

    sink: FisherSums
    basis: Float[Array, "rank dimension"]
    updating: Bool[Array, ""]


class AffineWatch(NamedTuple):
    """The states of the two backward hooks that natural gradient puts on an affine map.

    Attributes:
        inputs: For the map's inputs, with a 1 appended if it has a bias.
        outputs: For the derivatives of its outputs.
    """

    inputs: Watch
    outputs: Watch


def init_fisher(dimension: int, options: FisherOptions, dtype: DTypeLike = jnp.float32) -> Fisher:
    """Makes the estimate that Kaldi's natural gradient starts from.

    Args:
        dimension: The width of the rows, with one more if a 1 is appended for a bias.
        options: The settings, of which this uses the rank.
        dtype: The type of the weights. The estimate is at least float32.

    Returns:
        An estimate that has not been warmed up.
    """
    dtype = sum_dtype(jnp.result_type(dtype))
    check_size("dimension", dimension)
    rank = min(options.rank, dimension - 1)
    variances, floor = (filled(shape, MIN_VARIANCE, dtype) for shape in (rank, ()))
    warm_ups, steps = (filled((), 0, jnp.int32) for _ in range(2))
    return Fisher(_interleaved_basis(rank, dimension, dtype), variances, floor, warm_ups, steps)


def watch(fisher: Fisher, options: FisherOptions) -> Watch:
    """Prepares a backward hook that gathers one minibatch's statistics for an estimate.

    Args:
        fisher: The current estimate.
        options: The settings that the estimate was made with.

    Returns:
        The hook's state, for `watch_affine`, `watch_vector` or `fisher_sums`.
    """
    zeros = partial(jnp.zeros, dtype=fisher.basis.dtype)
    sink = FisherSums(zeros(()), zeros(()), zeros(len(fisher.basis)), zeros(fisher.basis.shape))
    return Watch(sink, fisher.basis, _updating(fisher, options))


def fisher_sums(rows: Float[Array, "*rows width"], mask: Mask, watch: Watch) -> FisherSums:
    """Takes natural gradient's statistics directly, from rows that are at hand.

    Args:
        rows: `[..., width]`. If they are one short of the estimate's dimension, a 1 is appended to
            each.
        mask: True on the rows that are not padding, `[...]`; `None` if none is.
        watch: From `watch`. Its accumulator is not used.

    Returns:
        The sums over the valid rows.
    """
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
    """Puts a backward hook on an affine map's outputs, to gather natural gradient's statistics.

    The sums of `x`, and of the derivative of `y`, come out as the gradients of `watch.inputs.sink`
    and `watch.outputs.sink`.

    Args:
        x: The map's inputs, `[..., in_features]`.
        y: Its outputs, `[..., out_features]`.
        mask: True on the rows that are not padding, `[...]`; `None` if none is.
        watch: The hooks' states, each from `watch`.

    Returns:
        The values of `y`, with zeros on padding. Use them in its place.
    """
    return backward_hook(_affine_sums, y, mask, (watch.inputs.sink, watch.outputs.sink), (x, watch))


def watch_spliced(
    offsets: Sequence[int], frames: Frames, y: Sequences, mask: Mask, watch: AffineWatch
) -> Sequences:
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
    """Puts a backward hook on the outputs of a per-element offset or scale, for natural gradient.

    The sums are of the vector's gradient from each row, or from each block of a row that is as wide
    as the estimate. They come out as the gradient of `watch.sink`.

    Args:
        y: The outputs, `[..., width]`.
        mask: True on the rows that are not padding, `[...]`; `None` if none is.
        watch: The hook's state, from `watch`.
        factor: For a scale, the inputs that it multiplies, shaped like `y`; `None` for an offset.

    Returns:
        The values of `y`, with zeros on padding. Use them in its place.
    """
    return backward_hook(_vector_sums, y, mask, watch.sink, (factor, watch))


def precondition(
    gradient: Float[Array, "n dimension"], fisher: Fisher, sums: FisherSums, options: FisherOptions
) -> Float[Array, "n dimension"]:
    """Multiplies a gradient by the smoothed inverse of an estimate, as Kaldi does.

    It is then scaled by the factor that would restore the Frobenius norm of the minibatch's rows.

    Args:
        gradient: `[n, dimension]`. Each row is a linear combination of the rows that `sums` is of,
            as in a weight matrix's gradient.
        fisher: The current estimate.
        sums: The minibatch's statistics, taken with this estimate's basis.
        options: The settings that the estimate was made with.

    Returns:
        The preconditioned gradient, with the same shape and type.
    """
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
    """Says whether an estimate needs another pass over its first minibatch before it is used.

    Args:
        fisher: The current estimate.
        sums: The minibatch's statistics, taken with this estimate's basis.

    Returns:
        A boolean scalar. If it is true, call `advance_fisher` and take the same rows' sums again.
    """
    return (fisher.warm_ups < WARM_UP_PASSES) & _usable(sums)


def advance_fisher(fisher: Fisher, sums: FisherSums, options: FisherOptions) -> Fisher:
    """Moves an estimate on by one warm-up pass or one minibatch, and updates it if that is due.

    Args:
        fisher: The current estimate.
        sums: The minibatch's statistics, taken with this estimate's basis.
        options: The settings that the estimate was made with.

    Returns:
        The new estimate. It is unchanged if there were no rows, or they were not finite.
    """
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
    columns, step = xp.arange(dimension)[None], max(rank, 1)
    norms = xp.sqrt(ceil_div(dimension - columns % step, step) - 1 + 1.1**2)
    entries = (xp.where(columns < rank, 1.1, 1) / norms).astype(dtype)
    return on_device(xp.where(columns % step == xp.arange(rank)[:, None], entries, 0))


def _update(fisher: Fisher, sums: FisherSums, options: FisherOptions) -> Fisher:
    """One step of subspace iteration on the blend of the estimate with the rows' covariance."""
    basis, variances, floor = fisher[:3]
    rank, dimension = basis.shape
    forgetting = jnp.minimum(-jnp.expm1(-sums.rows / options.num_samples_history), MAX_FORGETTING)
    if options.num_minibatches_history:
        forgetting = 1 / options.num_minibatches_history
    new, old = forgetting / sums.rows, 1 - forgetting
    image = new * sums.product + old * (variances + floor)[:, None] * basis
    # Kaldi takes eigenvectors of image @ image.T, then repairs the orthogonality that this loses.
    vectors, values, _ = jnp.linalg.svd(image.T, full_matrices=False)
    values = jnp.maximum(values, old * floor)
    trace = new * sums.energy + old * (dimension * floor + variances.sum())
    floor = (trace - values.sum()) / (dimension - rank)
    least = jnp.maximum(MIN_VARIANCE, MIN_VARIANCE_RATIO * values.max())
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
