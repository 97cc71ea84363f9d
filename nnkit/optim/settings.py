"""Settings that differ by component, and the leaves of a pytree that each one covers."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array

PerComponent = float | Mapping[str, float]
"""One value for all components, or values by dotted path.

A path covers every leaf below it, and the longest path wins. With one value, a component is the
leaves that have the same parent.
"""


class Leaf(NamedTuple):
    array: Array
    path: str
    component: str
    setting: float


def resolve(tree: Any, settings: PerComponent, default: float) -> list[Leaf]:
    """Each leaf of `tree`, in order, with its component and that component's setting."""
    leaves, used = [], set()
    for keys, array in jax.tree.leaves_with_path(tree):
        # An NNX variable is one more level of the tree, but not of its user's names.
        keys = keys[:-1] if keys and keys[-1] == jax.tree_util.GetAttrKey("value") else keys
        names = [
            jax.tree_util.keystr(keys[:n], simple=True, separator=".") for n in range(len(keys) + 1)
        ]
        component, setting = names[max(len(names) - 2, 0)], default
        if not isinstance(settings, Mapping):
            setting = settings
        elif covering := [name for name in names if name in settings]:
            used.update(covering)
            component, setting = covering[-1], settings[covering[-1]]
        leaves.append(Leaf(array, names[-1], component, setting))
    if isinstance(settings, Mapping) and (unused := sorted(settings.keys() - used)):
        known = sorted({leaf.component for leaf in leaves})
        raise ValueError(f"No parameter is under {unused[0]!r}; the components are {known}.")
    return leaves


def rebuild(tree: Any, arrays: list[Array]) -> Any:
    """`tree` with new leaves, in the old ones' types."""
    old, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        [new.astype(leaf.dtype) for new, leaf in zip(arrays, old, strict=True)]
    )


def check_settings(
    name: str, settings: PerComponent, least: float = 0.0, below: float = math.inf
) -> None:
    """Traced values, as under `optax.inject_hyperparams`, cannot be checked."""
    named = {name: settings}
    if isinstance(settings, Mapping):
        named = {f"{name}[{path!r}]": value for path, value in settings.items()}
    for label, value in named.items():
        if not isinstance(value, Tracer | Mapping) and not (
            least <= value < below and math.isfinite(value)
        ):
            raise ValueError(f"{label} is {value}, expected a number in [{least:g}, {below:g}).")


def squared_norm(tree: Any) -> Array:
    """In at least float32. Not finite if an element is not, or is large enough to overflow."""
    return jnp.asarray(sum(jnp.square(widened(leaf)).sum() for leaf in jax.tree.leaves(tree)))


def widened(array: Array) -> Array:
    """`array` in at least float32."""
    return array.astype("float64" if array.dtype.itemsize > 4 else "float32")
