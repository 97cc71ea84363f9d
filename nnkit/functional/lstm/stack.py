"""Checking a call's arguments, and wiring directions and layers into a stack."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import reduce
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit._core.checks import check_range
from nnkit._core.sharding import vary_like
from nnkit.functional.activations import inverted_dropout
from nnkit.functional.lstm.cell import CellWatch, LSTMOptions, LSTMState, LSTMWeights
from nnkit.functional.lstm.weights import LSTMSpec, LSTMStack, Merge


class Direction(NamedTuple):
    """One direction of one layer, with all that it needs to run.

    Attributes:
        row: Its row of the stack's state.
    """

    row: int
    reverse: bool
    weights: LSTMWeights
    x: Array
    state: LSTMState
    key: PRNGKeyArray | None
    watch: CellWatch | None


def run_stack(
    run: Callable[[Direction], tuple[Array, LSTMState]],
    stack: LSTMStack,
    x: Float[Array, "batch *time features"],
    state: LSTMState | None,
    merge: Merge,
    dropout: float,
    key: PRNGKeyArray | None,
    options: LSTMOptions,
    watches: Sequence[CellWatch] | None = None,
    together: bool = False,
) -> tuple[Float[Array, "batch *time output"], LSTMState]:
    """Feeds each layer's merged directions to the next, through dropout if there is a key.

    With `together`, a layer's two directions are one call of `run`, under `vmap`.
    """
    if state is None:
        state = zero_state(LSTMSpec.of(stack, merge), len(x), options)
    x, h, c = (array.astype(options.sum_dtype) for array in (x, *state))
    stack, h, c, watches = vary_like(x, (stack, h, c, watches))
    states = []
    for layer, cells in enumerate(stack):
        if layer and dropout and key is not None:
            x = inverted_dropout(x, dropout, jax.random.fold_in(key, 2 * layer))
        directions = []
        for index, weights in enumerate(cells):
            row = len(states) + index
            zoneout_key = None if key is None else jax.random.fold_in(key, 2 * row + 1)
            first = LSTMState(h[row], c[row])
            watch = None if watches is None else watches[row]
            directions.append(Direction(row, index == 1, weights, x, first, zoneout_key, watch))
        paired = together and len(directions) == 2
        results = _run_pair(run, *directions) if paired else map(run, directions)
        outputs, lasts = zip(*results, strict=True)
        states += lasts
        x = jnp.concatenate(outputs, axis=-1) if merge == "concat" else reduce(jnp.add, outputs)
    return x.astype(options.dtype), jax.tree.map(lambda *rows: jnp.stack(rows), *states)


def _run_pair(
    run: Callable[[Direction], tuple[Array, LSTMState]], forward: Direction, backward: Direction
) -> list[tuple[Array, LSTMState]]:
    own = (each._replace(x=None) for each in (forward, backward))
    pair = jax.tree.map(lambda *parts: jnp.stack(parts), *own)
    results = jax.vmap(lambda each: run(each._replace(x=forward.x)))(pair)
    return [jax.tree.map(itemgetter(index), results) for index in range(2)]


def zero_state(spec: LSTMSpec, batch: int, options: LSTMOptions) -> LSTMState:
    return LSTMState(*(jnp.zeros(shape, options.sum_dtype) for shape in state_shapes(spec, batch)))


def state_shapes(spec: LSTMSpec, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (spec.cells, batch, spec.state_features), (spec.cells, batch, spec.hidden_features)


def with_dtype(options: LSTMOptions, stack: LSTMStack, x: ArrayLike | DTypeLike) -> LSTMOptions:
    """Fills in the default compute type, which is that of the inputs and weights."""
    if options.dtype is not None:
        return dataclasses.replace(options, dtype=jnp.result_type(options.dtype))
    return dataclasses.replace(options, dtype=jnp.result_type(float, x, *jax.tree.leaves(stack)))


def check_inputs(
    spec: LSTMSpec, x: Array, axes: tuple[str, ...], state: LSTMState | None, stacked: bool = True
) -> None:
    """Checks `x`, whose leading axes are `axes`, and `state`, which may lack the stack's axis."""
    if x.ndim != len(axes) + 1 or x.shape[-1] != spec.in_features:
        expected = ", ".join([*axes, str(spec.in_features)])
        raise ValueError(f"x has shape {x.shape}, expected ({expected}).")
    if state is None:
        return
    check_state_type(state)
    for name, part, shape in zip("hc", state, state_shapes(spec, len(x)), strict=True):
        expected = shape if stacked else shape[1:]
        if jnp.shape(part) != expected:
            meaning = "layers * directions, batch, width" if stacked else "batch, width"
            raise ValueError(
                f"state.{name} has shape {jnp.shape(part)}, expected {expected}: ({meaning})."
            )


def check_state_type(state: LSTMState) -> None:
    if not isinstance(state, LSTMState):
        raise ValueError(
            f"state is a {type(state).__name__}, expected nnkit.LSTMState(h=..., c=...), as a "
            "call returns it. Libraries disagree on the order of a plain pair."
        )


def check_dropout(dropout: float) -> None:
    check_range("dropout", dropout, 0, 1, below=True)
