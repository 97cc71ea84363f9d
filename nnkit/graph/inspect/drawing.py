"""A network as a Graphviz picture: loops are clusters, and delays are labels on edges."""

import html
import importlib
from dataclasses import dataclass
from pathlib import Path

from nnkit._core.errors import InputError
from nnkit._core.files import write_atomically
from nnkit.graph import ops
from nnkit.graph.base import Graph
from nnkit.graph.inspect.describing import describe_loop, describe_op
from nnkit.graph.topology import Node

PICTURE_FORMATS = "svg", "png", "pdf"
# Laying a graph out takes more than linear time.
MAX_DRAWN_NODES = 3000
_COLOURS = {
    "feature": "#cfe8ff",
    "label": "#fff3c4",
    "criterion": "#ffd6d6",
    "evaluation": "#e8dcff",
    "output": "#d3f5d3",
}


@dataclass(frozen=True, repr=False)
class Drawing:
    """Shows itself in a notebook. Pictures need the `plot` extra; `dot` is their source."""

    dot: str
    nodes: int

    def render(self, picture_format: str = "svg") -> bytes:
        if self.nodes > MAX_DRAWN_NODES:
            raise InputError(
                f"{self.nodes:,} nodes are more than the {MAX_DRAWN_NODES:,} that can be laid out; "
                "prune the network, or save it as .dot."
            )
        try:
            graphviz = importlib.import_module("pygraphviz")
        except ImportError as error:
            raise InputError("Pictures need pygraphviz: install nnkit's plot extra.") from error
        return graphviz.AGraph(string=self.dot).draw(format=picture_format, prog="dot")

    def save(self, path: str | Path) -> None:
        """The suffix gives the format."""
        path = Path(path)
        suffix = path.suffix.lower().removeprefix(".")
        if suffix not in (*PICTURE_FORMATS, "dot"):
            raise InputError(f"{path}: expected a name ending in .svg, .png, .pdf or .dot.")
        write_atomically(path, self.dot.encode() if suffix == "dot" else self.render(suffix))

    def __repr__(self) -> str:
        return f"Drawing({self.nodes} nodes)"

    def _repr_svg_(self) -> str:
        return self.render().decode()


def draw(graph: Graph) -> Drawing:
    nodes = graph.topology.nodes
    on_edges = {name for name, node in nodes.items() if _is_edge(graph, node)}
    # Numbers, so that a user's text is only ever inside an escaped label.
    ids = {name: f"n{index}" for index, name in enumerate(nodes) if name not in on_edges}
    lines = [
        "digraph network {",
        'node [shape=box, style="rounded,filled", fillcolor=white, fontname="sans-serif"];',
        'edge [fontname="sans-serif", fontsize=11];',
    ]
    lines += [f"{ids[name]} [{_attributes(graph, nodes[name])}];" for name in ids]
    for number, block in enumerate(graph.loops(), start=1):
        members = " ".join(f"{ids[name]};" for name in block.names if name in ids)
        label = f'label="loop {describe_loop(number, block)}"; fontname="sans-serif";'
        lines.append(f'subgraph cluster_{number} {{ {label} bgcolor="#f2f2f2"; {members} }}')
    for name in ids:
        for source in nodes[name].inputs:
            style = ["style=dotted"] if nodes[name].op.timeless else []
            shifted = nodes[source] if source in on_edges else nodes[name]
            if isinstance(op := shifted.op, ops.Delay | ops.Offset) and op.shift:
                fill = f", fill {op.fill:g}" if isinstance(op, ops.Delay) and op.fill else ""
                style = ["style=dashed", f'label=" t{op.shift:+}{fill}"']
            origin = shifted.inputs[0] if source in on_edges else source
            lines.append(f"{ids[origin]} -> {ids[name]} [{', '.join(style)}];")
    return Drawing("\n".join([*lines, "}", ""]), len(ids))


def _is_edge(graph: Graph, node: Node) -> bool:
    """A delay is drawn as edges alone, unless that would hide a tag or join two delays."""

    def shifts(name: str) -> bool:
        return isinstance(op := graph.node(name).op, ops.Delay | ops.Offset) and op.shift != 0

    readers = graph.parents(node.name)
    neighbours = [*node.inputs, *readers]
    return (
        shifts(node.name) and bool(readers) and not node.tags and not any(map(shifts, neighbours))
    )


def _attributes(graph: Graph, node: Node) -> str:
    name, kind = (
        html.escape(text).replace("\\", "\\\\")
        for text in (node.name, describe_op(graph, node.name))
    )
    detail = f'<font point-size="10">{kind}, {graph.width(node.name)}</font>'
    colours = [colour for tag, colour in _COLOURS.items() if tag in node.tags]
    return f"label=<<b>{name}</b><br/>{detail}>" + "".join(
        f', fillcolor="{c}"' for c in colours[:1]
    )
