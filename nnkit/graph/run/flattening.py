"""A call's components as arguments of `jit`. `nnx.split` would take longer than a short call."""

from collections.abc import Iterable, Mapping
from itertools import chain
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import jax
from flax import nnx

from nnkit.graph.run.randomness import is_random

_APART = (object(),)
_FLAX_OWN = "_pytree__state"


class Structure:
    """All of the components but their arrays. It is hashed once."""

    def __init__(self, graph: Any, paths: tuple):
        self._parts = graph, paths
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._parts == other._parts

    def filled(self, variables: list) -> dict[str, Any]:
        graph, paths = self._parts
        return nnx.merge(graph, nnx.from_flat_state(zip(paths, variables, strict=True)), copy=True)


class Flattened:
    """It holds the variables themselves, so only a change to a module makes it out of date."""

    def __init__(self, components: dict[str, Any]):
        graph, state = nnx.split(components)
        flat = nnx.to_flat_state(state)
        self.components, self.variables = components, list(flat.leaves)
        self.structure = Structure(graph, tuple(flat.paths))
        self.is_random = any(map(is_random, components.values()))
        nodes = (node for path, node in nnx.iter_graph(components) if _FLAX_OWN not in path)
        views = [*map(_views_of, nodes)]
        self._views = [view for each in views for view in each or ()]
        self._seen = None if None in views else [*chain.from_iterable(self._views)]

    def stands_for(self, components: Mapping[str, Any]) -> bool:
        now = [*chain.from_iterable(self._views)]
        return (
            self._seen is not None
            and len(now) == len(self._seen)
            and all(map(is_, now, self._seen))
            and components.keys() == self.components.keys()
            and all(map(is_, components.values(), self.components.values()))
        )


_LAST = WeakKeyDictionary[Any, Flattened]()


def flattened(network: object, components: dict[str, Any]) -> Flattened:
    """That of the network's last call, unless anything has changed."""
    last = _LAST.get(network)
    if last is None or not last.stands_for(components):
        _LAST[network] = last = Flattened(components)
    return last


def _views_of(node: Any) -> list[Iterable] | None:
    """Live views of what can change in a node; `None` if that cannot be watched."""
    if isinstance(node, list):
        return [node, _APART]
    if isinstance(node, nnx.Variable | tuple | None):
        return []
    if not isinstance(node, dict | nnx.Pytree) and jax.tree_util.all_leaves([node]):
        return []
    contents = node if isinstance(node, dict) else getattr(node, "__dict__", None)
    return None if contents is None else [contents.keys(), contents.values(), _APART]
