"""How far each node runs behind a stream's input, and how much of its past it keeps."""

import functools
from typing import NamedTuple

from nnkit._core.sizes import round_up
from nnkit.graph.ops import Recurrent
from nnkit.graph.schedule.loops import edges
from nnkit.graph.schedule.schedule import Schedule


class Lags(NamedTuple):
    """All in frames, and relative to the point up to which a stream's input has been used.

    Attributes:
        look_ahead: How far the outputs are behind that point.
        frontiers: The time up to which each node has been computed.
        histories: How much of it before that is still needed.
        start: Where a new stream's point is, so that its left padding comes after it.
    """

    look_ahead: int
    frontiers: dict[str, int]
    histories: dict[str, int]
    start: int


def unbounded_node(schedule: Schedule) -> str | None:
    """A node that has to see a whole sequence."""
    for block in schedule.blocks:
        node = schedule.nodes[block.names[0]]
        whole = isinstance(node.op, Recurrent) and not node.op.causal
        if whole or block.direction < 0 or any(edge.read.fixed for edge in edges(node)):
            return node.name
    return None


@functools.lru_cache(maxsize=64)
def lags_for(schedule: Schedule) -> Lags:
    look_ahead, modulus = _look_ahead(schedule), schedule.modulus
    frontiers = dict.fromkeys(schedule.outputs, -look_ahead)
    earliest = dict(frontiers)
    for block in reversed(schedule.blocks):
        frontier = max(frontiers[name] for name in block.names if name in frontiers)
        frontiers |= dict.fromkeys(block.names, frontier)
        for source, _, _, read in schedule.outer_edges(block):
            latest, first = frontier + read.shifts[-1], frontier + read.shift - read.period + 1
            frontiers[source] = max(latest, frontiers.get(source, latest))
            earliest[source] = min(first, earliest.get(source, first))
    histories = {
        name: round_up(frontier - earliest.get(name, frontier), modulus)
        for name, frontier in frontiers.items()
    }
    # An input's padding comes from its first frame, which is still at hand when it is needed.
    starts = [
        int(schedule.spans[name].first) - frontiers[name]
        for name, node in schedule.nodes.items()
        if not (node.op.timeless or node.op.takes_frames)
    ]
    return Lags(look_ahead, frontiers, histories, min([0, *starts]) // modulus * modulus)


def _look_ahead(schedule: Schedule) -> int:
    ahead: dict[str, int] = {}
    for block in schedule.blocks:
        # Only input up to a time shows that the time is inside the sequence.
        reaches = [
            (max(ahead[source], 0) if read.inside else ahead[source]) + read.shifts[-1]
            for source, _, _, read in schedule.outer_edges(block)
        ]
        reach = max([*reaches, 0] if block.stride else reaches or [0])
        ahead |= dict.fromkeys(block.names, reach)
    look_ahead = max(0, *(ahead[name] for name in schedule.outputs))
    if schedule.drops_frames and look_ahead > schedule.right:
        # An optional frame is dropped if no further output follows, so wait to see that.
        return look_ahead + max(schedule.subsampling - 1 - schedule.right, 0)
    return look_ahead
