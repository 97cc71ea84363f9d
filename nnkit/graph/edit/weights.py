"""Drawing a draft's weights anew, or taking them from another network."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx

from nnkit import layers
from nnkit._core.modules import modules_of_type
from nnkit.graph import ops
from nnkit.graph.build.draft import Draft
from nnkit.graph.inspect.queries import weights_of
from nnkit.graph.topology import Topology
from nnkit.layers.arguments import construct


def reinitialise(
    draft: Draft, nodes: list[str], rngs: nnx.Rngs, initializer: Callable | None
) -> None:
    for name, module in draft.used_components(nodes).items():
        if initializer is not None:
            for each in modules_of_type(module, nnx.Param).values():
                each.set_value(initializer(rngs.params(), each.shape, each.dtype))
        elif layers.is_builtin(module):
            nnx.update(module, nnx.state(_fresh(module, rngs), nnx.Not(nnx.RngState)))
        else:
            raise ValueError(f"Component {name!r} is not an nnkit layer; pass an initializer.")


def reload(draft: Draft, nodes: list[str], source: Topology, components: Mapping[str, Any]) -> None:
    for name, module in draft.used_components(nodes).items():
        own, theirs = weights_of(module), weights_of(components.get(name, {}))
        for path in sorted(own.keys() | theirs.keys()):
            shapes = [each[path].shape if path in each else "missing" for each in (own, theirs)]
            if shapes[0] != shapes[1]:
                where = f"{name}.{path}"
                raise ValueError(f"{where!r} is {shapes[0]} here, and {shapes[1]} in source.")
            own[path].set_value(jnp.array(theirs[path].get_value(), own[path].dtype))
    ready = {node.component: getattr(node.op, "ready", True) for node in source.nodes.values()}
    for name in nodes:
        if isinstance(op := draft.nodes[name].op, ops.Precomputed):
            draft.change(name, op=replace(op, ready=ready[op.component]))


def _fresh(module: Any, rngs: nnx.Rngs) -> nnx.Module:
    arguments = module.constructor_arguments()
    if isinstance(module, layers.Composite):
        arguments["components"] = [_fresh(child, rngs) for child in module.components]
    return construct(type(module), arguments, rngs)
