"""A network in nnkit's model file: wiring and settings as JSON, and every array as a tensor."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx

from nnkit import layers
from nnkit._core.budget import limiting_unstored
from nnkit._core.errors import errors_at
from nnkit._core.modules import copy_of, modules_of_type
from nnkit._core.settings import Settings
from nnkit.formats.arguments import checked_arguments, encoded, layer_arguments, layer_kind
from nnkit.formats.native.container import NETWORK, Container, check_tensors, write_container
from nnkit.formats.native.migrations import move_settings_to_layers
from nnkit.formats.reading import check_widths
from nnkit.graph import Draft, Network
from nnkit.graph.build.draft import Absent, Function
from nnkit.graph.ops import OPS
from nnkit.graph.topology import listed
from nnkit.layers.arguments import abstract_layer
from nnkit.layers.preconditioners import Preconditioner
from nnkit.optim import UpdateOptions

_MAX_MISSING_TENSORS = 50_000


class _Node(Settings):
    name: str
    op: str
    arguments: dict[str, Any]
    inputs: list[str]
    tags: list[str]
    width: int


class _Component(Settings):
    """Has a `layer`, or else the name of the user's class or function in `custom`.

    Attributes:
        updates: By the path of each module that has them.
        frozen: The paths of the natural-gradient estimates that are.
        rates: Of each `nnx.Dropout`, since an edit can set them.
    """

    name: str
    layer: dict[str, Any] | None = None
    custom: str | None = None
    updates: dict[str, UpdateOptions] = pydantic.Field(default_factory=dict)
    frozen: list[str] = pydantic.Field(default_factory=list)
    rates: dict[str, float] = pydantic.Field(default_factory=dict)


class _RngStream(Settings):
    generator: str
    key: list[int]
    count: int = pydantic.Field(ge=0, lt=1 << 32)


class _Description(Settings):
    """`ties` maps each further name of a shared variable to the one that it is stored under."""

    nodes: list[_Node]
    components: list[_Component]
    ties: dict[str, str]
    subsampling: int
    custom_vjp: bool
    rngs: _RngStream
    metadata: dict[str, Any]


def save_network(network: Network, path: Path) -> None:
    write_container(path, NETWORK, *stored_form(network))


def stored_form(network: Network) -> tuple[dict[str, Any], dict[str, Any]]:
    """The description and the tensors."""
    tensors, ties, first_names = {}, {}, {}
    for component, module in network.components.items():
        for name, leaf in _leaves(component, module):
            if isinstance(leaf, nnx.Variable) and first_names.setdefault(id(leaf), name) != name:
                ties[name] = first_names[id(leaf)]
            else:
                tensors |= _arrays(name, leaf)
    nodes = network.topology.nodes.values()
    for node in nodes:
        if OPS.get(type(node.op).__name__) is not type(node.op):
            raise ValueError(f"Node {node.name!r} has a user's own op, which cannot be saved.")
    key = network.rngs.key[...]
    description = {
        "nodes": [
            {
                "name": name,
                "op": type(op).__name__,
                "arguments": encoded(op.arguments),
                "inputs": inputs,
                "tags": sorted(tags),
                "width": network.topology.widths[name],
            }
            for name, op, inputs, tags in nodes
        ],
        "components": [_describe_component(*each) for each in network.components.items()],
        "ties": ties,
        "subsampling": network.subsampling,
        "custom_vjp": network.custom_vjp,
        "rngs": {
            "generator": str(jax.random.key_impl(key)),
            "key": jax.random.key_data(key).tolist(),
            "count": int(network.rngs.count[...]),
        },
        "metadata": network.metadata,
    }
    return description, tensors


def network_from(container: Container, custom: Mapping[str, Any] | None) -> Network:
    """With `custom=None`, a user's own components are `Absent`, so it can only be described."""
    description = _Description.parse(container.description, container.path)
    with errors_at(container.path, TypeError, OverflowError):
        network = _build(container, description, custom)
    network.eval()
    return network


