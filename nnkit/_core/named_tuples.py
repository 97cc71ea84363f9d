"""Named tuples that `nnx.tabulate` can print inside another tuple."""

from typing import Any, TypeVar

import jax

Kind = TypeVar("Kind", bound=type)


class FieldName(str):
    """A field's name, which also serves as its index in a list."""

    position: int

    def __index__(self) -> int:
        return self.position

    def __ge__(self, other: Any) -> bool:
        return self.position >= other if isinstance(other, int) else super().__ge__(other)


def indexable_paths(kind: Kind) -> Kind:
    """Flax takes a nested tuple for a list, and then indexes that with the keys of its paths.

    Plain indices would do, but would rename the fields in stored models and checkpoints.
    """
    names = [FieldName(field) for field in vars(kind)["_fields"]]
    for position, name in enumerate(names):
        name.position = position
    keys = [jax.tree_util.GetAttrKey(name) for name in names]
    jax.tree_util.register_pytree_with_keys(
        kind,
        lambda node: (zip(keys, node, strict=True), None),
        lambda _, children: kind(*children),
        lambda node: (node, None),
    )
    return kind
