"""A network as text: the summary, and dumps of nodes."""

import sys
from dataclasses import fields
from typing import Any

import numpy as np
from flax import nnx

from nnkit import layers
from nnkit._core.modules import modules_of_type
from nnkit.functional import moments
from nnkit.graph import ops
from nnkit.graph.base import Graph
from nnkit.graph.inspect.table import Table
from nnkit.graph.schedule.loops import Block, find_blocks
from nnkit.layers.arguments import arguments_of
from nnkit.layers.rules import Rule


def describe_op(graph: Graph, name: str) -> str:
    op = graph.node(name).op
    if isinstance(op, ops.Delay) and op.shift:
        fill = f", fill {op.fill:g}" if op.fill else ""
        return f"{'Past' if op.shift < 0 else 'Future'}({abs(op.shift)}{fill})"
    hidden = "component", "features", "out_features", "causal", "window", "pools_padding", "by_name"
    shown = [
        f"{field.name}={value:g}" if isinstance(value, float) else f"{field.name}={value}"
        for field in fields(op)
        if field.name not in hidden and (value := getattr(op, field.name)) != field.default
    ]
    return graph.kind(name) + (f"({', '.join(shown)})" if shown else "")


def describe_loop(number: int, block: Block) -> str:
    stride = f", stride {block.stride}" if block.stride > 1 else ""
    return f"{number}: {'forward' if block.direction > 0 else 'backward'}{stride}"


def summary(graph: Graph) -> Table:
    """In evaluation order. A shared parameter is counted at its first node."""
    rows, counted, loops = [], set(), 0
    for block in find_blocks(graph.topology.nodes):
        loops += block.direction != 0
        for node in map(graph.node, block.names):
            found = modules_of_type(graph.components.get(node.component or ""), nnx.Param).values()
            size = sum(each.size for each in found if id(each) not in counted)
            counted.update(map(id, found))
            rows.append(
                (
                    node.name,
                    describe_op(graph, node.name),
                    ", ".join(node.inputs),
                    graph.width(node.name),
                    size or ("shared" if found else None),
                    describe_loop(loops, block) if block.direction else None,
                    ", ".join(sorted(node.tags)),
                )
            )
    total = sum(row[4] for row in rows if isinstance(row[4], int))
    columns = "node", "kind", "inputs", "width", "parameters", "loop", "tags"
    return Table(columns, rows, f"{len(rows):,} nodes, {loops:,} loops, {total:,} parameters")


def dump(graph: Graph, name: str, values: bool) -> str:
    node = graph.node(name)
    inputs = f" <- {', '.join(node.inputs)}" if node.inputs else ""
    tags = f" [{', '.join(sorted(node.tags))}]" if node.tags else ""
    lines = [f"{name} = {describe_op(graph, name)}{inputs}: width {graph.width(name)}{tags}"]
    if node.component is None:
        return lines[0]
    module = graph.components[node.component]
    lines.append(f"component {node.component!r}: {_settings(module)}".rstrip(": "))
    arrays = {
        path: each.get_value()
        for path, each in modules_of_type(module, nnx.Variable).items()
        if not isinstance(each, layers.RuleState | nnx.RngState)
    }
    for path, rule in modules_of_type(module, Rule).items():
        arrays |= {f"{path}.{part}": array for part, array in rule.summary().items()}
    for path, array in arrays.items():
        if not array.ndim:
            lines.append(f"{path}: {float(array):g}")
        elif array.size:
            lines.append(f"{path} {array.shape}: {moments(array)}")
            if values:
                lines += np.array2string(np.asarray(array), threshold=sys.maxsize).splitlines()
    return "\n  ".join(lines)


def _settings(module: Any) -> str:
    if not layers.is_builtin(module):
        return ""
    arguments = arguments_of(module) | {"update": getattr(module, "update", None)}
    return ", ".join(
        f"{name}={value}"
        for name, value in arguments.items()
        if value is not None and not isinstance(value, list) and not getattr(value, "size", 0)
    )