def own_components(network: Network) -> dict[str, Any]:
    """What its file needs as `custom`."""
    return {name: each for name, each in network.components.items() if not layers.is_builtin(each)}


def _describe_component(name: str, module: nnx.Module) -> dict[str, Any]:
    updates = {
        path: encoded(each.update)
        for path, each in modules_of_type(module, nnx.Module).items()
        if isinstance(getattr(each, "update", None), UpdateOptions)
    }
    estimates = modules_of_type(module, Preconditioner)
    frozen = [path for path, each in estimates.items() if each.options.frozen]
    rates = {path: float(each.rate) for path, each in modules_of_type(module, nnx.Dropout).items()}
    described = {"name": name, "updates": updates, "frozen": frozen, "rates": rates}
    if layers.is_builtin(module):
        return described | {"layer": encoded(module)}
    function = module.function if isinstance(module, Function) else None
    kind = getattr(function, "__name__", type(module).__name__)
    return described | {"custom": kind}


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _name(prefix: str, path: Any) -> str:
    return prefix + jax.tree_util.keystr(path, simple=True, separator=".")


def _leaves(component: str, module: nnx.Module) -> list[tuple[str, Any]]:
    """Every variable or bare array, under each of its names."""
    found = jax.tree.leaves_with_path(module, _is_variable)
    return [(_name(f"{component}/", path), leaf) for path, leaf in found]


def _arrays(name: str, leaf: Any) -> dict[str, Any]:
    """A component's own random streams are left out, since a network does not use them."""
    if isinstance(leaf, nnx.RngState):
        return {}
    value = leaf.get_value() if _is_variable(leaf) else leaf
    arrays = jax.tree.leaves_with_path(value)
    return {_name(f"{name}." if path else name, path): array for path, array in arrays}


def _build(container: Container, description: _Description, custom: Any) -> Network:
    source, draft = str(container.path), Draft()
    for name, module in _components(container, description, custom):
        draft.add_component(name, module)
    for node in description.nodes:
        if node.op not in OPS:
            raise ValueError(f"node {node.name!r} has the op {node.op!r}; upgrade nnkit.")
        arguments = checked_arguments(OPS[node.op], node.arguments, f"{source}: node {node.name!r}")
        draft.add(node.name, OPS[node.op](**arguments), node.inputs, node.tags)
    stream = description.rngs
    key = jax.random.wrap_key_data(jnp.array(stream.key, jnp.uint32), impl=stream.generator)
    rngs = nnx.RngStream(key, tag="dropout")
    rngs.count.set_value(jnp.uint32(stream.count))
    settings = description.model_dump(include={"subsampling", "custom_vjp", "metadata"})
    settings["metadata"] = move_settings_to_layers(draft, settings["metadata"])
    widths = {node.name: node.width for node in description.nodes}
    topology, components = draft.finish(widths)
    if odd := [name for name, width in widths.items() if topology.widths[name] != width]:
        found = topology.widths[odd[0]]
        raise ValueError(f"node {odd[0]!r} has width {found}, but was saved with {widths[odd[0]]}.")
    check_widths(widths)
    return Network(topology, components, rngs=rngs, **settings)


def _components(container: Container, description: _Description, custom: Any) -> Iterator[tuple]:
    """Each name and module, with its tensors and the settings that no constructor takes."""
    with limiting_unstored():
        modules = _abstract_components(container, description, custom)
    leaves = dict(pair for each in modules.items() for pair in _leaves(*each))
    stored = {name: leaf for name, leaf in leaves.items() if name not in description.ties}
    arrays = {name: _arrays(name, leaf) for name, leaf in stored.items()}
    shapes = {name: jnp.shape(array) for each in arrays.values() for name, array in each.items()}
    check_tensors(container, shapes)
    filled = {name: _filled(leaf, arrays[name], container) for name, leaf in stored.items()}
    for name, first in description.ties.items():
        if name not in leaves or first not in stored or leaves[name].shape != stored[first].shape:
            raise ValueError(f"{name!r} cannot be tied to {first!r}.")
        filled[name] = filled[first]

    for component in description.components:
        name, abstract = component.name, modules[component.name]
        structure = jax.tree.structure(abstract, _is_variable)
        module = structure.unflatten([filled[key] for key, _ in _leaves(name, abstract)])
        for path, each in modules_of_type(module, nnx.Module).items():
            if path in component.updates:
                each.update = component.updates[path]
            if path in component.rates:
                each.rate = component.rates[path]
            if path in component.frozen and isinstance(each, Preconditioner):
                each.options = dataclasses.replace(each.options, frozen=True)
        yield name, module


