"""Finding nodes by name, kind or place in the graph, and what their components hold."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from flax import nnx

from nnkit._core.modules import modules_of_type
from nnkit.graph import ops
from nnkit.graph.schedule.loops import find_blocks
from nnkit.graph.topology import INPUT_TAGS, Names, Node, Topology, matching
from nnkit.graph.user_code import Function
from nnkit.layers import RuleState


def kind_of(node: Node, components: Mapping[str, Any]) -> str:
    if not isinstance(node.op, ops.Layer | ops.Windowed | ops.Custom | ops.Recurrent):
        return type(node.op).__name__
    module = components[node.op.component]
    function = module.function if isinstance(module, Function) else None
    return getattr(function, "__name__", type(module).__name__)


def weights_of(module: Any) -> dict[str, nnx.Variable]:
    """Its parameters and statistics by path, without the state of training rules or of keys."""
    variables = modules_of_type(module, nnx.Variable).items()
    return {path: x for path, x in variables if not isinstance(x, RuleState | nnx.RngState)}


def find(
    topology: Topology,
    components: Mapping[str, Any],
    pattern: str,
    kind: type | str | None,
    where: Callable[[Node], bool] | None,
    below: Names | None,
) -> list[str]:
    nodes = topology.below(below)
    if "*" in pattern or pattern in nodes:
        names = matching(nodes, pattern)
    else:
        names = [name for name in nodes if name.casefold() == pattern.casefold()]

    def is_kind(node: Node) -> bool:
        if kind is None or isinstance(kind, str):
            return kind in (None, kind_of(node, components), type(node.op).__name__)
        return isinstance(node.op, kind) or isinstance(components.get(node.component or ""), kind)

    return [n for n in names if is_kind(nodes[n]) and (where is None or where(nodes[n]))]


def no_match(topology: Topology, pattern: str, what: str) -> ValueError:
    """The error for a pattern that finds no `what`. A misspelt name raises its own, with a hint."""
    if "*" not in pattern:
        topology.node(pattern)
    return ValueError(f"No {what} matches {pattern!r}.")


def roots(topology: Topology) -> list[str]:
    nodes, consumers = topology.nodes, topology.consumers
    found = {name for name, node in nodes.items() if node.tags - INPUT_TAGS}
    for block in find_blocks(nodes):
        members = set(block.names)
        if members.isdisjoint(found) and all(members.issuperset(consumers[n]) for n in members):
            found.add(block.names[-1])
    return [name for name in nodes if name in found]


def computable_roots(topology: Topology, given: Collection[str]) -> list[str] | None:
    """The other roots that need only the inputs `given`; `None` if there are none."""
    others = (root for root in roots(topology) if root not in given)
    return [root for root in others if set(topology.inputs_of(root)) <= set(given)] or None
