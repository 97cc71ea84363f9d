"""From a network to records, by walking from its output back to its input."""

from typing import Any

import numpy as np

from nnkit import layers
from nnkit.formats.nnet1.editing import BIASES_ALONE
from nnkit.formats.nnet1.fields import MAX_NESTING, Record
from nnkit.formats.nnet1.from_layers import (
    AFFINE_LAYERS,
    copy_record,
    make_record,
    rate_factor,
    records_of,
    why_unsupported,
)
from nnkit.graph import Network, Node, ops
from nnkit.graph.topology import below, listed


class NotNnet1(ValueError):
    """A network has nodes, or a wiring, that nnet1 cannot express.

    The message names the nodes.
    """


def is_expressible(network: Network) -> bool:
    """Says whether `write_nnet1` can write a network.

    Args:
        network: Any network, whether or not it came from nnet1.

    Returns:
        True if nnet1 has components for all that its one output needs, wired as they are.
    """
    try:
        flatten(network)
    except NotNnet1:
        return False
    return True


def flatten(network: Network) -> list[Record]:
    outputs = network.tagged("output")
    if len(outputs) != 1:
        raise NotNnet1(f"nnet1 has one output, but this network has {listed(outputs) or 'none'}.")
    if network.subsampling != 1:
        raise NotNnet1(f"nnet1 cannot express the subsampling of {listed(outputs)}.")
    walk, faults = _Walk(network), dict[str, list[str]]()
    for name, node in below(network.topology.nodes, outputs).items():
        if reason := walk.why_unsupported(node):
            faults.setdefault(reason, []).append(name)
    if faults:
        causes = "; ".join(f"{listed(names)} ({reason})" for reason, names in faults.items())
        raise NotNnet1(f"nnet1 cannot express {causes}.")
    records, start = walk.chain(outputs[0], 0)
    return records or [copy_record(network.width(start.name), walk.columns(start))]


class _Walk:
    def __init__(self, network: Network):
        self.network, self.metadata = network, network.kaldi.components

    def why_unsupported(self, node: Node) -> str | None:
        """Why a node could not be written, however it were wired."""
        match node.op:
            case ops.Input(per_sequence=True):
                return "an input for each sequence"
            case ops.Recurrent(stride=stride) if stride != 1:
                return "a stride"
            case ops.Layer() | ops.Windowed() | ops.Recurrent():
                return why_unsupported(self.layer(node))
            case ops.Input() | ops.Identity() | ops.Slice() | ops.Append():
                return None
        return None if _is_previous_frame(node) else self.network.kind(node.name)

    def chain(self, name: str, depth: int) -> tuple[list[Record], Node]:
        """The records up to a node, and where they start: at the input, or a branch at a slice."""
        records: list[Record] = []
        node = self.network.node(name)
        while not isinstance(node.op, (ops.Input, ops.Slice) if depth else ops.Input):
            step, source = self.step(node, depth)
            records, node = step + records, self.network.node(source)
        return records, node

    def step(self, node: Node, depth: int) -> tuple[list[Record], str]:
        """The records that end at a node, and the node that they read."""
        source = node.inputs[0]
        match node.op:
            case ops.Identity():
                return [], source
            case ops.Slice():
                return [copy_record(self.network.width(source), self.columns(node))], source
            case ops.Append():
                return self.parallel(node, depth + 1)
            case ops.Delay():
                raise NotNnet1(f"nnet1 cannot express {node.name!r}, a delay outside a tanh loop.")
        if loop := self.recurrent(node):
            return loop
        return self.with_metadata(records_of(self.layer(node)), node), source

    def parallel(self, node: Node, depth: int) -> tuple[list[Record], str]:
        if depth > MAX_NESTING:
            raise NotNnet1(f"nnet1 cannot express {node.name!r}, which is nested too deeply.")
        chains = [self.chain(name, depth) for name in node.inputs]
        sources = {start.inputs for _, start in chains}
        if len(sources) != 1 or () in sources:
            raise NotNnet1(
                f"nnet1 cannot express {node.name!r}: it only appends branches that each start "
                "from a slice of the same node."
            )
        ((source,),) = sources
        columns, branches = [], []
        for records, start in chains:
            taken = self.columns(start)
            columns += taken
            branches.append(records or [copy_record(len(taken), range(len(taken)))])
        width = self.network.width(source)
        out_features = self.network.width(node.name)
        records = [Record("ParallelComponent", len(columns), out_features, branches=branches)]
        if columns != list(range(width)):
            records.insert(0, copy_record(width, columns))
        return records, source

    def recurrent(self, last: Node) -> tuple[list[Record], str] | None:
        """Matches `h = tanh(affine(append(x, past(h))))`, where the affine may be factorised."""
        if type(self.layer(last)) not in (layers.Tanh, layers.nnet1.ClippedTanh):
            return None
        factors, node = list[Node](), self.network.node(last.inputs[0])
        while type(self.layer(node)) in AFFINE_LAYERS:
            factors.append(node)
            node = self.network.node(node.inputs[0])
        if not (factors and isinstance(node.op, ops.Append) and len(node.inputs) == 2):
            return None
        source, previous = map(self.network.node, node.inputs)
        if not _is_previous_frame(previous) or previous.inputs != (last.name,):
            return None
        widths = self.network.width(source.name), self.network.width(last.name)
        kernel, bias = np.eye(widths[1]), np.zeros(widths[1])
        for layer in map(self.layer, factors):
            if layer.bias is not None:
                bias += kernel @ np.asarray(layer.bias[...], np.float64)
            kernel = kernel @ np.asarray(layer.kernel[...], np.float64)
        weights, rate = [*np.hsplit(kernel, [widths[0]]), bias], rate_factor(self.layer(factors[0]))
        settings = {"LearnRateCoef": rate, "DiffClip": getattr(self.layer(last), "diff_clip", 0.0)}
        record = make_record("RecurrentComponent", *widths, weights, **settings)
        return self.with_metadata([record], factors[0]), source.name

    def with_metadata(self, records: list[Record], node: Node) -> list[Record]:
        """Adds the settings that the network's metadata has for a node's component."""
        stored = self.metadata.get(node.component or "", {})
        for settings in (record.settings for record in records):
            rate = settings.get("LearnRateCoef")
            # A layer has one rate, and one that is frozen must be frozen in Kaldi too.
            trained = rate or stored.get(BIASES_ALONE, 0.0)
            bias_rate = trained and stored.get("BiasLearnRateCoef", rate)
            wanted = {**stored, "BiasLearnRateCoef": bias_rate}
            settings |= {key: wanted[key] for key in wanted.keys() & settings.keys()}
        return records

    def columns(self, node: Node) -> range:
        """Those of its input that a slice takes; for any other node, all of its own."""
        if isinstance(node.op, ops.Slice):
            return range(self.network.width(node.inputs[0]))[node.op.start : node.op.stop]
        return range(self.network.width(node.name))

    def layer(self, node: Node) -> Any:
        return self.network.components.get(node.component or "")


def _is_previous_frame(node: Node) -> bool:
    return isinstance(node.op, ops.Delay) and (node.op.shift, node.op.fill) == (-1, 0)