def _abstract_components(
    container: Container, description: _Description, custom: Any
) -> dict[str, Any]:
    """Abstract, so that nothing is drawn or allocated on the word of a header alone."""
    source, components = str(container.path), description.components
    own = {each.name: each.custom or "" for each in components if each.layer is None}
    if custom is None:
        custom = {name: _absent(name, kind, container, description) for name, kind in own.items()}
    if missing := [name for name in own if name not in custom]:
        kinds = ", ".join(f"{name!r}: <{own[name]}>" for name in missing[:12])
        raise ValueError(f"has components of a user's own; load it with custom={{{kinds}}}.")
    if extra := [name for name in custom if name not in own]:
        raise ValueError(f"has no user's own component {listed(extra)}; it has [{listed(own)}].")
    modules, known, unclaimed = {}, {}, len(container.tensors) + len(description.ties)
    for each in components:
        if each.layer is None:
            given = custom[each.name]
            if isinstance(given, type) or not (callable(given) or isinstance(given, Absent)):
                raise ValueError(
                    f"custom[{each.name!r}] is {given!r}, expected a module or function."
                )
            is_module = isinstance(given, nnx.Module)
            modules[each.name] = copy_of(given) if is_module else Function(given)
            continue
        if (text := json.dumps(each.layer)) not in known:
            known[text] = _abstract_layer(each.layer, f"{source}: component {each.name!r}")
        modules[each.name] = known[text]
        unclaimed -= len(jax.tree.leaves(known[text]))
        if unclaimed < -_MAX_MISSING_TENSORS:
            raise ValueError(f"lacks over {_MAX_MISSING_TENSORS:,} of its components' tensors.")
    return modules


def _absent(name: str, kind: str, container: Container, description: _Description) -> nnx.Module:
    stored = [*container.tensors, *description.ties]
    arrays = {
        each.removeprefix(f"{name}/"): container.tensors.get(description.ties.get(each, each))
        for each in stored
        if each.rpartition("/")[0] == name
    }
    return type(kind, (Absent,), {})(arrays)


def _abstract_layer(spec: dict[str, Any], source: str) -> nnx.Module:
    spec = dict(spec)
    kind = layer_kind(spec.pop("type", None), source)
    with errors_at(source, TypeError):
        return abstract_layer(kind, layer_arguments(kind, spec, source, abstract_layer))


def _filled(leaf: Any, arrays: dict[str, Any], container: Container) -> Any:
    if isinstance(leaf, nnx.RngKey):
        return leaf.replace(jax.random.split(jax.random.key(0), leaf.shape))
    if isinstance(leaf, nnx.RngState):
        return leaf.replace(jnp.zeros(leaf.shape, leaf.dtype))
    values = [_array(container.tensors[name], like) for name, like in arrays.items()]
    if not _is_variable(leaf):
        return values[0]
    return leaf.replace(jax.tree.structure(leaf.get_value()).unflatten(values))


def _array(tensor: np.ndarray, like: Any) -> jax.Array:
    """Floating-point weights keep the precision that they were saved in."""
    floating = all(jnp.issubdtype(jnp.result_type(each), jnp.floating) for each in (tensor, like))
    return jax.device_put(tensor if floating else tensor.astype(jnp.result_type(like)))
