"""Looking inside a run: nodes' values, the first NaN, each node's cost, and a gradient check."""

import timeit
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from nnkit._core.modules import modules_of_type
from nnkit.graph.inspect.describing import with_loop_labels
from nnkit.graph.inspect.table import Table
from nnkit.graph.run.blocks import run_block, run_blocks
from nnkit.graph.run.call import Call, Feed, Plan, start
from nnkit.graph.run.grids import Value
from nnkit.layers.component import masked
from nnkit.layers.plain_gradients import allowing_plain_gradients

TIMED_RUNS = 5


class Traced(NamedTuple):
    """The frames of a node that a call computed, which may reach outside the sequence.

    Attributes:
        values: The frames.
        times: Each frame's time in its sequence.
        valid: The frames that were of use. The others are zero.
    """

    values: Float[Array, "batch frames features"]
    times: Int[Array, "batch frames"]
    valid: Bool[Array, "batch frames"]


class NonFinite(NamedTuple):
    """Where a value first was NaN or infinite.

    Attributes:
        node: The node that computed it.
        row: Its row of the batch.
        time: Its frame's time in the sequence.
        value: The value itself.
    """

    node: str
    row: int
    time: int
    value: float


def trace(call: Call, names: tuple[str, ...]) -> dict[str, Traced]:
    traces = _trace(call.plan, names, *nnx.split(call.components), call.feed)
    return {name: traces[name] for name in names}


@partial(jax.jit, static_argnums=(0, 1, 2))
def _trace(plan: Plan, names: tuple[str, ...], graph: Any, weights: Any, feed: Feed) -> dict:
    execution = start(plan, nnx.merge(graph, weights, copy=True), feed, names)
    run_blocks(execution)
    layout, traces = execution.layout, {}
    for name in names:
        grid, mask = layout.grid(name), layout.mask(name)
        shape = layout.batch, grid.size
        traces[name] = Traced(
            masked(execution.value(name).at(grid.positions), mask),
            jnp.broadcast_to(layout.clock(grid).times, shape),
            jnp.ones(shape, bool) if mask is None else mask,
        )
    return traces


def first_non_finite(call: Call, infinite: bool) -> NonFinite | None:
    """A loop spreads a fault to all its nodes, so there the earliest step decides."""
    traces = trace(call, tuple(call.plan.schedule.nodes))
    for block in call.plan.schedule.blocks:
        found = []
        for name in block.names:
            values, times = np.asarray(traces[name].values), np.asarray(traces[name].times)
            if len(places := np.argwhere(~np.isfinite(values) if infinite else np.isnan(values))):
                steps = places[:, 1] * (block.direction or 1)
                row, frame, feature = places[steps.argmin()]
                where = int(row), int(times[row, frame]), float(values[row, frame, feature])
                found.append((steps.min(), NonFinite(name, *where)))
        if found:
            return min(found, key=lambda each: each[0])[1]
    return None


