"""Runs a schedule, one node or loop after another."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nnkit._core.xla import computed_once
from nnkit.graph.build.mixing import PADDING_ADVICE, is_training
from nnkit.graph.ops import ComponentOp, Input, Recurrent, Site, Windowed
from nnkit.graph.run.execution import Execution
from nnkit.graph.run.grids import Value
from nnkit.graph.run.randomness import keyed
from nnkit.graph.run.scans import LoopRun
from nnkit.graph.run.sequence_layers import run_recurrent
from nnkit.graph.schedule.loops import Block, edges
from nnkit.graph.topology import Node
from nnkit.layers.component import Place


def run_blocks(execution: Execution) -> dict[str, Array]:
    """The outputs' frames."""
    schedule = execution.schedule
    for block in schedule.blocks:
        run_block(execution, block)
    return {name: execution.layout.collect(execution.value(name)) for name in schedule.outputs}


def run_block(execution: Execution, block: Block) -> None:
    node, layout = execution.schedule.nodes[block.names[0]], execution.layout
    for name in block.names:
        _check_pooling(execution, execution.schedule.nodes[name])
    try:
        if node.op.timeless:
            site = Site(component=execution.components.get(node.component or ""))
            execution.vectors[node.name] = node.op.apply([], site)
            return
        if block.direction:
            values = LoopRun(execution, block).run()
        elif isinstance(node.op, Recurrent):
            values = {node.name: run_recurrent(execution, node, node.op)}
        elif isinstance(node.op, Input):
            values = {node.name: _input(execution, node.name, node.op)}
        else:
            values = {node.name: _apply(execution, node)}
    except Exception as error:
        error.add_note(f"This was in {'the loop of ' * abs(block.direction)}node {node.name!r}.")
        raise
    execution.values |= {name: layout.extended(name, value) for name, value in values.items()}


def _check_pooling(execution: Execution, node: Node) -> None:
    if not (isinstance(node.op, ComponentOp) and node.op.pools_padding):
        return
    padded = execution.layout.mask(node.name) is not None
    if padded and is_training(execution.components[node.op.component]):
        raise ValueError(
            f"Node {node.name!r} would count padding in its training statistics. "
            f"{PADDING_ADVICE} After eval() it runs as it is."
        )


def _apply(execution: Execution, node: Node) -> Value:
    layout, key = execution.layout, execution.key_for(node)
    grid, component = layout.grid(node.name), execution.components.get(node.component or "")
    mask, defined = layout.mask(node.name), execution.defined(node, grid)
    place = Place(layout.clock(grid).times, np.arange(layout.batch)[:, None])
    site = Site(-1, mask, defined, place, keyed(component, key), key)
    read = execution.window if isinstance(node.op, Windowed) else execution.read
    inputs: list[Any] = [read(edge, grid) for edge in edges(node)]
    data: Any = node.op.apply(inputs, site)
    if len(execution.schedule.topology.consumers[node.name]) > 1 and not node.op.only_moves:
        data = computed_once(data)
    return Value(data, grid)


def _input(execution: Execution, name: str, op: Input) -> Value:
    given, layout = execution.inputs[name], execution.layout
    data, grid = (layout.spread if op.per_sequence else layout.feed)(name, given)
    if jnp.issubdtype(given.dtype, jnp.integer):
        # An id that is out of range cannot raise here, so it must at least be seen.
        known = (data >= 0) & (data < op.features)
        one_hot = data == np.arange(op.features)[None, None]
        data = jnp.where(known, one_hot, jnp.nan).astype(jnp.result_type(float))
    return Value(data, grid)
