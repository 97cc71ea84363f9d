"""Edits of a network's weights and settings. Each returns a new network."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnkit import layers
from nnkit._core.checks import check_range
from nnkit._core.modules import copy_of, modules_of_type
from nnkit.graph import ops
from nnkit.graph.base import Graph, Names
from nnkit.graph.edit.factorising import FactorisationReport, check_truncation, factorise_component
from nnkit.graph.edit.lstm_wiring import wire_lstm
from nnkit.graph.edit.precomputing import Accumulator
from nnkit.graph.run.running import Inputs, Runnable
from nnkit.graph.topology import listed
from nnkit.layers.arguments import arguments_of, construct
from nnkit.optim import UpdateOptions

_RATES = {
    layers.Dropout: "proportion",
    layers.GeneralDropout: "proportion",
    layers.DropoutMask: "proportion",
    layers.InvertedDropout: "rate",
    layers.LSTM: "dropout",
    nnx.Dropout: "rate",
}


class Tunable(Runnable):
    """A `pattern` matches nodes, and a setting goes to their components, wherever else they are."""

    def set_learning_rate_multiplier(self, multiplier: float, below: Names | None = None) -> Self:
        """Sets `learning_rate_factor` for the parameters of these nodes and of all below them.

        `nnkit.optim.kaldi_sgd` applies it, and `nnkit.optim.with_update_options` makes any other
        optimiser do so. At 0 a parameter gets no gradient at all.
        """
        check_range("multiplier", multiplier, 0)
        network = self.finished(self.draft())
        components = network._components_of(self._below(below))
        for path, module in modules_of_type(components, nnx.Module).items():
            if any(isinstance(each, nnx.Param) for each in vars(module).values()):
                update = getattr(module, "update", UpdateOptions())
                if not isinstance(update, UpdateOptions):
                    raise ValueError(f"{path!r} has an `update` that is not an UpdateOptions.")
                module.update = replace(update, learning_rate_factor=multiplier)
        return network

    def set_dropout(self, rate: float, pattern: str = "*", *, below: Names | None = None) -> Self:
        network = self.finished(self.draft())
        for module in network._modules(tuple(_RATES), "dropout", pattern, below):
            check_range("rate", rate, 0, 1, below=not isinstance(module, layers.Dropout))
            setattr(module, next(n for kind, n in _RATES.items() if isinstance(module, kind)), rate)
        return network

    def set_batch_norm(
        self,
        time_constant: float | None = None,
        blend_time_constant: float | None = None,
        pattern: str = "*",
        *,
        below: Names | None = None,
    ) -> Self:
        """Sets the time constants of `layers.BatchNorm` that are given."""
        network = self.finished(self.draft())
        for norm in network._modules(layers.BatchNorm, "BatchNorm", pattern, below):
            norm.set_time_constants(
                norm.time_constant if time_constant is None else time_constant,
                norm.blend_time_constant if blend_time_constant is None else blend_time_constant,
            )
        return network

    def reinitialise(
        self, pattern: str = "*", *, rngs: nnx.Rngs, initializer: Callable | None = None
    ) -> Self:
        """Draws the parameters anew, as the layer's constructor does by default.

        Args:
            initializer: Draws each instead, from `(key, shape, dtype)`. A user's module needs it.
        """
        network = self.finished(self.draft())
        trained = self._matched(pattern, "node with parameters", where=self._has_parameters)
        for name, module in network._components_of(trained).items():
            if initializer is not None:
                for each in modules_of_type(module, nnx.Param).values():
                    each.set_value(initializer(rngs.params(), each.shape, each.dtype))
            elif layers.is_builtin(module):
                nnx.update(module, nnx.state(_fresh(module, rngs), nnx.Not(nnx.RngState)))
            else:
                raise ValueError(f"Component {name!r} is not an nnkit layer; pass an initializer.")
        return network

    def reload_parameters(self, source: Graph, pattern: str = "*") -> Self:
        """Takes the weights and statistics of `source`'s components of the same names.

        The wiring, the settings and the training rules' state stay as they are.
        """
        if not isinstance(source, Graph):
            raise ValueError(f"source is {source!r}, expected a network, as nnkit.load gives.")
        draft, nodes = self.draft(), self._matched(pattern)
        for name in self._components_of(nodes):
            own = _weights(draft.components[name])
            theirs = _weights(source.components.get(name, {}))
            for path in sorted(own.keys() | theirs.keys(), key=str):
                shapes = [each[path].shape if path in each else "missing" for each in (own, theirs)]
                if shapes[0] != shapes[1]:
                    where = ".".join(map(str, (name, *path)))
                    raise ValueError(f"{where!r} is {shapes[0]} here, and {shapes[1]} in source.")
                own[path].set_value(jnp.array(theirs[path].get_value(), own[path].dtype))
        ready = {n.component: getattr(n.op, "ready", True) for n in source.topology.nodes.values()}
        for node in map(self.node, nodes):
            if isinstance(node.op, ops.Precomputed):
                draft.nodes[node.name] = node._replace(
                    op=replace(node.op, ready=ready[node.component])
                )
        return self.finished(draft)

    def precompute(self, batches: Iterable[tuple[Inputs, Any]], *, again: bool = True) -> Self:
        """Sets the means and inverse deviations from `(inputs, lengths)` pairs, in one pass.

        One that is below another takes a further pass, so `batches` cannot then be an iterator.

        Args:
            again: If false, leave those that have been set before.
        """
        network = self.finished(self.draft())
        waiting = self.find(where=lambda node: _waits(node.op, again))
        while waiting:
            sources = {name: self.node(name).inputs[0] for name in waiting}
            now = {
                name: source
                for name, source in sources.items()
                if not sources.keys() & set(self.evaluation_order(source))
            }
            if not now:
                raise ValueError(f"{listed(waiting)} cannot be precomputed: each needs another.")
            if len(now) < len(waiting) and isinstance(batches, Iterator):
                raise ValueError(f"{listed(waiting)} take several passes; give a list of batches.")
            network = network._precomputed(now, batches)
            waiting = [name for name in waiting if name not in now]
        return network

    def factorise(
        self,
        pattern: str = "*",
        *,
        energy: float | None = None,
        rank: int | None = None,
        align: int = 1,
    ) -> tuple[Self, FactorisationReport]:
        """Splits each matching affine or `Tdnn` node in two by SVD, where that saves parameters.

        A matching LSTM is first rewired by `expand_lstm`.

        Args:
            pattern: The nodes to split; `*` stands for any text.
            energy: The share of the squared singular values to keep.
            rank: Or else how many of them.
            align: The rank is rounded up to a multiple of this.

        Returns:
            The new network, and a report of every trained matrix that matched, split or not.
        """
        check_truncation(energy, rank, align)
        kinds = layers.Affine | layers.Tdnn | layers.LSTM
        self._matched(
            pattern,
            "affine or LSTM node",
            where=lambda n: isinstance(self._component(n), kinds),
        )
        matched = self.find(pattern, where=lambda node: node.component is not None)
        draft = self.draft()
        wire_lstm(draft, [name for name in matched if isinstance(self.layer(name), layers.LSTM)])
        names = [
            *self._components_of(matched),
            *(n for n in draft.components if n not in self.components),
        ]
        report = FactorisationReport(
            factorise_component(draft, name, energy, rank, align)
            for name in names
            if _has_matrix(draft.components[name])
        )
        return self.finished(draft if report.saved else self.draft()), report

    def _modules(self, kinds: Any, what: str, pattern: str, below: Names | None) -> list[Any]:
        components = self._components_of(self._matched(pattern, below=below))
        if found := modules_of_type(components, kinds):
            return list(found.values())
        raise ValueError(f"No {what} node matches {pattern!r}.")

    def _has_parameters(self, node: Any) -> bool:
        return bool(modules_of_type(self._component(node), nnx.Param))

    def _precomputed(self, sources: dict[str, str], batches: Iterable[tuple[Inputs, Any]]) -> Self:
        runner, draft = copy_of(self), self.draft()
        runner.eval()
        sums = {source: Accumulator() for source in sources.values()}
        for inputs, lengths in batches:
            outputs, counts, _ = runner(inputs, lengths, sums, subsampling=1)
            used = np.asarray(counts).reshape(len(counts), -1).sum(axis=1, keepdims=True)
            for source, frames in outputs.items():
                sums[source].add(np.asarray(frames)[np.arange(frames.shape[1]) < used])
        for name, source in sources.items():
            node, seen = self.node(name), sums[source]
            if not seen.count or not np.isfinite(seen.mean).all():
                cause = "values that are NaN or infinite" if seen.count else "no frames"
                raise ValueError(f"Node {name!r} cannot be precomputed: {source!r} has {cause}.")
            values = seen.mean if isinstance(node.op, ops.Mean) else seen.inverse_deviation
            vector = draft.components[node.component or ""].values
            vector.set_value(jnp.asarray(values, vector.dtype))
            draft.nodes[name] = node._replace(op=replace(node.op, ready=True))
        return self.finished(draft)


def _has_matrix(component: Any) -> bool:
    kernel = getattr(component, "kernel", None)
    return isinstance(kernel, nnx.Param) and kernel.ndim == 2


def _waits(op: ops.Op, again: bool) -> bool:
    return isinstance(op, ops.Precomputed) and (again or not op.ready)


def _weights(module: Any) -> dict[tuple, nnx.Variable]:
    found = nnx.iter_graph(module)
    return {
        path: each
        for path, each in found
        if isinstance(each, nnx.Variable) and not isinstance(each, layers.RuleState | nnx.RngState)
    }


def _fresh(module: nnx.Module, rngs: nnx.Rngs) -> nnx.Module:
    arguments = arguments_of(module)
    if isinstance(module, layers.Composite):
        arguments["components"] = [_fresh(child, rngs) for child in module.components]
    return construct(type(module), arguments, rngs)
