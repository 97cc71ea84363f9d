"""Small operations on NNX modules."""

from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

Objects = TypeVar("Objects")
Module = TypeVar("Module", bound=nnx.Module)


def modules_of_type(model: Any, kind: Any) -> dict[str, Any]:
    """Returns the submodules of a type by dotted path. One that is shared appears once."""
    nodes = nnx.iter_graph(model)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, kind)}


def copy_of(objects: Objects, buffers: bool = True) -> Objects:
    """Copies modules. With `buffers` their arrays are copied too, so either can be donated."""
    graph, state = nnx.split(objects)
    if buffers:
        state = jax.tree.map(_copied, state)
    return nnx.merge(graph, state, copy=True)


def _copied(leaf: Any) -> Any:
    # A NumPy array cannot be donated, but `variable[...] = value` writes into it.
    is_writable = isinstance(leaf, np.ndarray) and leaf.flags.writeable
    return leaf.copy() if is_writable or isinstance(leaf, jax.Array) else leaf


def inference_copy(module: Module) -> Module:
    """Returns a copy in inference mode, which shares the arrays of `module`."""
    copy = copy_of(module, buffers=False)
    copy.eval()
    return copy


class Snapshot:
    """Remembers the variables that a filter selects, to find which of them a call then sets."""

    def __init__(self, objects: Any, variables: nnx.filterlib.Filter):
        self._objects, self._filter = objects, variables
        self._leaves = {path: jax.tree.leaves(each) for path, each in self._variables()}

    def changes(self) -> nnx.State:
        return nnx.from_flat_state(
            (path, each) for path, each in self._variables() if self._differs(path, each)
        )

    def _variables(self) -> list[tuple[Any, Any]]:
        return list(nnx.to_flat_state(nnx.state(self._objects, self._filter)))

    def _differs(self, path: Any, variable: Any) -> bool:
        old = self._leaves.get(path)
        return old is None or [*map(id, jax.tree.leaves(variable))] != [*map(id, old)]