def profile(call: Call) -> Table:
    """Compiles and times each block on its own, with the values that it really gets."""
    plan, components, feed = call
    if plan.streaming:
        raise ValueError("profile takes whole sequences, so no state or final.")
    schedule, rows, whole = plan.schedule, [], start(*call)
    for block, loop in with_loop_labels(schedule.blocks):
        sources = {edge.source for edge in schedule.outer_edges(block)}
        grids = {name: whole.values[name].grid for name in sources if name in whole.values}
        used = {schedule.nodes[name].component for name in block.names}
        graph, weights = nnx.split({name: components[name] for name in used if name})

        def run(setup: tuple, weights: Any, feed: Feed, data: dict, vectors: dict) -> dict:
            block, graph, grids = setup
            execution = start(plan, nnx.merge(graph, weights, copy=True), feed)
            execution.values = {name: Value(data[name], grids[name]) for name in grids}
            execution.vectors = dict(vectors)
            run_block(execution, block)
            made = execution.vectors | {name: each.data for name, each in execution.values.items()}
            return {name: made[name] for name in block.names if name in made}

        data = {name: whole.values[name].data for name in grids}
        arguments = weights, feed, data, {n: whole.vectors[n] for n in sources - grids.keys()}
        program = jax.jit(partial(run, (block, graph, grids))).lower(*arguments).compile()
        made, memory = program(*arguments), program.memory_analysis()
        for name, array in made.items():
            if schedule.nodes[name].op.timeless:
                whole.vectors[name] = array
            else:
                whole.values[name] = Value(array, whole.layout.grid(name))
        times = timeit.repeat(partial(_wait_for, program, arguments), number=1, repeat=TIMED_RUNS)
        cost = 1e3 * float(np.median(times)), memory and memory.temp_size_in_bytes
        for name in block.names:
            own = components.get(schedule.nodes[name].component or "")
            sizes = (
                made[name].nbytes if name in made else 0,
                sum(each.get_value().nbytes for each in modules_of_type(own, nnx.Param).values()),
            )
            rows.append((name, loop, *cost, *sizes))
            cost = None, None
    columns = "node", "loop", "ms", "scratch bytes", "value bytes", "parameter bytes"
    total = sum(row[2] or 0 for row in rows)
    return Table(columns, rows, f"{total:.3g} ms; a loop's time and scratch are on its first node")


def _wait_for(program: Any, arguments: tuple) -> None:
    jax.block_until_ready(program(*arguments))


class GradientCheck(NamedTuple):
    """How far gradients are from finite differences. It is true if all are near enough.

    Attributes:
        errors: The relative error of each parameter and input, by name.
        tolerance: The largest error that passes.
    """

    errors: dict[str, float]
    tolerance: float

    @property
    def failed(self) -> list[str]:
        """The names of the arrays whose error is above the tolerance, or NaN."""
        return [name for name, error in self.errors.items() if not error <= self.tolerance]

    def __bool__(self) -> bool:
        return not self.failed

    def __repr__(self) -> str:
        verdict = f"{len(self.failed)} of {len(self.errors)} are above {self.tolerance:g}"
        return str(Table(("array", "relative error"), list(self.errors.items()), verdict))


def gradient_errors(call: Call, step: float, seed: int) -> dict[str, float]:
    """Compares slopes along one random direction for each array, which tests all its elements."""
    graph, state = nnx.split(call.components)
    state, feed = jax.tree.map(_widened, (state, call.feed))
    parameters = modules_of_type(nnx.merge(graph, state), nnx.Param)
    point = {name: each.get_value() for name, each in parameters.items()}
    point |= {f"input {name}": x for name, x in feed.inputs.items() if x.dtype == jnp.float64}

    @jax.jit
    def loss(point: dict[str, Array]) -> Array:
        moved = nnx.merge(graph, state, copy=True)
        for name, each in modules_of_type(moved, nnx.Param).items():
            each.set_value(point[name])
        given = {name: point.get(f"input {name}", x) for name, x in feed.inputs.items()}
        outputs = run_blocks(start(call.plan, moved, feed._replace(inputs=given)))
        mix = np.random.default_rng(seed).uniform
        return jnp.asarray(sum((y * mix(0.5, 1.5, y.shape)).sum() for y in outputs.values()))

    with allowing_plain_gradients():
        value, gradients = jax.jit(jax.value_and_grad(loss))(point)
    # Rounding leaves this much in a difference quotient, however small the slope is.
    noise = 1e-10 * (abs(float(value)) + 1e-6) / step
    rng, errors = np.random.default_rng(seed), {}
    for name, array in point.items():
        direction = rng.normal(size=array.shape)
        direction /= np.linalg.norm(direction)
        ahead, behind = (loss(point | {name: array + s * direction}) for s in (step, -step))
        measured = float(ahead - behind) / (2 * step)
        claimed = float(np.vdot(gradients[name], direction))
        errors[name] = abs(measured - claimed) / max(abs(measured), abs(claimed), noise)
    return errors


def _widened(leaf: Any) -> Any:
    return leaf.astype(jnp.float64) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
