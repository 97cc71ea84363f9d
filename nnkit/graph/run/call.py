"""A checked call, and the one compiled program that runs it."""

from functools import partial
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit._core.modules import Snapshot
from nnkit.graph.run.blocks import run_blocks
from nnkit.graph.run.execution import Execution
from nnkit.graph.run.flattening import Structure
from nnkit.graph.run.layouts import Layout, Packed
from nnkit.graph.run.streams import NetworkState, Resumable, Streamed
from nnkit.graph.schedule.lags import lags_for, unbounded_node
from nnkit.graph.schedule.schedule import Schedule
from nnkit.graph.topology import look_up


class Result(NamedTuple):
    """What a network's call returns.

    Attributes:
        outputs: By node, its `[batch, time, features]` frames, which are zero on padding.
        lengths: How many of those frames each sequence has, after any subsampling.
        state: What to pass to the call with the streams' next chunk.
    """

    outputs: dict[str, Float[Array, "batch time features"]]
    lengths: Int[Array, "..."]
    state: NetworkState

    def total(self, name: str) -> Float[Array, ""]:
        """Sums an output over all its frames and features, as a criterion is used.

        Args:
            name: One of the nodes that the call computed.

        Returns:
            The scalar sum.
        """
        return self.outputs[look_up(self.outputs, str(name), "output")].sum()


class Feed(NamedTuple):
    """A call's arrays. Ids have a feature axis of size 1, and no axis is empty."""

    inputs: dict[str, Array]
    lengths: Array | None
    state: NetworkState | None
    final: Array | None
    key: PRNGKeyArray | None


class Plan(NamedTuple):
    """All that a call's program depends on, besides its arrays and components.

    Attributes:
        starting: Some stream may be at its start.
        slots_fit: The time axis of packed rows is long enough for each sequence's padding too.
    """

    schedule: Schedule
    batch: int
    time: int
    streaming: bool
    starting: bool
    custom_vjp: bool
    slots_fit: bool = False


class Call(NamedTuple):
    """A call whose arguments have been checked, with the network's own components that it uses."""

    plan: Plan
    components: dict[str, Any]
    feed: Feed

    def with_key(self, key: PRNGKeyArray) -> "Call":
        return self._replace(feed=self.feed._replace(key=key))


def start(plan: Plan, components: Any, feed: Feed, kept: tuple[str, ...] = ()) -> Execution:
    schedule, lengths = plan.schedule, feed.lengths
    shape = schedule, plan.batch, max(plan.time, 1)
    if plan.streaming:
        layout = Streamed(*shape, lengths, feed.state, feed.final, plan.starting)
    elif lengths is not None and lengths.ndim == 2:
        layout = Packed(*shape, lengths, plan.slots_fit)
    else:
        layout = (Layout if _why_ended(schedule) else Resumable)(*shape, lengths)
    return Execution(layout, components, feed.inputs, feed.key, plan.custom_vjp, kept)


@partial(jax.jit, static_argnums=(0, 1))
def program(plan: Plan, structure: Structure, arrays: list, feed: Feed) -> tuple[Result, Any]:
    """Also returns what the components changed, such as batch statistics, or `None`."""
    components = structure.filled(arrays)
    _hold_frozen(components)
    before = Snapshot(components, nnx.Not(nnx.RngState))
    execution = start(plan, components, feed)
    outputs, layout = run_blocks(execution), execution.layout
    if isinstance(layout, Resumable):
        state = layout.state()
    else:
        state = NetworkState(None, {}, {}, _why_ended(plan.schedule) or "its sequences were packed")
    if not plan.time and not plan.streaming:
        outputs = {name: frames[:, :0] for name, frames in outputs.items()}
    return Result(outputs, layout.out_lengths, state), before.changes() or None


def _hold_frozen(components: Any) -> None:
    """A learning-rate factor of 0 holds under any optimiser, and saves the gradient's work."""
    for _, module in nnx.iter_graph(components):
        if getattr(getattr(module, "update", None), "learning_rate_factor", 1) == 0:
            for each in vars(module).values():
                if isinstance(each, nnx.Param):
                    each.set_value(lax.stop_gradient(each.get_value()))


def _why_ended(schedule: Schedule) -> str | None:
    if schedule.supplied:
        return "it was given its own context"
    if name := unbounded_node(schedule):
        return f"node {name!r} needs whole sequences"
    if lags_for(schedule).look_ahead or schedule.modulus > 1:
        return "it took its sequences as whole; pass final=False from the first chunk on"
    return None
