"""Finds the loops, and the order in which everything runs."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import networkx as nx

from nnkit.functional.windows import Window
from nnkit.graph.ops import Failover, Recurrent, Windowed
from nnkit.graph.topology import Node, listed


class Block(NamedTuple):
    """One node that runs on all frames at once, or a loop.

    Attributes:
        names: In the order of a step.
        direction: 1 if the loop runs forwards in time, -1 if backwards, and 0 if it is no loop.
        stride: Frames this far apart depend on each other, and no others do.
        defining_order: Each node after those that decide where it is defined.
    """

    names: tuple[str, ...]
    direction: int = 0
    stride: int = 0
    defining_order: tuple[str, ...] = ()


class Edge(NamedTuple):
    source: str
    node: Node
    slot: int
    read: Window


def edges(node: Node) -> Iterator[Edge]:
    for index, source in enumerate(node.sources):
        yield Edge(source, node, index, node.op.read(index))


def inner_edges(nodes: Mapping[str, Node]) -> list[Edge]:
    return [edge for node in nodes.values() for edge in edges(node) if edge.source in nodes]


def find_blocks(nodes: Mapping[str, Node]) -> list[Block]:
    """Raises a `ValueError` that names the nodes of a loop that cannot be run."""
    graph = nx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from((source, name) for name, node in nodes.items() for source in node.sources)
    condensed = nx.condensation(graph)
    position = {name: index for index, name in enumerate(nodes)}
    members = {
        index: sorted(names, key=position.__getitem__)
        for index, names in condensed.nodes(data="members")
    }
    order = nx.lexicographical_topological_sort(condensed, lambda each: position[members[each][0]])
    return [_block({name: nodes[name] for name in members[index]}) for index in order]


def ordered(nodes: Mapping[str, Node], counts: Callable[[Edge], bool], fault: str) -> tuple:
    """Sorts `nodes` by the edges among them that count. A cycle of those is a `fault`."""
    graph = nx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from((e.source, e.node.name) for e in inner_edges(nodes) if counts(e))
    try:
        return tuple(nx.topological_sort(graph))
    except nx.NetworkXUnfeasible:
        knots = nx.strongly_connected_components(graph)
        knot = next(each for each in knots if len(each) > 1 or graph.has_edge(*each, *each))
        cycle = nx.find_cycle(graph.subgraph(knot), next(name for name in nodes if name in knot))
        raise ValueError(f"The cycle {listed(edge[0] for edge in cycle)} {fault}") from None


def _block(nodes: dict[str, Node]) -> Block:
    if not (inner := inner_edges(nodes)):
        (node,) = nodes.values()
        stride = node.op.stride if isinstance(node.op, Recurrent) else 0
        return Block((node.name,), 0, stride, (node.name,))
    for edge in inner:
        reads_several = isinstance(edge.node.op, Recurrent | Windowed)
        if reads_several or edge.read.fixed or edge.read.period > 1:
            raise ValueError(
                f"Node {edge.node.name!r} reads more than one time's frame of a sequence, so it "
                f"cannot be in the loop of {listed(nodes)}."
            )
    names = ordered(nodes, lambda edge: not edge.read.shift, "has no delay; use a past value.")
    past = [edge.node.name for edge in inner if edge.read.shift < 0]
    future = [edge.node.name for edge in inner if edge.read.shift > 0]
    if past and future:
        raise ValueError(
            f"One loop runs in both directions: {listed(past)} read the past, and "
            f"{listed(future)} the future."
        )
    fault = "has no first frame; use a past value, or put its offset under if_defined."
    stride = math.gcd(*(edge.read.shift for edge in inner))
    return Block(names, 1 if past else -1, stride, ordered(nodes, _defines, fault))


def _defines(edge: Edge) -> bool:
    """Whether its source decides where its node is defined."""
    return bool(edge.read.required) or (isinstance(edge.node.op, Failover) and edge.slot == 1)
