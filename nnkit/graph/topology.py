"""A network's wiring: named nodes, frozen and hashable."""

import difflib
import fnmatch
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from nnkit.graph.ops import ComponentOp, Identity, Input, Offset, Op

TAGS = "feature", "label", "criterion", "evaluation", "output"
INPUT_TAGS = frozenset({"feature", "label"})
Names = str | Iterable[str]


class Node(NamedTuple):
    """One vertex of a network's graph: an op, and the nodes that it reads.

    Attributes:
        name: Its name, which no other node of the network has.
        op: What it computes.
        inputs: The names of the nodes that it reads, in order.
        tags: Any of `feature`, `label`, `criterion`, `evaluation` and `output`.
    """

    name: str
    op: Op
    inputs: tuple[str, ...] = ()
    tags: frozenset[str] = frozenset()

    @property
    def component(self) -> str | None:
        """The name of the component that it applies, if it has one."""
        return self.op.component if isinstance(self.op, ComponentOp) else None

    @property
    def sources(self) -> tuple[str, ...]:
        """The inputs that a run computes. A precomputed node has none."""
        return () if self.op.timeless else self.inputs


class Topology:
    """Nodes in the order in which they were added, with the width of each."""

    def __init__(self, nodes: Iterable[Node], widths: Mapping[str, int]):
        self.nodes = {node.name: node for node in nodes}
        self.widths = dict(widths)
        self._key = tuple((node, widths[name]) for name, node in self.nodes.items())
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Topology) and self._key == other._key)

    def __repr__(self) -> str:
        return f"Topology({len(self.nodes)} nodes)"

    @cached_property
    def consumers(self) -> dict[str, list[str]]:
        return consumers_of(self.nodes)

    @cached_property
    def tagged(self) -> dict[str, tuple[str, ...]]:
        return {tag: tuple(n.name for n in self.nodes.values() if tag in n.tags) for tag in TAGS}

    @property
    def main_output(self) -> tuple[str, ...]:
        """The output named so, as in Kaldi, or else the first. Empty if there is none."""
        outputs = self.tagged["output"]
        return ("output",) if "output" in outputs else outputs[:1]

    def node(self, name: str) -> Node:
        return self.nodes[look_up(self.nodes, str(name))]

    def resolve(self, names: Names) -> tuple[str, ...]:
        """The names as they are stored, each once."""
        return tuple(dict.fromkeys(self.node(name).name for name in as_names(names)))

    def below(self, roots: Names | None, *, run: bool = False) -> dict[str, Node]:
        """As the function of this name; all the nodes if `roots` is `None`."""
        return self.nodes if roots is None else below(self.nodes, self.resolve(roots), run=run)

    def inputs_of(self, outputs: Names) -> list[str]:
        nodes = self.below(outputs, run=True)
        return [name for name, node in nodes.items() if isinstance(node.op, Input)]


def as_names(names: Names) -> tuple[str, ...]:
    return tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)


def components_of(nodes: Iterable[Node], components: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the nodes apply, in the order of the nodes."""
    used = (node.component for node in nodes)
    return {name: components[name] for name in used if name is not None and name in components}


def consumers_of(nodes: Mapping[str, Node]) -> dict[str, list[str]]:
    consumers: dict[str, list[str]] = {name: [] for name in nodes}
    for name, node in nodes.items():
        for source in dict.fromkeys(node.inputs):
            consumers[source].append(name)
    return consumers


def below(nodes: Mapping[str, Node], roots: Iterable[str], *, run: bool = False) -> dict[str, Node]:
    """The `roots` and all that they depend on or, if `run`, all that a run of them computes."""
    seen, pending = set(roots), list(roots)
    while pending:
        node = nodes[pending.pop()]
        fresh = set(node.sources if run else node.inputs) - seen
        seen |= fresh
        pending += fresh
    return {name: node for name, node in nodes.items() if name in seen}


def look_through(nodes: Mapping[str, Node], name: str) -> tuple[Node, str | None]:
    """The node behind any that only rename or delay it, and the one of those that reads it."""
    node, reader = nodes[name], None
    while isinstance(node.op, Identity | Offset):
        node, reader = nodes[node.inputs[0]], node.name
    return node, reader


def look_up(names: Mapping[str, object], name: str, what: str = "node") -> str:
    """The name as it is stored. Case matters only where two names differ by it."""
    if name in names:
        return name
    alike = [each for each in names if each.casefold() == str(name).casefold()]
    if len(alike) == 1:
        return alike[0]
    close = alike or difflib.get_close_matches(str(name), names, n=1)
    hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else "."
    raise ValueError(f"There is no {what} {name!r}{hint}")


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """`*` stands for any text. Every other character stands for itself."""
    escaped = pattern.replace("[", "[[]").replace("?", "[?]")
    return [name for name in names if fnmatch.fnmatchcase(name, escaped)]


def checked_tags(tags: Names) -> frozenset[str]:
    tags = frozenset(as_names(tags))
    if unknown := sorted(tags.difference(TAGS)):
        raise ValueError(f"{unknown[0]!r} is not a tag; the tags are {', '.join(TAGS)}.")
    return tags


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
