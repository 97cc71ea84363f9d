"""A network as a Graphviz picture: loops are clusters, and delays are labels on edges."""

import html
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError
from nnkit._core.files import write_atomically
from nnkit.graph import ops
from nnkit.graph.inspect.describing import describe_op, with_loop_labels
from nnkit.graph.schedule.loops import find_blocks
from nnkit.graph.topology import Node, Topology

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
    """A picture of a network, which shows itself in a notebook.

    Attributes:
        dot: Its source, in Graphviz's DOT language.
        nodes: How many boxes it has.
    """

    dot: str
    nodes: int

    def render(self, picture_format: str = "svg") -> bytes:
        """Lays the graph out with Graphviz.

        Args:
            picture_format: `svg`, `png` or `pdf`.

        Returns:
            The contents of the picture's file.

        Raises:
            InputError: The `plot` extra is missing, or there are more than 3,000 boxes.
        """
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
        """Writes the picture, or its source, to a file.

        Args:
            path: The file's name, which ends in `.svg`, `.png`, `.pdf` or `.dot`.

        Raises:
            InputError: The suffix is another, `render` fails, or the file cannot be written.
        """
        path = Path(path)
        suffix = path.suffix.lower().removeprefix(".")
        if suffix not in (*PICTURE_FORMATS, "dot"):
            raise InputError(f"{path}: expected a name ending in .svg, .png, .pdf or .dot.")
        write_atomically(path, self.dot.encode() if suffix == "dot" else self.render(suffix))

    def __repr__(self) -> str:
        return f"Drawing({self.nodes} nodes)"

    def _repr_svg_(self) -> str:
        return self.render().decode()


def draw(topology: Topology, components: Mapping[str, Any]) -> Drawing:
    nodes = topology.nodes
    on_edges = {name for name, node in nodes.items() if _is_edge(topology, node)}
    # Numbers, so that a user's text is only ever inside an escaped label.
    ids = {name: f"n{index}" for index, name in enumerate(nodes) if name not in on_edges}
    lines = [
        "digraph network {",
        'node [shape=box, style="rounded,filled", fillcolor=white, fontname="sans-serif"];',
        'edge [fontname="sans-serif", fontsize=11];',
    ]
    lines += [f"{ids[n]} [{_attributes(nodes[n], topology.widths[n], components)}];" for n in ids]
    loops = [block for block in find_blocks(nodes) if block.direction]
    for number, (block, loop) in enumerate(with_loop_labels(loops), start=1):
        members = " ".join(f"{ids[name]};" for name in block.names if name in ids)
        label = f'label="loop {loop}"; fontname="sans-serif";'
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


def _is_edge(topology: Topology, node: Node) -> bool:
    """A delay is drawn as edges alone, unless that would hide a tag or join two delays."""

    def shifts(name: str) -> bool:
        return isinstance(op := topology.nodes[name].op, ops.Delay | ops.Offset) and op.shift != 0

    readers = topology.consumers[node.name]
    neighbours = [*node.inputs, *readers]
    return (
        shifts(node.name) and bool(readers) and not node.tags and not any(map(shifts, neighbours))
    )


def _attributes(node: Node, width: int, components: Mapping[str, Any]) -> str:
    texts = node.name, describe_op(node, components)
    name, kind = (html.escape(text).replace("\\", "\\\\") for text in texts)
    detail = f'<font point-size="10">{kind}, {width}</font>'
    fills = (f', fillcolor="{colour}"' for tag, colour in _COLOURS.items() if tag in node.tags)
    return f"label=<<b>{name}</b><br/>{detail}>{next(fills, '')}"
