"""Lets a loop that rearranges its batch run on a batch that is spread over devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

BATCH_AXIS = "batch"


def vary_like(x: Array, tree: Any) -> Any:
    """Under `shard_map`, marks each leaf as differing between shards wherever `x` does.

    A loop's carry must be so marked from the start. The compiler removes the addition.
    """
    return jax.tree.map(lambda leaf: leaf + jnp.zeros_like(x, leaf.dtype, shape=()), tree)


def vary_together(tree: Any) -> Any:
    """Under `shard_map`, marks the floating arrays as differing wherever any of them does."""
    if not manual_axes():
        return tree

    def floats(leaf: Any) -> bool:
        return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)

    mark = sum(jnp.zeros_like(leaf, shape=()) for leaf in filter(floats, jax.tree.leaves(tree)))
    return jax.tree.map(
        lambda leaf: vary_like(jnp.asarray(mark), leaf) if floats(leaf) else leaf, tree
    )


def sharded_by_compiler(function: Callable, x: Array, batch_axes: Any) -> Callable:
    """If `x`'s mesh has explicit axes, leaves the sharding inside `function` to the compiler.

    Args:
        function: Takes arrays only.
        x: Its first axis is the batch.
        batch_axes: Where the batch is in each result, which is then sharded as in `x`.
    """
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return function
    results = jax.tree.map(
        lambda axis: NamedSharding(sharding.mesh, PartitionSpec(*[None] * axis, sharding.spec[0])),
        batch_axes,
    )
    return jax.sharding.auto_axes(function, axes=sharding.mesh.explicit_axes, out_sharding=results)


def mapped_axes() -> list[Any]:
    """The named axes, longer than 1, of any `shard_map`, `pmap` or `vmap` around this call."""
    # Nothing else lists those of `vmap`, and JAX may withdraw this.
    named = getattr(jax.extend.core, "unsafe_get_axis_names_DO_NOT_USE", list)()
    return [name for name in dict.fromkeys([*manual_axes(), *named]) if jax.lax.axis_size(name) > 1]


def manual_axes() -> tuple:
    """Those of `shard_map` and `pmap` alone."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in mesh.manual_axes if mesh.shape[name] > 1)


def checks_variance(axis: Any) -> bool:
    """Whether `axis` is of a `shard_map` with `check_vma=True`."""
    return axis in manual_axes() and varies(jax.lax.axis_index(axis), axis)


def varies(x: Array, axis: Any) -> bool:
    """Whether `check_vma` has marked `x` as differing between the shards of `axis`."""
    return jax.typeof(x) != jax.typeof(jax.lax.psum(x, axis))


def per_shard(function: Callable, shared: Any, *batched: Any) -> Any:
    """`function(shared, *batched)`, on each device's own rows if the mesh has a "batch" axis.

    It is for loops whose steps mix the rows, which the compiler would run whole on every device.
    """
    mesh, rows = jax.sharding.get_abstract_mesh(), len(jax.tree.leaves(batched)[0])
    if BATCH_AXIS not in mesh.auto_axes or rows % mesh.shape[BATCH_AXIS]:
        return function(shared, *batched)
    split = PartitionSpec(BATCH_AXIS)
    specs = (PartitionSpec(), *[split] * len(batched))
    mapped = jax.shard_map(function, in_specs=specs, out_specs=split, axis_names={BATCH_AXIS})
    return mapped(shared, *batched)
