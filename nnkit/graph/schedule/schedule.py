"""Decides, before any data is seen, which frames of which nodes a call computes."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np

from nnkit.graph.ops import At, Failover, Identity, Input, Precomputed, Recurrent, Switch
from nnkit.graph.schedule.loops import Block, Edge, edges, find_blocks, inner_edges, ordered
from nnkit.graph.schedule.spans import Span
from nnkit.graph.topology import Node, Topology, below

MAX_MODULUS = 10_000
MAX_OVERHEAD_VALUES = 200_000_000


class Schedule:
    """The plan for computing `outputs` from the inputs, and from any other nodes that are `given`.

    Attributes:
        nodes: Those that the outputs need. A given one has become an input.
        left: The frames of padding before each input, and likewise `right`.
        supplied: The inputs come with those frames.
        modulus: The period of all rounding and subsampling.
        extents: Where each node can be computed.
        spans: Where it is computed. The nodes of a loop share one.
        residues: Its times there, modulo `modulus`.
    """

    def __init__(
        self,
        topology: Topology,
        outputs: tuple[str, ...],
        given: frozenset[str],
        subsampling: int,
        context: tuple[int, int] | None = None,
    ):
        self.topology, self.outputs, self.subsampling = topology, outputs, subsampling
        cut = {name: _cut(topology, node, given) for name, node in topology.nodes.items()}
        self.nodes = below(cut, outputs, run=True)
        roots = list(outputs)
        if set(outputs).isdisjoint(topology.tagged["output"]):
            # The main output has its say in the padding, so that inner nodes are as it sees them.
            roots += topology.main_output
        self._all = below(cut, roots, run=True)
        self._all_blocks = find_blocks(self._all)
        self.blocks = [block for block in self._all_blocks if block.names[0] in self.nodes]
        self.modulus = math.lcm(subsampling, *_periods(self.nodes.values()))
        whole = [edge.source for edge in self._edges(self._all) if edge.read.inside]
        least, self.supplied = self._context([*roots, *whole]), context is not None
        self.left, self.right = context or least
        if self.left < least[0] or self.right < least[1]:
            raise ValueError(f"context is {context}, expected at least {least}.")

        lengths = np.arange(self.modulus)
        self.requested = Span(0.0, (lengths - 1.0) // subsampling * subsampling)
        # Kaldi pads from the last output frame on, so it may drop the input's last frames.
        self.drops_frames = not whole and subsampling > 1
        last = self.requested.last if self.drops_frames else lengths - 1.0
        self.extents = self._extents(Span(-float(self.left), last + self.right), self.blocks)
        self.spans, self.residues = self._needs()
        self.check_overhead(self._overheads())

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name, node in self.nodes.items() if isinstance(node.op, Input))

    @cached_property
    def components(self) -> tuple[str, ...]:
        names = (node.component for node in self.nodes.values())
        return tuple(name for name in dict.fromkeys(names) if name is not None)

    @cached_property
    def unprecomputed(self) -> list[str]:
        nodes = self.nodes.values()
        return [n.name for n in nodes if isinstance(n.op, Precomputed) and not n.op.ready]

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.topology.nodes)}

    def check_overhead(self, frames: Mapping[str, int]) -> None:
        """Refuses to keep too many `frames` of nodes, however short the sequences are."""
        values = {name: count * self.topology.widths[name] for name, count in frames.items()}
        if (total := sum(values.values())) > MAX_OVERHEAD_VALUES:
            name = max(values, key=values.__getitem__)
            raise ValueError(
                f"Offsets, delays and strides need {total:,} values for each sequence, and the "
                f"limit is {MAX_OVERHEAD_VALUES:,}. Node {name!r} alone needs {frames[name]:,} "
                f"frames of {self.topology.widths[name]:,} features."
            )

    def counted(self, name: str) -> Span:
        """The frames of a node that are of use."""
        return self.spans[name].intersection(self.extents[name])

    def available(self, edge: Edge) -> Span:
        """The frames that an edge which is not required finds defined."""
        return Span.sequence(self.modulus) if edge.read.inside else self.extents[edge.source]

    def outer_edges(self, block: Block) -> Iterator[Edge]:
        members = set(block.names)
        return (edge for edge in self._edges(block.names) if edge.source not in members)

    def delayed_edges(self, block: Block) -> list[Edge]:
        return [e for e in inner_edges({n: self.nodes[n] for n in block.names}) if e.read.shift]

    def _edges(self, names: Iterable[str]) -> Iterator[Edge]:
        return (edge for name in names for edge in edges(self._all[name]))

    def _overheads(self) -> dict[str, int]:
        """The frames of each node that a sequence of one frame takes, with its loop's past."""
        frames = {}
        for block in self.blocks:
            span = self.spans[block.names[0]]
            length = np.max(span.last - np.arange(self.modulus)) + 2 - span.first
            length = int(length) if 0 < length < math.inf else 1
            # A recurrence holds its input and its values for one frame of each phase.
            sources = [edge.source for edge in self.outer_edges(block)] if block.stride else []
            frames |= {name: max(frames[name], block.stride) for name in sources}
            frames |= dict.fromkeys(block.names, max(length, block.stride))
            delays = sorted((abs(e.read.shift), e.source) for e in self.delayed_edges(block))
            frames |= {name: length + delay for delay, name in delays}
        return {name: count for name, count in frames.items() if not self.nodes[name].op.timeless}

    def _context(self, roots: list[str]) -> tuple[int, int]:
        """The most that any root lacks at either end, whichever phase the input starts in."""
        phases = np.arange(math.lcm(*_periods(self._all.values())), dtype=float)
        extents = self._extents(Span(phases, phases), self._all_blocks)
        left = max(np.max(extents[name].first - phases) for name in roots)
        right = max(np.max(phases - extents[name].last) for name in roots)
        return int(max(left, 0)), int(max(right, 0))

    def _extents(self, padded: Span, blocks: list[Block]) -> dict[str, Span]:
        everywhere, extents = Span.everywhere(len(padded.last)), {}
        for block in blocks:
            members = set(block.names)
            for name in block.defining_order:
                node, extent = self._all[name], everywhere
                if node.op.takes_frames:
                    extent = padded
                elif isinstance(node.op, Failover):
                    first, second = node.inputs
                    extent = extents[second]
                    extent = extent if first in members else extent.hull(extents[first])
                for edge in edges(node):
                    if edge.read.required:
                        extent = extent.intersection(extents[edge.source].readable(edge.read))
                extents[name] = extent
        return extents

    def _needs(self) -> tuple[dict[str, Span], dict[str, tuple[int, ...]]]:
        """Carries the requested times back from the outputs."""
        spans = dict.fromkeys(self.outputs, self.requested)
        wanted = {name: set(range(0, self.modulus, self.subsampling)) for name in self.outputs}
        residues = {}
        for block in reversed(self.blocks):
            asked = [name for name in block.names if name in spans]
            span = functools.reduce(
                Span.hull, (spans[n].intersection(self.extents[n]) for n in asked)
            )
            step = math.gcd(block.stride, self.modulus)
            classes = {residue % step for name in asked for residue in wanted[name]}
            own = tuple(time for time in range(self.modulus) if time % step in classes)
            if block.stride:
                span = self._widened(block, span)
            spans |= dict.fromkeys(block.names, span)
            residues |= dict.fromkeys(block.names, own)
            for source, node, _, read in self.outer_edges(block):
                used = span.intersection(self.extents[node.name]).read_by(read)
                spans[source] = used.hull(spans.get(source, used))
                times = [0] if read.fixed else [t // read.period * read.period for t in own]
                shifts = {shift % self.modulus for shift in read.shifts}
                wanted.setdefault(source, set()).update(
                    (time + shift) % self.modulus for time in times for shift in shifts
                )
        return spans, residues

    def _widened(self, block: Block, span: Span) -> Span:
        """A recurrence runs from the first frame that it can compute."""
        op = self.nodes[block.names[0]].op
        if isinstance(op, Recurrent):
            sequence = Span.sequence(self.modulus)
            return Span(0.0, span.intersection(sequence).last) if op.causal else sequence
        forward = block.direction > 0

        def open_ended(edge: Edge) -> bool:
            first, last = self.available(edge)
            return bool(np.isinf(first if forward else last).any())

        members = {name: self.nodes[name] for name in block.names}
        ordered(members, open_ended, "needs no input at any time, so it has no first frame.")
        inner = inner_edges(members)
        limits = [self.available(edge) for edge in inner if not open_ended(edge)]
        widest = functools.reduce(Span.hull, limits, span)
        further = sum(edge.read.shift for edge in inner if open_ended(edge))
        if forward:
            return Span(widest.first + further, span.last)
        return Span(span.first, widest.last + further)


schedule_for = functools.lru_cache(maxsize=64)(Schedule)


def _cut(topology: Topology, node: Node, given: frozenset[str]) -> Node:
    if node.name in given and not isinstance(node.op, Input):
        return Node(node.name, Input(topology.widths[node.name]))
    if isinstance(node.op, At) and topology.nodes[node.inputs[0]].op.per_sequence:
        return node._replace(op=Identity())
    return node


def _periods(nodes: Iterable[Node]) -> set[int]:
    periods = {1}
    for node in nodes:
        if isinstance(node.op, Switch):
            periods.add(len(node.inputs))
        periods.update(edge.read.period for edge in edges(node))
    if math.lcm(*periods) > MAX_MODULUS:
        raise ValueError(f"The periods {sorted(periods)} repeat only after {MAX_MODULUS} frames.")
    return periods
