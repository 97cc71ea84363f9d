"""Runs a module that takes whole sequences, such as `nnkit.LSTM`, as one node."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nnkit.functional.windows import gather
from nnkit.graph.ops import Recurrent
from nnkit.graph.run.execution import Execution
from nnkit.graph.run.grids import Value, fold, unfold
from nnkit.graph.run.layouts import Packed
from nnkit.graph.run.randomness import keyed
from nnkit.graph.run.streams import Resumable
from nnkit.graph.schedule.loops import edges
from nnkit.graph.topology import Node
from nnkit.graph.user_code import call_on_sequences
from nnkit.layers import LSTM
from nnkit.layers.component import masked


def run_recurrent(execution: Execution, node: Node, op: Recurrent) -> Value:
    layout, key = execution.layout, execution.key_for(node)
    module, grid = keyed(execution.components[op.component], key), layout.grid(node.name)
    phases, mask = grid.entries_in(op.stride), layout.mask(node.name)
    x = fold(execution.read(next(edges(node)), grid), phases)

    def call(x: Array, lengths: Array) -> Array:
        if not isinstance(module, LSTM):
            return call_on_sequences(module, x, lengths, op.by_name)
        if not isinstance(layout, Resumable):
            return module(x, lengths, key=key)[0]
        zeros = jax.tree.map(by_stream, module.initial_state(len(x), x.dtype))
        state = jax.tree.map(by_phase, layout.recall(node.name, zeros))
        y, state = module(x, lengths, state, key=key)
        layout.remember(node.name, jax.tree.map(by_stream, state))
        return y

    def by_stream(part: Array) -> Array:
        return part.reshape(len(part), layout.batch, phases, -1).transpose(1, 0, 2, 3)

    def by_phase(part: Array) -> Array:
        return part.swapaxes(0, 1).reshape(part.shape[1], len(x), -1)

    valid = layout.fold_rows(grid, phases, True if mask is None else mask)[..., 0]
    if layout.aligned:
        y = call(masked(x, valid), valid.sum(axis=1))
    elif isinstance(layout, Packed):
        sequences = layout.fold_rows(grid, phases, layout.clock(grid).sequences)[..., 0]
        y = _by_sequence(call, x, valid, sequences, layout.packed.shape[1])
    else:
        y = _by_sequence(call, x, valid, jnp.zeros(valid.shape, jnp.int32), 1)
    return Value(unfold(masked(y, valid), phases, grid.size), grid)


def _by_sequence(call: Any, x: Array, valid: Array, sequences: Array, count: int) -> Array:
    """Gives each of a row's `count` sequences a row of its own, and then puts them back."""
    (rows, steps, features), numbers = x.shape, jnp.arange(count)
    members = valid[:, None] & (sequences[:, None] == numbers[None, :, None])
    starts, lengths = members.argmax(axis=2), members.sum(axis=2).ravel()
    times = jnp.arange(steps)
    apart = gather(x, (starts[..., None] + times[None, None]).reshape(rows, -1))
    apart = masked(apart.reshape(-1, steps, features), times[None] < lengths[:, None])
    y = call(apart, lengths).reshape(rows, count * steps, -1)
    offsets = times[None] - jnp.take_along_axis(starts, sequences, axis=1)
    return gather(y, sequences * steps + offsets)
