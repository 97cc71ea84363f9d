"""The LSTM's weights, state and equations, written once for every loop that runs them.

Inside this module activations are `[features, batch]`, so that each gate is a contiguous block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import GetAttrKey, SequenceKey
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from nnkit._core.checks import check_range
from nnkit._core.xla import keep_flat, on_accelerator, one_pass_tanh
from nnkit.functional.activations import clip_straight_through
from nnkit.functional.clipping import clip_elements
from nnkit.functional.natural_gradient import AffineWatch
from nnkit.functional.rows import mixed_matmul, sum_dtype

LAYER_NORM_EPSILON = 1e-5


class LSTMWeights(NamedTuple):
    """The weights of one direction of one LSTM layer.

    Matrices are `[out, in]`. Gates are stacked as input, forget, candidate, output, and peepholes
    as input, forget, output. A weight that is `None` turns its feature off.

    Attributes:
        input_kernel: From the frame to the gates, `[4 * hidden_features, in_features]`.
        recurrent_kernel: From the previous output to the gates,
            `[4 * hidden_features, out_features]`.
        bias: Added to the gates, after layer norm if there is any, `[4 * hidden_features]`.
        recurrent_bias: The second gate bias of PyTorch and cuDNN; it adds to `bias`.
        peepholes: From the cell to the three sigmoid gates, `[3, hidden_features]`.
        projection: From the gated cell to the output, `[out_features, hidden_features]`.
        norm_scales: Layer norm's gains, `[5, hidden_features]`: one row per gate, then the cell's.
        norm_offset: Layer norm's offset for the cell, `[hidden_features]`.
    """

    input_kernel: Float[Array, "gates features"]
    recurrent_kernel: Float[Array, "gates output"]
    bias: Float[Array, " gates"] | None = None
    recurrent_bias: Float[Array, " gates"] | None = None
    peepholes: Float[Array, "3 hidden"] | None = None
    projection: Float[Array, "output hidden"] | None = None
    norm_scales: Float[Array, "5 hidden"] | None = None
    norm_offset: Float[Array, " hidden"] | None = None

    @property
    def in_features(self) -> int:
        """The width of an input frame."""
        return self.input_kernel.shape[-1]

    @property
    def hidden_features(self) -> int:
        """The width of the cell."""
        return self.input_kernel.shape[-2] // 4

    @property
    def out_features(self) -> int:
        """The width of the output, which is the projection's if there is one."""
        return self.recurrent_kernel.shape[-1]

    @property
    def total_bias(self) -> Float[Array, " gates"] | None:
        """The sum of the gates' two biases, or `None` if there is neither."""
        if self.bias is None or self.recurrent_bias is None:
            return self.recurrent_bias if self.bias is None else self.bias
        return self.bias + self.recurrent_bias


class LSTMState(NamedTuple):
    """What an LSTM carries from one frame to the next.

    Each part is `[batch, width]` for one direction, and `[layers * directions, batch, width]` for a
    stack, whose rows go by layer with the forward direction first.

    Attributes:
        h: The last output, after any projection.
        c: The cell.
    """

    h: Float[Array, "*cells batch output"]
    c: Float[Array, "*cells batch hidden"]


def _keyed_fields(state: LSTMState) -> tuple[list, None]:
    # `nnx.tabulate` turns arrays into this markup, then indexes a tuple within a tuple by its keys.
    # Anywhere else the keys are the fields' names, which model files and checkpoints hold.
    tabulated = isinstance(state.h, str) and state.h.startswith("[dim]")
    keys = map(SequenceKey, range(2)) if tabulated else map(GetAttrKey, state._fields)
    return [*zip(keys, state, strict=True)], None


jax.tree_util.register_pytree_with_keys(
    LSTMState, _keyed_fields, lambda _, parts: LSTMState(*parts), lambda state: (state, None)
)


