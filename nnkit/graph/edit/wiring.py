"""Edits of a draft's nodes. A `topology` is that of the network which the draft was made from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnkit._core.modules import copy_of
from nnkit.graph import ops
from nnkit.graph.build.draft import Draft, check_name
from nnkit.graph.topology import INPUT_TAGS, Names, Node, Topology, as_names, below, listed
from nnkit.layers import Vector


def op_for(
    draft: Draft, originals: Mapping[str, Any], name: str, what: Any, arguments: dict[str, Any]
) -> ops.Op:
    """A module among the `originals` of the draft's components is shared, and any other copied."""
    if isinstance(what, np.ndarray | jax.Array | list):
        return draft.op_for(name, Vector.from_values(np.asarray(what), **arguments))
    if isinstance(what, nnx.Module):
        own = [stored for stored, each in originals.items() if each is what]
        what = own[0] if own else copy_of(what)
    return draft.op_for(name, what, **arguments)


def insert(
    draft: Draft, topology: Topology, old: Node, name: str, op: ops.Op, before: Names | None
) -> None:
    readers = topology.consumers[old.name] if before is None else topology.resolve(before)
    if strangers := [each for each in readers if old.name not in topology.nodes[each].inputs]:
        raise ValueError(f"{old.name!r} is not an input of {listed(strangers)}.")
    moved = old.tags - INPUT_TAGS if before is None else frozenset()
    draft.retag(old.name, remove=moved)
    draft.redirect({old.name: name}, readers)
    draft.add(name, op, [old.name], moved)


def replace(draft: Draft, old: Node, op: ops.Op, inputs: Names | None) -> None:
    if inputs is None:
        inputs = old.inputs if op.arity[1] else ()
    tags = old.tags - INPUT_TAGS
    if isinstance(op, ops.Input):
        tags |= old.tags & INPUT_TAGS or {"feature"}
    draft.nodes[old.name] = Node(old.name, op, as_names(inputs), tags)
    if old.component and isinstance(op, ops.ComponentOp) and op.component not in draft.inherited():
        draft.components = draft.used_components()
        draft.rename_components({op.component: old.name})


def delete(draft: Draft, topology: Topology, names: Sequence[str]) -> None:
    doomed, bypasses = set(names), {}
    for name in names:
        if readers := [each for each in topology.consumers[name] if each not in doomed]:
            source, seen = name, set()
            while source in doomed:
                sources = topology.nodes[source].sources
                if len(sources) != 1 or source in seen:
                    raise ValueError(
                        f"Node {source!r} cannot be deleted: {listed(readers)} would need it, "
                        "and it has no single input to take its place."
                    )
                seen.add(source)
                source = sources[0]
            bypasses[name] = source
        del draft.nodes[name]
    for name in doomed.intersection(topology.tagged["output"]):
        sources = topology.nodes[name].sources
        if len(sources) == 1 and (heir := bypasses.get(name, sources[0])) in draft.nodes:
            draft.retag(heir, "output")
    draft.redirect(bypasses)


def prune(draft: Draft, topology: Topology, roots: Names | None) -> None:
    if roots is None:
        roots = [name for name, node in draft.nodes.items() if node.tags - INPUT_TAGS]
    draft.nodes = topology.below(roots)
    if not draft.nodes:
        raise ValueError("Nothing would be left: tag a node, or name the roots to keep.")


def rename(draft: Draft, old: Node, new: str) -> None:
    check_name(new)
    if new in draft.nodes and new != old.name:
        raise ValueError(f"There would be two nodes named {new!r}.")
    draft.nodes[old.name] = old._replace(name=new)
    draft.nodes = {node.name: node for node in draft.nodes.values()}
    draft.redirect({old.name: new})
    if old.component == old.name:
        draft.rename_components({old.name: new})


def subtree(
    source: Topology, root: str, prefix: str, target: Topology, inputs: Mapping[str, str]
) -> tuple[list[Node], dict[str, str]]:
    """The nodes to copy, and the names in `target` of those and of all that they read."""
    names = {
        name: name
        for name, node in source.nodes.items()
        if isinstance(node.op, ops.Input) and name in target.nodes
    }
    names |= {source.node(old).name: target.node(new).name for old, new in inputs.items()}
    cut = source.nodes | {name: Node(name, ops.Identity()) for name in names}
    copied = [n for n in below(cut, source.resolve(root)).values() if n.name not in names]
    return copied, names | {node.name: prefix + node.name for node in copied}


def add_copies(
    draft: Draft, nodes: list[Node], names: Mapping[str, str], copies: Mapping[str, Any]
) -> None:
    """A node whose component is not among the `copies` shares the draft's own."""
    stored = {}
    for node in nodes:
        op, name = node.op, names[node.name]
        if isinstance(op, ops.ComponentOp) and op.component in copies:
            if op.component not in stored:
                stored[op.component] = draft.add_numbered(name, copies[op.component])
            op = dataclasses.replace(op, component=stored[op.component])
        draft.add(name, op, [names.get(each, each) for each in node.inputs], node.tags & INPUT_TAGS)
