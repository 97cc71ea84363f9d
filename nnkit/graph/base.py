"""What a network holds, and the questions that can be asked of it."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from nnkit._core.checks import check_size
from nnkit._core.modules import copy_of, modules_of_type
from nnkit.graph import ops
from nnkit.graph.build.draft import Draft, Function
from nnkit.graph.metadata import KaldiMetadata
from nnkit.graph.schedule.loops import Block, find_blocks
from nnkit.graph.signature import Signature, signature_of
from nnkit.graph.topology import Node, Topology, below, checked_tags, look_up, matching
from nnkit.layers.module import Module

Names = str | Iterable[str]


class Graph(Module):
    """Nodes, and the components that they name. `nnkit.Builder` makes one.

    Attributes:
        components: Each module once, by name.
        subsampling: What a call uses unless it is told otherwise.
        custom_vjp: Use the tuned loop. Turn it off for `jax.jvp` or second derivatives.
        rngs: The stream that every random component's draws come from.
    """

    def __init__(
        self,
        topology: Topology,
        components: Mapping[str, nnx.Module],
        *,
        subsampling: int = 1,
        custom_vjp: bool = True,
        metadata: Mapping[str, Any] | None = None,
        rngs: nnx.RngStream,
    ):
        check_size("subsampling", subsampling)
        self.topology, self.subsampling, self.custom_vjp = topology, subsampling, custom_vjp
        self.components: dict[str, Any] = nnx.data(dict(components))
        self.rngs, self.deterministic = rngs, False
        self._metadata = json.dumps(dict(metadata or {}), default=_plain)

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the JSON values that are saved with the network, such as its tokens."""
        return json.loads(self._metadata)

    @property
    def kaldi(self) -> KaldiMetadata:
        """What the network keeps of a Kaldi file, such as its transition model and priors."""
        return KaldiMetadata.of(self.metadata)

    def signature(self, outputs: Names | None = None) -> Signature:
        """Finds the input of features and any i-vector that some outputs need.

        Args:
            outputs: The nodes to read. By default, the output named `output`, or else the first.

        Returns:
            The names of the input, the i-vector and the outputs.

        Raises:
            ValueError: There is no output, or the inputs are not one of frames and at most one
                i-vector.
        """
        names = self.topology.main_output if outputs is None else self._resolved(outputs)
        return signature_of(self.topology, names)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode.

        Args:
            deterministic: Whether the layers that an edit adds are in inference mode.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def names(self) -> list[str]:
        """The nodes, in the order in which they were added."""
        return list(self.topology.nodes)

    def node(self, name: str) -> Node:
        return self.topology.nodes[look_up(self.topology.nodes, str(name))]

    def width(self, name: str) -> int:
        return self.topology.widths[self.node(name).name]

    def layer(self, name: str) -> Any:
        """A node's component."""
        node = self.node(name)
        if node.component is None:
            raise ValueError(f"Node {node.name!r} is a {self.kind(name)}, which has no component.")
        return self.components[node.component]

    def kind(self, name: str) -> str:
        """The name of a node's layer or function, or else of its op."""
        op = self.node(name).op
        if not isinstance(op, ops.Layer | ops.Windowed | ops.Custom | ops.Recurrent):
            return type(op).__name__
        module = self.components[op.component]
        function = module.function if isinstance(module, Function) else None
        return getattr(function, "__name__", type(module).__name__)

    def tagged(self, tag: str) -> list[str]:
        checked_tags(tag)
        return list(self.topology.tagged[tag])

    def find(
        self,
        pattern: str = "*",
        *,
        kind: type | str | None = None,
        where: Callable[[Node], bool] | None = None,
        below: Names | None = None,
    ) -> list[str]:
        """The nodes that meet every condition.

        Args:
            pattern: `*` stands for any text.
            kind: The class of the op or of the component, or the name that `kind` gives.
            where: Any other test.
            below: Only these nodes, and those that they depend on.
        """
        nodes = self._below(below)
        if "*" in pattern:
            names = matching(nodes, pattern)
        else:
            alike = [name for name in nodes if name.casefold() == pattern.casefold()]
            names = [pattern] if pattern in self.topology.nodes and pattern in nodes else alike

        def is_kind(node: Node) -> bool:
            if kind is None or isinstance(kind, str):
                return kind in (None, self.kind(node.name), type(node.op).__name__)
            return isinstance(node.op, kind) or isinstance(self._component(node), kind)

        return [n for n in names if is_kind(nodes[n]) and (where is None or where(nodes[n]))]

    def parents(self, name: str) -> list[str]:
        """The nodes that read this one."""
        return list(self.topology.consumers[self.node(name).name])

    def roots(self) -> list[str]:
        """The outputs, criteria and evaluations, and any other node or loop that none reads."""
        nodes, consumers = self.topology.nodes, self.topology.consumers
        roots = {name for name, node in nodes.items() if node.tags - {"feature", "label"}}
        for block in find_blocks(nodes):
            members = set(block.names)
            if members.isdisjoint(roots) and all(members.issuperset(consumers[n]) for n in members):
                roots.add(block.names[-1])
        return [name for name in nodes if name in roots]

    def inputs_of(self, outputs: Names) -> list[str]:
        """The inputs that a run of `outputs` needs."""
        nodes = below(self.topology.nodes, self._resolved(outputs), run=True)
        return [name for name, node in nodes.items() if isinstance(node.op, ops.Input)]

    def parameters_of(self, outputs: Names | None = None) -> dict[str, nnx.Param]:
        """The trained weights below `outputs`, by component and attribute."""
        return modules_of_type(self._components_of(self._below(outputs)), nnx.Param)

    def evaluation_order(self, outputs: Names | None = None) -> list[str]:
        """A loop's nodes are together, in the order of a step."""
        nodes = self.topology.nodes
        nodes = nodes if outputs is None else below(nodes, self._resolved(outputs), run=True)
        return [name for block in find_blocks(nodes) for name in block.names]

    def loops(self) -> list[Block]:
        return [block for block in find_blocks(self.topology.nodes) if block.direction]

    def draft(self, rngs: nnx.Rngs | None = None) -> Draft:
        """A copy to change. `finished` makes a network of it."""
        if rngs is None:
            # From the wiring too, so that one edit after another does not draw the same weights.
            wiring = zlib.crc32("\n".join(self.topology.nodes).encode())
            rngs = nnx.Rngs(jax.random.fold_in(self.rngs.key[...], np.uint32(wiring)))
        return Draft(self.topology.nodes.values(), copy_of(self.components), rngs)

    def finished(self, draft: Draft, **changes: Any) -> Self:
        """With this network's settings, apart from `changes`. New layers take on its mode."""
        settings = {"subsampling": self.subsampling, "custom_vjp": self.custom_vjp}
        settings |= {"metadata": self.metadata, "rngs": copy_of(self.rngs)}
        network = type(self)(*draft.finish(), **settings | changes)
        network.deterministic = self.deterministic
        if self.deterministic:
            for name in network.components.keys() - draft.inherited():
                network.components[name].eval()
        return network

    def _resolved(self, names: Names) -> tuple[str, ...]:
        names = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        return tuple(dict.fromkeys(self.node(name).name for name in names))

    def _below(self, roots: Names | None) -> Mapping[str, Node]:
        nodes = self.topology.nodes
        return nodes if roots is None else below(nodes, self._resolved(roots))

    def _component(self, node: Node) -> Any:
        return self.components.get(node.component or "")

    def _components_of(self, names: Iterable[str]) -> dict[str, Any]:
        used = (self.topology.nodes[name].component for name in names)
        return {name: self.components[name] for name in used if name is not None}

    def _matched(self, pattern: str, what: str = "node", **conditions: Any) -> list[str]:
        if found := self.find(pattern, **conditions):
            return found
        if "*" not in pattern:
            self.node(pattern)
        raise ValueError(f"No {what} matches {pattern!r}.")


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        raise ValueError(f"metadata has a {type(value).__name__}, which JSON cannot hold.")
    return value.tolist()
