"""Seeing what a network is, and what it does. Nothing here changes it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.modules import copy_of, modules_of_type
from nnkit.graph.base import Names
from nnkit.graph.inspect import describing, diagnosis, drawing
from nnkit.graph.inspect.diagnosis import GradientCheck, NonFinite, Traced
from nnkit.graph.inspect.table import Table
from nnkit.graph.run import call
from nnkit.graph.run.running import Inputs, Runnable


class Inspectable(Runnable):
    """The methods that run the network take the arguments of a call.

    By default they compute every root that the inputs allow. Random components draw from `key`, or
    else as the network's next call would.
    """

    def summary(self) -> Table:
        return describing.summary(self)

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def draw(self) -> drawing.Drawing:
        return drawing.draw(self)

    def dump(self, pattern: str = "*", *, values: bool = False) -> str:
        """The matching nodes' settings, and the moments of their arrays or all their `values`."""
        return "\n".join(describing.dump(self, name, values) for name in self._matched(pattern))

    def trace(
        self, pattern: str, inputs: Inputs, lengths: Any = None, **options: Any
    ) -> dict[str, Traced]:
        """The values that the matching nodes have while the outputs are computed."""
        mode, components, feed = self._inspected(inputs, lengths, **options)
        names = tuple(name for name in self._matched(pattern) if name in mode.schedule.nodes)
        if not names:
            raise ValueError(f"The outputs need no node that matches {pattern!r}.")
        traces = diagnosis.trace(mode, names, *nnx.split(components), feed)
        return {name: traces[name] for name in names}

    def first_nan(
        self, inputs: Inputs, lengths: Any = None, *, infinite: bool = False, **options: Any
    ) -> NonFinite | None:
        """The first node to give NaN, or also an `infinite` value, on a frame that is of use."""
        mode, components, feed = self._inspected(inputs, lengths, **options)
        traces = diagnosis.trace(mode, tuple(mode.schedule.nodes), *nnx.split(components), feed)
        faulty = (lambda values: ~np.isfinite(values)) if infinite else np.isnan
        return diagnosis.first_fault(mode.schedule.blocks, traces, faulty)

    def profile(self, inputs: Inputs, lengths: Any = None, **options: Any) -> Table:
        """Each node's forward time and memory on whole sequences, when it runs on its own."""
        mode, components, feed = self._inspected(inputs, lengths, **options)
        if mode.streaming:
            raise ValueError("profile takes whole sequences, so no state or final.")
        return diagnosis.profile(mode, components, feed)

    def check_gradients(
        self,
        inputs: Inputs,
        lengths: Any = None,
        *,
        step: float = 1e-6,
        tolerance: float = 1e-4,
        seed: int = 0,
        **options: Any,
    ) -> GradientCheck:
        """Compares gradients with central differences, in float64. The result is true if all agree.

        The loss is a random mix of the outputs. A layer that changes derivatives on purpose, or a
        `dtype` below float64, fails the check for all that is below it.
        """
        with jax.enable_x64():
            mode, components, feed = self._inspected(inputs, lengths, **options)
            graph, state = nnx.split(components)
            state, feed = jax.tree.map(_widened, (state, feed))
            components = nnx.merge(graph, state)
            parameters = modules_of_type(components, nnx.Param)
            point = {name: each.get_value() for name, each in parameters.items()}
            point |= {f"input {n}": x for n, x in feed.inputs.items() if x.dtype == jnp.float64}

            def loss(point: dict[str, Array]) -> Array:
                moved = nnx.merge(graph, state, copy=True)
                for name, each in modules_of_type(moved, nnx.Param).items():
                    each.set_value(point[name])
                given = {name: point.get(f"input {name}", x) for name, x in feed.inputs.items()}
                outputs = call.start(mode, moved, feed._replace(inputs=given)).run()
                mix = np.random.default_rng(seed).uniform
                return jnp.asarray(
                    sum((y * mix(0.5, 1.5, y.shape)).sum() for y in outputs.values())
                )

            return GradientCheck(diagnosis.gradient_errors(loss, point, step, seed), tolerance)

    def _inspected(
        self,
        inputs: Inputs,
        lengths: Any,
        outputs: Names | None = None,
        key: PRNGKeyArray | None = None,
        **options: Any,
    ) -> tuple[call.Mode, dict[str, Any], call.Feed]:
        inputs = self._named(inputs)
        if outputs is None:
            possible = [root for root in self.roots() if inputs.keys() >= set(self.inputs_of(root))]
            outputs = [root for root in possible if root not in inputs] or None
        key = copy_of(self.rngs)() if key is None else key
        mode, flat, feed = self._prepare(inputs, lengths, outputs, key=key, **options)
        return mode, flat.components, feed


def _widened(leaf: Any) -> Any:
    return leaf.astype(jnp.float64) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
