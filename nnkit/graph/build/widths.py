"""Infers each node's width, through loops too, in time linear in the graph."""

from collections import deque
from collections.abc import Callable, Mapping

from nnkit.graph.ops import Choice, Elementwise, Widths
from nnkit.graph.topology import Node, consumers_of, listed


def infer_widths(
    nodes: Mapping[str, Node], width_of: Callable[[Node, Widths], int | None]
) -> dict[str, int]:
    """`width_of` is `Op.width`. It sees every node once more when all its inputs are known."""
    consumers, widths = consumers_of(nodes), dict[str, int]()
    unknown = {name: len(set(node.inputs)) for name, node in nodes.items()}
    pending, narrow = deque(nodes), deque[str]()

    def settle(name: str, width: int) -> None:
        widths[name] = int(width)
        for consumer in consumers[name]:
            unknown[consumer] -= 1
            follows_one = isinstance(nodes[consumer].op, Elementwise | Choice)
            if not unknown[consumer] or (follows_one and width > 1 and consumer not in widths):
                pending.append(consumer)
            elif follows_one:
                narrow.append(consumer)

    def evaluate(node: Node) -> int | None:
        inputs = [widths.get(source) for source in node.inputs]
        try:
            width = width_of(node, inputs)
            if widths.get(node.name, width) != width:
                raise ValueError(f"has width {width}, but its loop needs {widths[node.name]}.")
        except ValueError as error:
            known = [f"{name!r} ({widths[name]})" for name in node.inputs[:12] if name in widths]
            gets = f" It gets {', '.join(known)}." if known else ""
            raise ValueError(f"Node {node.name!r}: {error}{gets}") from error
        return width

    checked = set()
    while pending or narrow:
        if not pending:
            # A loop that only inputs of width 1 feed has that width.
            if (name := narrow.popleft()) not in widths:
                settle(name, 1)
            continue
        name = pending.popleft()
        if name in checked or (name in widths and unknown[name]):
            continue
        if not unknown[name]:
            checked.add(name)
        width = evaluate(nodes[name])
        if width is not None and name not in widths:
            settle(name, width)
    if stuck := [name for name in nodes if name not in widths]:
        raise ValueError(
            f"The widths of {listed(stuck)} cannot be inferred, or would grow at every step. "
            "Give out_features to a node in their loop."
        )
    return widths
