"""What a caller tells the loop. Within a step, activations are `[features, width]`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from nnkit.functional.natural_gradient import AffineWatch
from nnkit.functional.recurrence.plan import Plan
from nnkit.functional.rows import mixed_matmul, sum_dtype

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matmul:
    """`input_kernel @ x[t] + kernel @ h + bias`, where a step supplies `h`, once.

    Attributes:
        watches: Natural gradient's backward hooks, whose inputs are `[x; h]`.
        watched_rows: The range of the result's rows that each hook is for.
        counted: The frames that the hooks count, if not all that the loop runs.
        dtype: The type of the operands. The arrays themselves are in the loop's type.
    """

    kernel: Float[Array, "out inner"]
    bias: Float[Array, " out"] | None = None
    input_kernel: Float[Array, "out outer"] | None = None
    x: Float[Array, "batch time outer"] | None = None
    watches: tuple[AffineWatch, ...] = ()
    counted: Bool[Array, "batch time 1"] | None = None
    watched_rows: tuple[tuple[int, int], ...] = field(default=(), metadata=_STATIC)
    dtype: DTypeLike | None = field(default=None, metadata=_STATIC)
    precision: lax.PrecisionLike = field(default=None, metadata=_STATIC)

    def dot(self, left: Array, right: Array) -> Array:
        return mixed_matmul(left, right, self.dtype, self.precision, sum_dtype(self.kernel.dtype))

    def operand(self, x: Array | None, h: Array, axis: int, alignment: int = 1) -> Array:
        """`[x; h; 1]` along `axis`, the 1 being the bias's input."""
        parts, shape = [h] if x is None else [x, h], list(h.shape)
        shape[axis] = self.operand_width(alignment) - sum(part.shape[axis] for part in parts)
        ones = [] if self.bias is None else [jnp.ones_like(h, shape=shape)]
        return jnp.concatenate(parts + ones, axis)

    def operand_width(self, alignment: int) -> int:
        width = self.kernel.shape[1] + (0 if self.x is None else self.x.shape[-1])
        return width if self.bias is None else (width // alignment + 1) * alignment


class StepContext(NamedTuple):
    """One step's view of the loop.

    Attributes:
        frames: This step's frame of each sequence given to the loop; zero on padding.
        time: With `Plan.packed`, each column's own.
        valid: False for the columns that are on padding; `None` if none is.
        multiply: Gives the product with this index, for this `h`.
        barrier: An optimisation barrier, if the loop is unrolled, for the state that a step uses
            other than in a product. See `xla.step_barrier`.
    """

    frames: Any
    time: Int[Array, "..."]
    valid: Bool[Array, " width"] | None
    multiply: Callable[[int, Float[Array, "inner width"]], Float[Array, "out width"]]
    barrier: Callable[[Any], Any] = lambda state: state


class Recurrence(NamedTuple):
    """All that is static about a loop.

    Attributes:
        step: From `(constants, state, context)` to the next state and a list of outputs. It closes
            over no array, and keeps the state itself wherever `context.valid` is false.
        out_features: The width of each output.
        dtype: The type of the outputs, the state and the products.
        remat: Recompute the products in the backward pass instead of storing them.
        custom_vjp: If false, the loop is a plain scan, which JAX can differentiate in any way.
    """

    step: Callable[[Any, Any, StepContext], tuple[Any, list[Array]]]
    plan: Plan
    out_features: tuple[int, ...]
    dtype: DTypeLike
    remat: bool = False
    custom_vjp: bool = True
