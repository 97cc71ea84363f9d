"""Runs a schedule, one block after another."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from nnkit.functional.intercept import Mask
from nnkit.functional.windows import Frames
from nnkit.graph.build.mixing import PADDING_ADVICE, is_training
from nnkit.graph.ops import ComponentOp, Input, Recurrent, Site, Windowed
from nnkit.graph.run.grids import Grid, Value
from nnkit.graph.run.layouts import Layout
from nnkit.graph.run.randomness import keyed
from nnkit.graph.run.scans import LoopRun
from nnkit.graph.run.sequence_layers import run_recurrent
from nnkit.graph.schedule.loops import Block, Edge, edges
from nnkit.graph.topology import Node
from nnkit.layers.component import Place, masked


class Execution:
    """One call's values so far.

    Args:
        kept: The nodes of loops to keep the values of, besides those that other blocks read.

    Attributes:
        vectors: The values of the timeless nodes.
        values: Those of the others.
    """

    def __init__(
        self,
        layout: Layout,
        components: Mapping[str, Any],
        inputs: Mapping[str, Array],
        key: PRNGKeyArray | None,
        custom_vjp: bool,
        kept: tuple[str, ...] = (),
    ):
        self.layout, self.schedule = layout, layout.schedule
        self.components, self.inputs, self.key = components, inputs, key
        self.custom_vjp = custom_vjp
        read = (
            e.source for block in self.schedule.blocks for e in self.schedule.outer_edges(block)
        )
        self.kept = {*kept, *self.schedule.outputs, *read}
        self.vectors: dict[str, Array] = {}
        self.values: dict[str, Value] = {}

    def run(self) -> dict[str, Array]:
        for block in self.schedule.blocks:
            self.run_block(block)
        return {name: self.layout.collect(self.value(name)) for name in self.schedule.outputs}

    def run_block(self, block: Block) -> None:
        node = self.schedule.nodes[block.names[0]]
        for name in block.names:
            self._check_pooling(self.schedule.nodes[name])
        try:
            if node.op.timeless:
                site = Site(-1, None, (), None, self.components.get(node.component or ""), None)
                self.vectors[node.name] = node.op.apply([], site)
                return
            if block.direction:
                values = LoopRun(self, block).run()
            elif isinstance(node.op, Recurrent):
                values = {node.name: run_recurrent(self, node, node.op)}
            elif isinstance(node.op, Input):
                values = {node.name: self._input(node.name, node.op)}
            else:
                values = {node.name: self._apply(node)}
        except Exception as error:
            error.add_note(
                f"This was in {'the loop of ' * abs(block.direction)}node {node.name!r}."
            )
            raise
        self.values |= {name: self.layout.extended(name, value) for name, value in values.items()}

    def value(self, name: str, grid: Grid | None = None) -> Value:
        """A timeless node's is spread over `grid`, or else over its own."""
        if name in self.values:
            return self.values[name]
        if grid is None:
            grid = self.layout.grid(name)
            grid = grid._replace(first=grid.first - self.layout.history(name))
        vector = self.vectors[name]
        return Value(jnp.broadcast_to(vector, (self.layout.batch, grid.size, len(vector))), grid)

    def read(self, edge: Edge, grid: Grid) -> Array:
        """What an edge reads at each position of its node's `grid`."""
        value, read = self.value(edge.source, grid), edge.read
        if edge.source in self.vectors:
            return value.data
        if not read.fixed:
            return value.at(grid.positions // read.period * read.period + read.shift)
        times, lengths, _ = self.layout.clock(grid)
        span = self.schedule.counted(edge.source)
        found = (read.shift >= span.first) & (read.shift < span.stop(lengths))
        positions = grid.positions[None] - times + read.shift
        shape = self.layout.batch, grid.size
        return masked(value.at(jnp.broadcast_to(positions, shape)), jnp.broadcast_to(found, shape))

    def defined(self, node: Node, grid: Grid) -> list[Mask]:
        return [
            None
            if edge.read.required or edge.read.fixed or isinstance(node.op, Windowed)
            else self.layout.within(grid, self.schedule.available(edge), edge.read.shift)
            for edge in edges(node)
        ]

    def key_for(self, node: Node) -> PRNGKeyArray | None:
        if self.key is None or node.component is None:
            return None
        return jax.random.fold_in(self.key, self.schedule.positions[node.name])

    def _check_pooling(self, node: Node) -> None:
        if not (isinstance(node.op, ComponentOp) and node.op.pools_padding):
            return
        padded = self.layout.mask(node.name) is not None
        if padded and is_training(self.components[node.op.component]):
            raise ValueError(
                f"Node {node.name!r} would count padding in its training statistics. "
                f"{PADDING_ADVICE} After eval() it runs as it is."
            )

    def _apply(self, node: Node) -> Value:
        grid, key = self.layout.grid(node.name), self.key_for(node)
        site = Site(
            -1,
            self.layout.mask(node.name),
            self.defined(node, grid),
            Place(self.layout.clock(grid).times, np.arange(self.layout.batch)[:, None]),
            keyed(self.components.get(node.component or ""), key),
            key,
        )
        read = self._frames if isinstance(node.op, Windowed) else self.read
        inputs: list[Any] = [read(edge, grid) for edge in edges(node)]
        data: Any = node.op.apply(inputs, site)
        if len(self.schedule.topology.consumers[node.name]) > 1 and not node.op.only_moves:
            data = _computed_once(data)
        return Value(data, grid)

    def _frames(self, edge: Edge, grid: Grid) -> Frames:
        window, span = edge.read, self.schedule.available(edge)
        times, lengths, _ = self.layout.clock(grid)
        data, own = self.value(edge.source)
        origins, starts = (
            grid.positions[None] - times,
            grid.positions // window.period * window.period,
        )
        first, stop = 0, own.size
        if np.isfinite(span.first):
            first = own.rank(origins + int(span.first))
        if np.isfinite(span.last).all():
            stop = own.rank(origins + span.stop(lengths))
        first, stop = jnp.maximum(first, 0), jnp.minimum(stop, own.size)
        return Frames(data, window, lambda shift: own.rank(starts + shift), first, stop)

    def _input(self, name: str, op: Input) -> Value:
        given = self.inputs[name]
        data, grid = (self.layout.spread if op.per_sequence else self.layout.feed)(name, given)
        if jnp.issubdtype(given.dtype, jnp.integer):
            # An id that is out of range cannot raise here, so it must at least be seen.
            known = (data >= 0) & (data < op.features)
            one_hot = data == np.arange(op.features)[None, None]
            data = jnp.where(known, one_hot, jnp.nan).astype(jnp.result_type(float))
        return Value(data, grid)


@jax.custom_jvp
def _computed_once(data: Array) -> Array:
    """XLA would compute it again for each reader, and a whole residual chain with it.

    It does not repeat a division. An optimisation barrier does not stop it before JAX 0.11.
    """
    return data / jnp.where(jnp.isnan(data), 2, 1).astype(data.dtype)


_computed_once.defjvp(lambda primals, tangents: (_computed_once(*primals), *tangents))
