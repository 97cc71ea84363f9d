"""Calling a network."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit._core.checks import check_range, check_size
from nnkit.graph.base import Graph, Names
from nnkit.graph.ops import Input
from nnkit.graph.run import call
from nnkit.graph.run.call import Feed, Mode, Result
from nnkit.graph.run.flattening import Flattened, flattened
from nnkit.graph.run.streams import NetworkState
from nnkit.graph.schedule.lags import lags_for, unbounded_node
from nnkit.graph.schedule.schedule import MAX_MODULUS, Schedule, schedule_for
from nnkit.graph.topology import listed
from nnkit.layers.reminder import remind_of_rules

Inputs = Mapping[str, ArrayLike] | ArrayLike
"""Arrays by node, or the array of a network's one feature."""


class Runnable(Graph):
    def __call__(
        self,
        inputs: Inputs,
        lengths: Any = None,
        outputs: Names | None = None,
        state: NetworkState | None = None,
        subsampling: int | None = None,
        *,
        final: Any = None,
        context: tuple[int, int] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Result:
        """Computes what the outputs need, and nothing else.

        Args:
            inputs: `[batch, time, features]`, or integer ids that stand for one-hot frames. Any
                node can be given, which cuts off those below it.
            lengths: Valid frames per row; all by default. If it is `[batch, sequences]`, each row
                holds that many sequences end to end.
            outputs: Any nodes; by default those tagged `output`.
            state: The last result's, to go on with its streams.
            subsampling: Gives only every so many output frames.
            final: `False` makes this a chunk of a stream. `True`, or a bool per row, ends the
                stream, so that it gives the frames that it owes and then starts afresh.
            context: The features have this many real frames before and after each sequence, to
                use instead of padding. `lengths` and the labels do not include them.
            key: Seeds the random components in training mode, instead of the network's stream.
        """
        mode, flat, feed = self._prepare(
            inputs, lengths, outputs, state, subsampling, final, key, context
        )
        result, changes = call.run(mode, flat.structure, flat.variables, feed)
        if changes is not None:
            nnx.update(flat.components, changes)
        for frames in result.outputs.values():
            remind_of_rules(self, frames)
        return result._replace(outputs={n: result.outputs[n] for n in mode.schedule.outputs})

    def loss(self, inputs: Inputs, lengths: Any = None, **options: Any) -> Float[Array, ""]:
        """The criteria, summed over all frames. `options` are those of a call."""
        criteria = self.tagged("criterion")
        if not criteria:
            raise ValueError("No node is tagged 'criterion'.")
        result = self(inputs, lengths, criteria, **options)
        return jnp.asarray(sum(map(result.total, criteria)))

    def initial_state(self, inputs: Inputs, **options: Any) -> NetworkState:
        """The state of streams at their start, for a loop that needs one to carry.

        `inputs` and `options` are those of any call in it.
        """
        options |= {"final": False, "key": jax.random.key(0)}
        mode, flat, feed = self._prepare(inputs, **options)
        result, _ = call.run.eval_shape(mode, flat.structure, flat.variables, feed)
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), result.state)

    def context(self, outputs: Names | None = None) -> tuple[int, int]:
        """How many times the inputs' first and last frames are repeated."""
        schedule = self._schedule(outputs)
        return schedule.left, schedule.right

    def look_ahead(
        self, outputs: Names | None = None, subsampling: int | None = None
    ) -> int | None:
        """How many frames a stream's outputs lag by; `None` if they need whole sequences."""
        schedule = self._schedule(outputs, subsampling=subsampling)
        return None if unbounded_node(schedule) else lags_for(schedule).look_ahead

    def _schedule(
        self,
        outputs: Names | None,
        given: Names = (),
        subsampling: int | None = None,
        context: tuple[int, int] | None = None,
    ) -> Schedule:
        subsampling = self.subsampling if subsampling is None else subsampling
        check_size("subsampling", subsampling)
        check_range("subsampling", subsampling, 1, MAX_MODULUS)
        names = self.topology.tagged["output"] if outputs is None else self._resolved(outputs)
        if not names:
            raise ValueError("There is nothing to compute: tag a node 'output', or pass outputs.")
        cut = frozenset(name for name in given if not isinstance(self.node(name).op, Input))
        context = None if context is None else (int(context[0]), int(context[1]))
        return schedule_for(self.topology, names, cut, int(subsampling), context)

    def _named(self, inputs: Inputs) -> dict[str, Any]:
        if isinstance(inputs, Mapping):
            return {self.node(name).name: array for name, array in inputs.items()}
        features = self.tagged("feature")
        if len(features) != 1:
            raise ValueError(f"Pass the inputs by name: the features are [{listed(features)}].")
        return {features[0]: inputs}

    def _prepare(
        self,
        inputs: Inputs,
        lengths: Any = None,
        outputs: Names | None = None,
        state: NetworkState | None = None,
        subsampling: int | None = None,
        final: Any = None,
        key: PRNGKeyArray | None = None,
        context: tuple[int, int] | None = None,
    ) -> tuple[Mode, Flattened, Feed]:
        given = self._named(inputs)
        schedule = self._schedule(outputs, given, subsampling, context)
        mode, feed = call.prepare(schedule, given, lengths, state, final, self.custom_vjp)
        flat = flattened(self, {name: self.components[name] for name in schedule.components})
        if flat.is_random:
            feed = feed._replace(key=self.rngs() if key is None else key)
        return mode, flat, feed


def run_packed(
    network: Runnable, inputs: Inputs, lengths: Any, subsampling: int, context: Any
) -> Result:
    """An inference call in which, if rows are packed, their `Margins.slot`s fit the time axis."""
    mode, flat, feed = network._prepare(inputs, lengths, subsampling=subsampling, context=context)
    return call.run(mode._replace(has_room=True), flat.structure, flat.variables, feed)[0]
