"""A network as text: the summary, and dumps of nodes."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from flax import nnx

from nnkit import layers
from nnkit._core.modules import modules_of_type
from nnkit.functional import moments
from nnkit.graph import ops
from nnkit.graph.inspect.queries import kind_of, weights_of
from nnkit.graph.inspect.table import Table
from nnkit.graph.schedule.loops import Block, find_blocks
from nnkit.graph.topology import Node, Topology
from nnkit.layers.rules import Rule


def describe_op(node: Node, components: Mapping[str, Any]) -> str:
    op = node.op
    if isinstance(op, ops.Delay) and op.shift:
        fill = f", fill {op.fill:g}" if op.fill else ""
        return f"{'Past' if op.shift < 0 else 'Future'}({abs(op.shift)}{fill})"
    hidden = "component", "features", "out_features", "causal", "window", "pools_padding", "by_name"
    shown = [
        f"{field.name}={value:g}" if isinstance(value, float) else f"{field.name}={value}"
        for field in fields(op)
        if field.name not in hidden and (value := getattr(op, field.name)) != field.default
    ]
    return kind_of(node, components) + (f"({', '.join(shown)})" if shown else "")


def with_loop_labels(blocks: list[Block]) -> Iterator[tuple[Block, str | None]]:
    """Each block with, if it is a loop, its number, direction and stride."""
    numbers = itertools.count(1)
    for block in blocks:
        way = "forward" if block.direction > 0 else "backward"
        stride = f", stride {block.stride}" if block.stride > 1 else ""
        yield block, f"{next(numbers)}: {way}{stride}" if block.direction else None


def summary(topology: Topology, components: Mapping[str, Any]) -> Table:
    """In evaluation order. A shared parameter is counted at its first node."""
    rows, counted, blocks = [], set(), find_blocks(topology.nodes)
    loops = sum(block.direction != 0 for block in blocks)
    for block, loop in with_loop_labels(blocks):
        for node in map(topology.node, block.names):
            found = modules_of_type(components.get(node.component or ""), nnx.Param).values()
            size = sum(each.size for each in found if id(each) not in counted)
            counted.update(map(id, found))
            what = node.name, describe_op(node, components), ", ".join(node.inputs)
            sizes = topology.widths[node.name], size or ("shared" if found else None)
            rows.append((*what, *sizes, loop, ", ".join(sorted(node.tags))))
    total = sum(row[4] for row in rows if isinstance(row[4], int))
    columns = "node", "kind", "inputs", "width", "parameters", "loop", "tags"
    return Table(columns, rows, f"{len(rows):,} nodes, {loops:,} loops, {total:,} parameters")


def dump(node: Node, width: int, components: Mapping[str, Any], values: bool) -> str:
    inputs = f" <- {', '.join(node.inputs)}" if node.inputs else ""
    tags = f" [{', '.join(sorted(node.tags))}]" if node.tags else ""
    lines = [f"{node.name} = {describe_op(node, components)}{inputs}: width {width}{tags}"]
    if node.component is None:
        return lines[0]
    module = components[node.component]
    lines.append(f"component {node.component!r}: {_settings(module)}".rstrip(": "))
    arrays = {path: each.get_value() for path, each in weights_of(module).items()}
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
    arguments = module.constructor_arguments() | {"update": getattr(module, "update", None)}
    return ", ".join(
        f"{name}={value}"
        for name, value in arguments.items()
        if value is not None and not isinstance(value, list) and not getattr(value, "size", 0)
    )
