"""Edits of a network's wiring. Each returns a new network, or raises if that would be faulty."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from nnkit._core.modules import copy_of
from nnkit.graph import ops
from nnkit.graph.base import Graph, Names
from nnkit.graph.build.draft import Draft, check_name
from nnkit.graph.edit.lstm_wiring import wire_lstm
from nnkit.graph.topology import Node, below, checked_tags, listed
from nnkit.layers import LSTM, Vector

_INPUT_TAGS = frozenset({"feature", "label"})


class Editable(Graph):
    """A new node's `what` is an op, a vector to train, or anything that `Builder.layer` takes."""

    def add(
        self,
        name: str,
        what: Any,
        /,
        inputs: Names = (),
        tags: Names = (),
        *,
        rngs: nnx.Rngs | None = None,
        **arguments: Any,
    ) -> Self:
        draft = self.draft(rngs)
        draft.add(name, self._op(draft, name, what, arguments), self._listed(inputs), tags)
        return self.finished(draft)

    def add_feature(self, name: str, features: int, *, per_sequence: bool = False) -> Self:
        return self.add(name, ops.Input(features, per_sequence), tags="feature")

    def insert(
        self,
        after: str,
        name: str,
        what: Any,
        /,
        *,
        before: Names | None = None,
        rngs: nnx.Rngs | None = None,
        **arguments: Any,
    ) -> Self:
        """Puts a node between `after` and the readers `before`.

        By default that is all its readers, and the new node also takes over its output tags.
        """
        old, draft = self.node(after), self.draft(rngs)
        readers = self.parents(old.name) if before is None else self._resolved(before)
        if strangers := [each for each in readers if old.name not in self.node(each).inputs]:
            raise ValueError(f"{old.name!r} is not an input of {listed(strangers)}.")
        moved = old.tags - _INPUT_TAGS if before is None else frozenset()
        draft.nodes[old.name] = old._replace(tags=old.tags - moved)
        draft.redirect({old.name: name}, readers)
        draft.add(name, self._op(draft, name, what, arguments), [old.name], moved)
        return self.finished(draft)

    def replace(
        self,
        name: str,
        what: Any,
        /,
        inputs: Names | None = None,
        *,
        rngs: nnx.Rngs | None = None,
        **arguments: Any,
    ) -> Self:
        """Changes what a node, leaf or criterion computes. It keeps its readers and its tags.

        It keeps its inputs too, unless others are given or it becomes a leaf.
        """
        old, draft = self.node(name), self.draft(rngs)
        op = self._op(draft, old.name, what, arguments)
        if inputs is None:
            inputs = old.inputs if op.arity[1] else ()
        tags = old.tags - _INPUT_TAGS
        if isinstance(op, ops.Input):
            tags |= old.tags & _INPUT_TAGS or {"feature"}
        draft.nodes[old.name] = Node(old.name, op, self._listed(inputs), tags)
        if (
            old.component
            and isinstance(op, ops.ComponentOp)
            and op.component not in self.components
        ):
            draft.components = draft.used_components()
            draft.rename_components({op.component: old.name})
        return self.finished(draft)

    def connect(self, name: str, inputs: Names) -> Self:
        """Gives a node other inputs."""
        return self.replace(name, self.node(name).op, inputs)

    def copy_inputs(self, source: str, target: str) -> Self:
        return self.connect(target, self.node(source).inputs)

    def delete(self, names: Names) -> Self:
        """Removes nodes. One that is still read must have one input, which its readers then get."""
        doomed, draft = dict.fromkeys(self._resolved(names)), self.draft()
        bypasses = {}
        for name in doomed:
            if readers := [each for each in self.parents(name) if each not in doomed]:
                source, seen = name, set()
                while source in doomed:
                    sources = self.node(source).sources
                    if len(sources) != 1 or source in seen:
                        raise ValueError(
                            f"Node {source!r} cannot be deleted: {listed(readers)} would need it, "
                            "and it has no single input to take its place."
                        )
                    seen.add(source)
                    source = sources[0]
                bypasses[name] = source
            del draft.nodes[name]
        for name in set(doomed) & set(self.tagged("output")):
            sources = self.node(name).sources
            if len(sources) == 1 and (heir := draft.nodes.get(bypasses.get(name, sources[0]))):
                draft.nodes[heir.name] = heir._replace(tags=heir.tags | {"output"})
        draft.redirect(bypasses)
        return self.finished(draft)

    def prune(self, roots: Names | None = None) -> Self:
        """Keeps only what `roots` need; by default, the outputs, criteria and evaluations."""
        if roots is None:
            roots = self.find(where=lambda node: bool(node.tags - _INPUT_TAGS))
        draft = self.draft()
        draft.nodes = dict(self._below(roots))
        if not draft.nodes:
            raise ValueError("Nothing would be left: tag a node, or name the roots to keep.")
        return self.finished(draft)

    def rename(self, old: str, new: str) -> Self:
        """Renames a node, and a component that has its name."""
        old, draft = self.node(old).name, self.draft()
        check_name(new)
        if new in draft.nodes and new != old:
            raise ValueError(f"There would be two nodes named {new!r}.")
        nodes = (
            node._replace(name=new) if node.name == old else node for node in draft.nodes.values()
        )
        draft.nodes = {node.name: node for node in nodes}
        draft.redirect({old: new})
        if self.node(old).component == old:
            draft.rename_components({old: new})
        return self.finished(draft)

    def retag(self, name: str, add: Names = (), remove: Names = ()) -> Self:
        node, draft = self.node(name), self.draft()
        tags = (node.tags - checked_tags(remove)) | checked_tags(add)
        draft.nodes[node.name] = node._replace(tags=tags)
        return self.finished(draft)

    def copy_node(
        self, name: str, new_name: str, *, source: Graph | None = None, share: bool = False
    ) -> Self:
        """Copies a node of `source`, or of this network. It reads the nodes of the same names here.

        Args:
            share: Within one network, use the same component rather than a copy.
        """
        node = (source or self).node(name)
        return self._copied(source, [node], {node.name: new_name}, share)

    def copy_subtree(
        self,
        root: str,
        prefix: str,
        *,
        source: Graph | None = None,
        inputs: Mapping[str, str] | None = None,
        share: bool = False,
    ) -> Self:
        """Copies `root` and all below it, with `prefix` before each name. See `copy_node`.

        Args:
            inputs: Nodes not to copy, and the nodes here that take their places. By default an
                input is replaced by the node of its name, if there is one.
        """
        origin = source or self
        nodes = origin.topology.nodes
        names = {
            name: name
            for name, node in nodes.items()
            if isinstance(node.op, ops.Input) and name in self.topology.nodes
        }
        names |= {origin.node(old).name: self.node(new).name for old, new in (inputs or {}).items()}
        cut = nodes | {name: Node(name, ops.Identity()) for name in names}
        copied = [n for n in below(cut, [origin.node(root).name]).values() if n.name not in names]
        return self._copied(
            source, copied, names | {n.name: prefix + n.name for n in copied}, share
        )

    def expand_lstm(self, pattern: str = "*") -> Self:
        """Rewires the matching `nnkit.LSTM` nodes from primitive ones, with the same results."""
        draft = self.draft()
        wire_lstm(draft, self._matched(pattern, "LSTM", kind=LSTM))
        return self.finished(draft)

    def with_metadata(self, **values: Any) -> Self:
        return self.finished(self.draft(), metadata=self.metadata | values)

    def _copied(
        self, source: Graph | None, nodes: list[Node], names: Mapping[str, str], share: bool
    ) -> Self:
        if share and source not in (None, self):
            raise ValueError("Two networks cannot share a component; leave out share.")
        draft, stored = self.draft(), {}
        copies = {} if share else copy_of((source or self)._components_of(n.name for n in nodes))
        for node in nodes:
            op, name = node.op, names[node.name]
            if isinstance(op, ops.ComponentOp) and not share:
                if op.component not in stored:
                    free = draft.unused(name, draft.components)
                    stored[op.component] = draft.add_component(free, copies[op.component])
                op = replace(op, component=stored[op.component])
            sources = [names.get(each, each) for each in node.inputs]
            draft.add(name, op, sources, node.tags & _INPUT_TAGS)
        return self.finished(draft)

    def _op(self, draft: Draft, name: str, what: Any, arguments: dict[str, Any]) -> ops.Op:
        if isinstance(what, np.ndarray | jax.Array | list):
            return draft.op_for(name, Vector.from_values(np.asarray(what), **arguments))
        if isinstance(what, nnx.Module):
            own = [stored for stored, each in self.components.items() if each is what]
            what = own[0] if own else copy_of(what)
        return draft.op_for(name, what, **arguments)

    @staticmethod
    def _listed(names: str | Iterable[str]) -> tuple[str, ...]:
        return (names,) if isinstance(names, str) else tuple(names)
