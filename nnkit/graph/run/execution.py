"""The values of the nodes that a call has computed so far, and how other nodes read them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from nnkit.functional.rows import Mask
from nnkit.functional.windows import Frames
from nnkit.graph.ops import Windowed
from nnkit.graph.run.grids import Grid, Value
from nnkit.graph.run.layouts import Layout
from nnkit.graph.schedule.loops import Edge, edges
from nnkit.graph.topology import Node
from nnkit.layers.component import masked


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
        read = (edge for block in self.schedule.blocks for edge in self.schedule.outer_edges(block))
        self.kept = {*kept, *self.schedule.outputs, *(edge.source for edge in read)}
        self.vectors: dict[str, Array] = {}
        self.values: dict[str, Value] = {}

    def value(self, name: str, grid: Grid | None = None) -> Value:
        """A timeless node's is spread over `grid`, or else over its own."""
        if name in self.values:
            return self.values[name]
        vector, grid = self.vectors[name], grid or self.layout.readable_grid(name)
        return Value(jnp.broadcast_to(vector, (self.layout.batch, grid.size, len(vector))), grid)

    def read(self, edge: Edge, grid: Grid) -> Array:
        """What an edge reads at each position of its node's `grid`."""
        value, read = self.value(edge.source, grid), edge.read
        if edge.source in self.vectors:
            return value.data
        if not read.fixed:
            return value.at(grid.rounded(read.period) + read.shift)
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

    def window(self, edge: Edge, grid: Grid) -> Frames:
        """The frames around each position of `grid`, for a node that reads several."""
        window, span = edge.read, self.schedule.available(edge)
        times, lengths, _ = self.layout.clock(grid)
        data, own = self.value(edge.source)
        origins, starts = grid.positions[None] - times, grid.rounded(window.period)
        first, stop = 0, own.size
        if np.isfinite(span.first):
            first = own.rank(origins + int(span.first))
        if np.isfinite(span.last).all():
            stop = own.rank(origins + span.stop(lengths))
        first, stop = jnp.maximum(first, 0), jnp.minimum(stop, own.size)
        return Frames(data, window, lambda shift: own.rank(starts + shift), first, stop)
