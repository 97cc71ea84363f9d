"""Work on only some of a fixed number of items, with fixed shapes."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from nnkit._core.sizes import ceil_div, round_up

Tree = TypeVar("Tree")


def visit(
    wanted: Bool[Array, " items"],
    group: int,
    step: Callable[[Int[Array, " group"], Tree], Tree],
    carry: Tree,
) -> Tree:
    """Calls `step` on the wanted items' indices, a group at a time.

    An index past the end fills the last group.
    """
    (order,) = jnp.nonzero(wanted, size=round_up(wanted.size, group), fill_value=wanted.size)
    groups = order.reshape(-1, group)
    steps = ceil_div(wanted.sum(), group)
    return lax.fori_loop(0, steps, lambda index, carry: step(groups[index], carry), carry)
