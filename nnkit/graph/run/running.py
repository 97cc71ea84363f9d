"""Calling a network: plainly, in its compiled form, or on a batch packed for inference."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from nnkit._core.checks import check_range, check_size
from nnkit.graph.ops import Input
from nnkit.graph.run.arguments import checked_arguments
from nnkit.graph.run.call import Call, Result, program
from nnkit.graph.run.flattening import Flattened, flatten
from nnkit.graph.run.streams import NetworkState
from nnkit.graph.schedule.schedule import MAX_MODULUS, Schedule, schedule_for
from nnkit.graph.topology import Names, Topology, listed
from nnkit.layers.plain_gradients import warn_if_rules_are_off

if TYPE_CHECKING:
    from nnkit.graph.network import Network

Inputs = Mapping[str, ArrayLike] | ArrayLike
"""Arrays by node, or the array of a network's one feature."""


class CompiledNetwork:
    """A network with its weights, settings and mode fixed. `Network.compile` makes one.

    Args:
        network: A copy that nothing else changes.
        overridden: Its class has a `__call__` of its own, which must run.
    """

    def __init__(self, network: "Network", overridden: bool):
        self._network, self._overridden = network, overridden
        self._flattened: dict[tuple[str, ...], Flattened] = {}

    def __call__(self, *arguments: Any, **options: Any) -> Result:
        """Computes what the network would have computed when it was compiled.

        Args:
            *arguments: Those of `Network.__call__`.
            **options: Its keyword arguments.

        Returns:
            The outputs' frames, their lengths, and the state for a next chunk.
        """
        if self._overridden:
            return self._network(*arguments, **options)
        key = options.pop("key", None)
        call = prepare(self._network, *arguments, **options)
        return run(self._network, call, key, self._flattened)


def prepare(
    network: "Network",
    inputs: Inputs,
    lengths: Any = None,
    outputs: Names | None = None,
    state: NetworkState | None = None,
    subsampling: int | None = None,
    *,
    final: Any = None,
    context: tuple[int, int] | None = None,
) -> Call:
    """Schedules a call and checks its arguments. It has no key yet."""
    given = by_name(network.topology, inputs)
    schedule = schedule_of(network, outputs, given, subsampling, context)
    plan, feed = checked_arguments(schedule, given, lengths, state, final, network.custom_vjp)
    return Call(plan, {name: network.components[name] for name in schedule.components}, feed)


def run(
    network: "Network", call: Call, key: Any, flattened: dict[tuple[str, ...], Flattened]
) -> Result:
    """`flattened` keeps the components as they were last flattened, by their names."""
    schedule = call.plan.schedule
    if schedule.components not in flattened:
        flattened[schedule.components] = flatten(call.components)
    structure, arrays = flattened[schedule.components]
    if structure.is_random:
        call = call.with_key(network.rngs() if key is None else key)
    result, changes = program(call.plan, structure, arrays, call.feed)
    if changes is not None:
        nnx.update(call.components, changes)
        flattened.clear()
    warn_if_rules_are_off(network, result.outputs)
    return result._replace(outputs={name: result.outputs[name] for name in schedule.outputs})


def run_packed(
    network: "Network", inputs: Inputs, lengths: Any, subsampling: int, context: Any
) -> Result:
    """A call in which, if rows are packed, their `Margins.slot`s fit the time axis."""
    call = prepare(network, inputs, lengths, subsampling=subsampling, context=context)
    return run(network, call._replace(plan=call.plan._replace(slots_fit=True)), None, {})


def initial_state(network: "Network", inputs: Inputs, options: dict[str, Any]) -> NetworkState:
    options = {name: value for name, value in options.items() if name not in ("key", "final")}
    call = prepare(network, inputs, final=False, **options).with_key(jax.random.key(0))
    result, _ = program.eval_shape(call.plan, *flatten(call.components), call.feed)
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), result.state)


def schedule_of(
    network: "Network",
    outputs: Names | None,
    given: Iterable[str],
    subsampling: int | None,
    context: tuple[int, int] | None,
) -> Schedule:
    topology = network.topology
    subsampling = network.subsampling if subsampling is None else subsampling
    check_size("subsampling", subsampling)
    check_range("subsampling", subsampling, 1, MAX_MODULUS)
    names = topology.tagged["output"] if outputs is None else topology.resolve(outputs)
    if not names:
        raise ValueError("There is nothing to compute: tag a node 'output', or pass outputs.")
    cut = frozenset(name for name in given if not isinstance(topology.nodes[name].op, Input))
    context = None if context is None else (int(context[0]), int(context[1]))
    return schedule_for(topology, names, cut, int(subsampling), context)


def by_name(topology: Topology, inputs: Inputs) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return {topology.node(name).name: array for name, array in inputs.items()}
    if len(features := topology.tagged["feature"]) != 1:
        raise ValueError(f"Pass the inputs by name: the features are [{listed(features)}].")
    return {features[0]: inputs}