@dataclass(frozen=True, kw_only=True)
class LSTMOptions:
    """The settings that are not weights. Hashable, so it can be a static argument.

    Attributes:
        cell_clip: Bounds the cell to this magnitude. Gradients pass straight through.
        diff_clip: Bounds each derivative of the four gates' sums at every step, like nnet1's
            `<DiffClip>`.
        cell_diff_clip: Bounds each derivative of the cell, like nnet1's `<CellDiffClip>`.
        zoneout: The chance that a unit of `h` or `c` keeps its previous value. Without a key,
            the old and new values are mixed in that proportion.
        dtype: The type of matrix products' operands and of the outputs; by default that of the
            inputs and weights. Sums and the state are at least float32.
        precision: The precision of matrix products, as in `jax.lax.dot`.
        remat: Recompute the gates in the backward pass instead of storing them.
        custom_vjp: Use the tuned loop. It has first-order reverse-mode derivatives only, so turn
            this off for `jax.jvp`, `jax.hessian` or gradients of gradients.
    """

    cell_clip: float | None = None
    diff_clip: float | None = None
    cell_diff_clip: float | None = None
    zoneout: float = 0.0
    dtype: DTypeLike | None = None
    precision: lax.PrecisionLike = None
    remat: bool = False
    custom_vjp: bool = True

    def __post_init__(self) -> None:
        for name in ("cell_clip", "diff_clip", "cell_diff_clip"):
            if (bound := getattr(self, name)) is not None and not bound > 0:
                raise ValueError(f"{name} is {bound}, expected a positive number or None.")
        check_range("zoneout", self.zoneout, 0, 1, below=True)
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.floating):
            raise ValueError(f"dtype is {self.dtype}, expected a floating-point type or None.")

    @property
    def sum_dtype(self) -> jnp.dtype:
        """The type of sums, activations and the state."""
        return sum_dtype(jnp.float32 if self.dtype is None else self.dtype)

    def matmul(self, left: Array, right: Array) -> Array:
        """Multiplies two matrices with these options' type and precision.

        Args:
            left: `[rows, inner]`.
            right: `[inner, columns]`.

        Returns:
            Their product, in `sum_dtype`.
        """
        return mixed_matmul(left, right, self.dtype, self.precision, self.sum_dtype)


class CellWatch(NamedTuple):
    """Natural gradient's backward hooks for a cell's two affine maps.

    The gates' is `[input_kernel recurrent_kernel bias]`; with layer norm, it has no bias.
    """

    gates: AffineWatch
    projection: AffineWatch | None


class CellVectors(NamedTuple):
    """The elementwise weights, repeated for each sequence and flattened like the activations."""

    bias: list[Float[Array, " units"]] | None
    peepholes: list[Float[Array, " units"]] | None
    norm_scales: list[Float[Array, " units"]] | None
    norm_offset: list[Float[Array, " units"]] | None

    @classmethod
    def of(cls, weights: LSTMWeights, batch: int, options: LSTMOptions) -> "CellVectors":
        def spread(weight: Array) -> list[Array]:
            rows = weight.astype(options.sum_dtype).reshape(-1, weights.hidden_features)
            shape = (-1, batch) if on_accelerator() else (-1,)
            return [jnp.repeat(row, batch).reshape(shape) for row in rows]

        vectors = (weights.total_bias, weights.peepholes, weights.norm_scales, weights.norm_offset)
        return cls(*(None if vector is None else spread(vector) for vector in vectors))


ActivationHook = Callable[[str, Callable[[Array], Array], Array], Array]
"""Called as `hook(name, function, value)` wherever the cell would call `function(value)`."""


def no_hook(name: str, function: Callable[[Array], Array], value: Array) -> Array:
    return function(value)


def activate(
    vectors: CellVectors,
    products: Sequence[Float[Array, "hidden batch"]],
    cell: Float[Array, "hidden batch"],
    options: LSTMOptions,
    hook: ActivationHook = no_hook,
) -> tuple[Float[Array, "hidden batch"], Float[Array, "hidden batch"]]:
    """`gated`, laid out for speed."""
    shape = cell.shape
    if on_accelerator():
        return gated(vectors, products, cell, options, hook)
    # Layer norm broadcasts along the rows, and so needs them.
    layout = (cell.size,) if vectors.norm_scales is None else shape
    vectors, products, cell = jax.tree.map(
        lambda part: part.reshape(layout), (vectors, products, cell)
    )
    products, cell = keep_flat((products, cell))
    hidden, cell = keep_flat(gated(vectors, products, cell, options, hook))
    return hidden.reshape(shape), cell.reshape(shape)


