"""Runs one loop of a network as one scan.

With a stride, only frames of the same phase (time modulo the stride) depend on each other. So the
phases run side by side, as more rows of the batch.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.modules import Snapshot, modules_of_type
from nnkit._core.sharding import vary_together
from nnkit._core.sizes import ceil_div
from nnkit.functional.recurrence import Matmul, Recurrence, StepContext, plan_loop, recur
from nnkit.functional.rows import sum_dtype
from nnkit.functional.windows import Window
from nnkit.graph.ops import Site
from nnkit.graph.run.execution import Execution
from nnkit.graph.run.grids import Value, fold, unfold
from nnkit.graph.run.matmuls import AffineGroup, find_groups, matmul_of
from nnkit.graph.run.randomness import keyed
from nnkit.graph.run.streams import Resumable
from nnkit.graph.schedule.loops import Block, Edge, edges
from nnkit.graph.topology import Node
from nnkit.layers.component import Place
from nnkit.layers.rules import ClipCounter


class _Constants(NamedTuple):
    weights: Any
    vectors: dict[str, Array]
    keys: dict[str, PRNGKeyArray | None]


class _Frames(NamedTuple):
    values: dict[str, Array]
    masks: list[Array]
    times: Array


class _State(NamedTuple):
    """Each delayed node's last values, oldest first, and the components' batch statistics."""

    rings: dict[str, Array]
    statistics: Any


class LoopRun:
    """Gathers what a loop needs from an execution, and runs it."""

    def __init__(self, execution: Execution, block: Block):
        self.execution, self.block = execution, block
        self.schedule, self.layout = execution.schedule, execution.layout
        self.widths = self.schedule.topology.widths
        self.grid = self.layout.grid(block.names[0])
        self.phases = self.grid.entries_in(block.stride)
        steps = ceil_div(self.grid.size, self.phases)
        self.fold_rows = partial(self.layout.fold_rows, self.grid, self.phases)
        self.plan = plan_loop(self.layout.batch * self.phases, steps, remat=False)
        self.depths: dict[str, int] = {}
        for source, _, _, read in self.schedule.delayed_edges(block):
            self.depths[source] = max(self.depths.get(source, 0), abs(read.shift) // block.stride)
        self.outputs = [name for name in block.names if name in execution.kept]
        self.groups = find_groups(self.schedule, block, execution.components)
        self.group_of = {name: n for n, group in enumerate(self.groups) for name in group.names}
        self.nodes, self.outer = self._live_nodes()
        self.plain = [node for node in self.nodes if node.name not in self.group_of]
        self.modules = {
            node.component: execution.components[node.component]
            for node in self.plain
            if node.component
        }
        self.graph, self.statistics, self.weights = nnx.split(self.modules, nnx.BatchStat, ...)
        self.dtype = self._dtype()
        masks = {
            node.name: [self.layout.mask(node.name), *execution.defined(node, self.grid)]
            for node in self.plain
        }
        # Most nodes have the same mask, which a step is given once.
        self.masks = {id(m): m for each in masks.values() for m in each if m is not None}
        numbers = {key: number for number, key in enumerate(self.masks)}
        self.mask_numbers = {name: [numbers.get(id(m)) for m in masks[name]] for name in masks}

    def run(self) -> dict[str, Value]:
        execution, plan, size = self.execution, self.plan, self.grid.size
        vectors = {
            name: jnp.broadcast_to(vector[:, None], (len(vector), plan.width)).astype(self.dtype)
            for name in self.outer
            if (vector := execution.vectors.get(name)) is not None
        }
        keys = {node.name: execution.key_for(node) for node in self.plain}
        frames = _Frames(
            {name: self._outer_frames([name]) for name in self.outer if name not in vectors},
            [self.fold_rows(mask) for mask in self.masks.values()],
            self.fold_rows(self.layout.clock(self.grid).times),
        )
        # The tuned loop stops at each shard's own longest sequence.
        counters = modules_of_type(self.modules, ClipCounter).values()
        in_lockstep = any(each.repair_axes() for each in counters)
        recurrence = Recurrence(
            self._step,
            plan,
            tuple(self.widths[name] for name in self.outputs),
            self.dtype,
            custom_vjp=execution.custom_vjp and not in_lockstep,
        )
        matmuls = [self._matmul(group) for group in self.groups]
        first = _State({name: self._first_ring(name) for name in self.depths}, self.statistics)
        matmuls, constants, frames, first = vary_together(
            (matmuls, _Constants(self.weights, vectors, keys), frames, first)
        )
        steps, reverse = self._steps(), self.block.direction < 0
        ys, state = recur(recurrence, matmuls, constants, frames, first, steps, reverse=reverse)
        nnx.update(self.modules, lax.stop_gradient(state.statistics))
        if isinstance(self.layout, Resumable):
            for name, ring in state.rings.items():
                by_phase = ring[..., : plan.batch].reshape(*ring.shape[:2], -1, self.phases)
                self.layout.remember(name, by_phase.transpose(2, 0, 3, 1))
        return {
            name: Value(unfold(y, self.phases, size), self.grid)
            for name, y in zip(self.outputs, ys, strict=True)
        }

    def _step(
        self, constants: _Constants, state: _State, context: StepContext
    ) -> tuple[_State, list]:
        modules = nnx.merge(self.graph, state.statistics, constants.weights, copy=True)
        before = Snapshot(modules, nnx.Not(nnx.Any(nnx.BatchStat, nnx.RngState)))
        frames: _Frames = context.frames
        values = constants.vectors | frames.values
        place = Place(frames.times[0], np.arange(self.plan.width) // self.phases)

        def read(edge: Edge) -> Array:
            if not edge.read.shift:
                return values[edge.source]
            return state.rings[edge.source][-abs(edge.read.shift) // self.block.stride]

        for node in self.nodes:
            if node.name in values:
                continue
            if node.name in self.group_of:
                values |= self._multiply(self.group_of[node.name], values, context)
                continue
            mask, *defined = (
                None if number is None else frames.masks[number][0]
                for number in self.mask_numbers[node.name]
            )
            key = constants.keys[node.name]
            component = modules.get(node.component or "")
            # A layer that is told the time decides for itself how its draws change with it.
            if key is not None and not getattr(component, "placed", False):
                key = jax.random.fold_in(key, context.time)
            mask = context.valid if mask is None else mask
            site = Site(0, mask, defined, place, keyed(component, key), key)
            values[node.name] = node.op.apply([*map(read, edges(node))], site).astype(self.dtype)

        if changed := nnx.to_flat_state(before.changes()):
            raise ValueError(
                f"{'.'.join(map(str, changed.paths[0]))} changes inside a loop, where only an "
                "nnx.BatchStat is carried from step to step."
            )
        rings = {
            name: self._pushed(ring, values[name], context) for name, ring in state.rings.items()
        }
        statistics = lax.stop_gradient(nnx.state(modules, nnx.BatchStat))
        return context.barrier(_State(rings, statistics)), [values[name] for name in self.outputs]

    def _multiply(
        self, index: int, values: dict[str, Array], context: StepContext
    ) -> dict[str, Array]:
        group = self.groups[index]
        result = context.multiply(index, jnp.concatenate([values[name] for name in group.inner]))
        ends = np.cumsum([self.widths[name] for name in group.names])
        return dict(zip(group.names, jnp.split(result, ends[:-1]), strict=True))

    def _pushed(self, ring: Array, value: Array, context: StepContext) -> Array:
        new = jnp.concatenate([ring[1:], value[None]])
        if context.valid is None or not isinstance(self.layout, Resumable):
            return new
        return jnp.where(context.valid[None, None], new, ring)

    def _live_nodes(self) -> tuple[list[Node], list[str]]:
        """What a step computes, and what it reads from outside. A product appends for itself."""
        live = dict.fromkeys([*self.outputs, *self.depths])
        for name in reversed(self.block.names):
            if name in live:
                node, group = self.schedule.nodes[name], self.group_of.get(name)
                live |= dict.fromkeys(node.inputs if group is None else self.groups[group].inner)
        members = set(self.block.names)
        nodes = [self.schedule.nodes[name] for name in self.block.names if name in live]
        return nodes, [name for name in live if name not in members]

    def _dtype(self) -> Any:
        execution = self.execution
        sources = {edge.source for edge in self.schedule.outer_edges(self.block)}
        arrays = [execution.values[name].data for name in sources if name in execution.values]
        arrays += [execution.vectors[name] for name in sources if name in execution.vectors]
        names = {self.schedule.nodes[name].component for name in self.block.names} - {None}
        used = [execution.components[name] for name in names if name]
        return sum_dtype(
            jnp.result_type(jnp.float32, *arrays, *jax.tree.leaves(nnx.state(used, nnx.Param)))
        )

    def _outer_frames(self, names: list[str]) -> Array:
        parts = [
            self.execution.read(Edge(name, self.nodes[0], 0, Window()), self.grid) for name in names
        ]
        return fold(jnp.concatenate(parts, axis=-1).astype(self.dtype), self.phases)

    def _matmul(self, group: AffineGroup) -> Matmul:
        nodes = [self.schedule.nodes[name] for name in group.names]
        layers = [self.execution.components[node.component or ""] for node in nodes]
        x = self._outer_frames(group.outer) if group.outer else None
        mask = self.layout.mask(group.names[0])
        counted = None if mask is None else self.fold_rows(mask)
        return matmul_of(group, layers, x, counted, self.dtype)

    def _first_ring(self, name: str) -> Array:
        ring = jnp.zeros(
            (self.layout.batch, self.depths[name], self.phases, self.widths[name]), self.dtype
        )
        if isinstance(self.layout, Resumable):
            ring = self.layout.recall(name, ring)
        ring = ring.transpose(1, 3, 0, 2).reshape(self.depths[name], self.widths[name], -1)
        return jnp.pad(ring, ((0, 0), (0, 0), (0, self.plan.width - self.plan.batch)))

    def _steps(self) -> Array | None:
        """How many steps each phase takes."""
        size, entries = self.grid.size, self.grid.rank(self.layout.stop(self.block.names[0]))
        if not isinstance(entries, jax.Array) and entries == self.plan.time * self.phases:
            return None
        entries = jnp.broadcast_to(jnp.clip(entries, 0, size), self.layout.batch)
        steps = ceil_div(entries[:, None] - np.arange(self.phases)[None], self.phases)
        return steps.ravel().astype(jnp.int32)
