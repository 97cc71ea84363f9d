"""A call's components as arguments of `jit`.

Flattening them as a pytree sees the same changes as `nnx.split` does, and is several times quicker.
So only those that are no tree of arrays are split.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnkit.graph.run.randomness import is_random


@dataclass(unsafe_hash=True)
class Structure:
    """All of the components but their arrays.

    Attributes:
        is_random: Whether a call needs a key. The first to meet this structure finds out.
    """

    treedef: Any
    is_random: bool | None = field(default=None, compare=False)

    def filled(self, arrays: list) -> dict[str, Any]:
        tree = self.treedef.unflatten(arrays)
        graph, state = nnx.split(tree) if isinstance(tree, dict) else tree
        # Refuses a static list or dict, in which a change would go unseen by the cache of `jit`.
        hash(graph)
        return nnx.merge(graph, state, copy=True)


Flattened = tuple[Structure, list]
_interned = functools.lru_cache(maxsize=64)(Structure)


def flatten(components: dict[str, Any]) -> Flattened:
    seen = set()

    def is_repeated(node: Any) -> bool:
        if id(node) in seen:
            return node is not None and isinstance(node, (nnx.Variable, nnx.Pytree))
        seen.add(id(node))
        return False

    # A module or variable that is shared stays a leaf, as does a module with `pytree=False`.
    arrays, treedef = jax.tree.flatten(components, is_repeated)
    samples = dict(zip(map(type, arrays), arrays, strict=True)).values()
    if not all(isinstance(leaf, (jax.Array, np.ndarray)) for leaf in samples):
        arrays, treedef = jax.tree.flatten(nnx.split(components))
    structure = _interned(treedef)
    if structure.is_random is None:
        structure.is_random = any(map(is_random, components.values()))
    return structure, arrays