def gated(
    vectors: CellVectors,
    products: Sequence[Array],
    cell: Array,
    options: LSTMOptions,
    hook: ActivationHook,
) -> tuple[Array, Array]:
    """Turns the four gates' matrix products and the old cell into the gated output and new cell."""

    def gate(index: int, peephole: int | None, cell: Array) -> Array:
        if options.diff_clip is None:
            return summed(vectors, products[index], index, peephole, cell)
        if peephole != 2 or vectors.peepholes is None:
            total = summed(vectors, products[index], index, peephole, cell)
            return clip_elements(total, options.diff_clip)
        # In Kaldi, the output gate's derivative reaches the cell before it is clipped.
        fixed_vectors, fixed_product, fixed_cell = lax.stop_gradient((vectors, products[3], cell))
        total = clip_elements(summed(vectors, products[3], 3, 2, fixed_cell), options.diff_clip)
        through_cell = summed(fixed_vectors, fixed_product, 3, 2, cell)
        return total + (through_cell - lax.stop_gradient(through_cell))

    def summed(
        vectors: CellVectors, total: Array, index: int, peephole: int | None, cell: Array
    ) -> Array:
        if vectors.peepholes is not None and peephole is not None:
            total += vectors.peepholes[peephole] * cell
        if vectors.norm_scales is not None:
            total = _standardise(total) * vectors.norm_scales[index]
        if vectors.bias is not None:
            total += vectors.bias[index]
        return total

    input_gate = hook("input_gate", _sigmoid, gate(0, 0, cell))
    forget_gate = hook("forget_gate", _sigmoid, gate(1, 1, cell))
    candidate = hook("candidate", one_pass_tanh, gate(2, None, cell))
    cell = forget_gate * cell + input_gate * candidate
    if options.cell_clip is not None:
        cell = clip_straight_through(cell, options.cell_clip)
    cell = clip_elements(hook("cell", _identity, cell), options.cell_diff_clip)
    output_gate = hook("output_gate", _sigmoid, gate(3, 2, cell))

    exposed = cell
    if vectors.norm_scales is not None:
        exposed = _standardise(cell) * vectors.norm_scales[4]
    if vectors.norm_offset is not None:
        exposed += vectors.norm_offset[0]
    return hook("hidden", _identity, output_gate * hook("cell_tanh", one_pass_tanh, exposed)), cell


class StepMasks(NamedTuple):
    """What decides, at one step, which units keep their old value.

    Attributes:
        valid: False for the sequences that are on padding; `None` if none is.
        zoned_out: True for the units of `h`, then `c`, that zoneout holds; `None` at inference.
    """

    valid: Bool[Array, " batch"] | None = None
    zoned_out: Bool[Array, "units batch"] | None = None


def draw_zoneout(
    key: PRNGKeyArray | None, time: Array | int, units: int, batch: int, options: LSTMOptions
) -> Bool[Array, "units batch"] | None:
    """Zoneout's choice for one frame. Key and time alone decide it, so it can be redrawn."""
    if key is None or not options.zoneout:
        return None
    chance = jnp.float32(options.zoneout)
    return jax.random.bernoulli(jax.random.fold_in(key, time), chance, (units, batch))


def _next_state(
    old: LSTMState, new: LSTMState, masks: StepMasks, options: LSTMOptions
) -> LSTMState:
    """Chooses the state to carry on: the old one on padding and wherever zoneout says so."""
    if masks.zoned_out is not None:
        held = LSTMState(*jnp.split(masks.zoned_out, [len(old.h)]))
        new = jax.tree.map(jnp.where, held, old, new)
    elif options.zoneout:
        new = jax.tree.map(lambda old, new: new + options.zoneout * (old - new), old, new)
    if masks.valid is None:
        return new
    valid = masks.valid[None]
    return jax.tree.map(lambda old, new: jnp.where(valid, new, old), old, new)


def advance(
    vectors: CellVectors,
    project: Callable[[Float[Array, "hidden batch"]], Float[Array, "output batch"]] | None,
    products: Float[Array, "gates batch"],
    state: LSTMState,
    masks: StepMasks,
    options: LSTMOptions,
    hook: ActivationHook = no_hook,
) -> LSTMState:
    """Everything in a step that follows the gates' matrix products."""
    hidden, cell = activate(vectors, jnp.split(products, 4), state.c, options, hook)
    output = hook("output", _identity, hidden if project is None else project(hidden))
    return _next_state(state, LSTMState(output, cell), masks, options)


def transposed(state: LSTMState) -> LSTMState:
    """Converts between the callers' `[batch, width]` and this module's `[width, batch]`."""
    return LSTMState(state.h.T, state.c.T)


def _identity(value: Array) -> Array:
    return value


def _sigmoid(value: Array) -> Array:
    # Faster on a CPU than the exponential, and within 1e-7 of it.
    return 0.5 * one_pass_tanh(0.5 * value) + 0.5


def _standardise(value: Float[Array, "hidden batch"]) -> Float[Array, "hidden batch"]:
    centred = value - value.mean(axis=0, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axis=0, keepdims=True) + LAYER_NORM_EPSILON)
