"""Rewrites a network with only the ops and layers that nnet3 has, or says why it cannot."""

from typing import Any

import numpy as np

from nnkit import layers as L
from nnkit.formats.nnet3.components import FileComponent, type_of
from nnkit.formats.nnet3.switches import check_switches
from nnkit.graph import Network, Node, Schedule, Topology, ops
from nnkit.graph.edit.lstm_wiring import wire_lstm
from nnkit.graph.schedule.spans import Span
from nnkit.graph.topology import below, listed

_NATIVE = (
    *(ops.Input, ops.Constant, ops.Identity, ops.Scale, ops.Append, ops.Slice, ops.Offset),
    *(ops.IfDefined, ops.Failover, ops.Switch, ops.Round, ops.At),
)


def lower(network: Network) -> tuple[Topology, dict[str, FileComponent]]:
    """Keeps only what the outputs need."""
    outputs = network.tagged("output")
    if not outputs:
        raise ValueError("no node is tagged 'output'.")
    lowering = _Lowering(network, outputs)
    for node in list(lowering.draft.nodes.values()):
        lowering.rewrite(node)
    if lowering.refused:
        raise ValueError(f"nnet3 has nothing like {', '.join(lowering.refused[:12])}.")
    topology, components = lowering.draft.finish()
    check_switches(topology)
    for output in outputs:
        schedule = Schedule(topology, (output,), frozenset(), 1)
        if inexact := [each.name for each in lowering.delays if not _is_exact(schedule, each)]:
            raise ValueError(
                f"Kaldi would read padding where {listed(inexact)} see only the sequence. Use "
                "offset and if_defined instead of past, future or an LSTM, or no offsets at all."
            )
    return topology, {
        name: FileComponent(layer, lowering.metadata.get(name, {}))
        for name, layer in components.items()
    }


class _Lowering:
    def __init__(self, network: Network, outputs: list[str]):
        self.network, self.draft = network, network.draft()
        self.metadata = dict(network.kaldi.components)
        self.refused, self.delays = list[str](), list[Node]()
        # Kaldi's programs refuse an i-vector for a model that has no input for one.
        unused = network.find("ivector", kind=ops.Input)
        self.draft.nodes = below(self.draft.nodes, [*outputs, *unused], run=True)
        for name, node in self.draft.nodes.items():
            if isinstance(node.op, ops.Precomputed):
                if not node.op.ready:
                    raise ValueError(f"{name!r} must be precomputed first.")
                self.draft.nodes[name] = Node(name, ops.Parameter(node.op.component), (), node.tags)
        wire_lstm(
            self.draft, [name for name in network.find(kind=L.LSTM) if name in self.draft.nodes]
        )
        self.widths = self.draft.finish()[0].widths
        for name, layer in self.draft.components.items():
            # As in Kaldi, a first factor has the learning rate of the matrix that it came from.
            whole = self.metadata.get(name.removesuffix(".svd"), {})
            if rate := {key: whole[key] for key in ("learning_rate", "was_frozen") if key in whole}:
                self.metadata.setdefault(name, rate | {"type": type_of(layer, {})})

    def rewrite(self, node: Node) -> None:
        self.node, op, width = node, node.op, self.widths[node.name]
        layer = self.draft.components.get(node.component or "")
        if isinstance(op, ops.Delay):
            self._delay(op, width)
        elif isinstance(op, ops.Sum):
            self._replace_with(op, *self._widened(width))
        elif isinstance(op, ops.Product):
            product, *others = self._widened(width)
            for other in others:
                pair = self._add(ops.Append(), product, other)
                product = self._add(L.ElementwiseProduct(2 * width, width), pair)
            self._replace_with(ops.Identity(), product)
        elif isinstance(op, ops.Parameter):
            self._parameter(op.component, layer)
        elif isinstance(layer, L.Clip):
            (x,), bound = node.inputs, self._add(ops.Constant(-layer.bound, width))
            over, under = (
                self._add(L.RectifiedLinear(width), self._add(ops.Sum(), each, bound))
                for each in (x, self._add(ops.Scale(-1), x))
            )
            self._replace_with(ops.Sum(), x, self._add(ops.Scale(-1), over), under)
        elif isinstance(layer, L.nnet1.ClippedTanh):
            squashed = self._add(L.Tanh(width), *node.inputs)
            self._replace_with(L.ClipGradient(width, threshold=layer.diff_clip), squashed)
        elif isinstance(layer, L.InvertedDropout):
            self._replace_with(L.GeneralDropout(width, layer.rate, time_period=1), *node.inputs)
        elif isinstance(layer, L.Splice) and isinstance(
            self.draft.nodes[node.inputs[0]].op, ops.Input
        ):
            self._replace_with(
                ops.Append(), *(self._add(ops.Offset(n), *node.inputs) for n in layer.offsets)
            )
        elif not (isinstance(op, _NATIVE) or type_of(layer, {})):
            self.refused.append(f"{node.name!r} ({self.network.kind(node.name)})")

    def _delay(self, op: ops.Delay, width: int) -> None:
        self.delays.append(self.node)
        if not op.shift:
            self._replace_with(ops.Identity(), *self.node.inputs)
            return
        shifted = self._add(ops.Offset(op.shift), *self.node.inputs)
        if op.fill:
            self._replace_with(ops.Failover(), shifted, self._add(ops.Constant(op.fill, width)))
        else:
            self._replace_with(ops.IfDefined(), shifted)

    def _parameter(self, name: str, vector: Any) -> None:
        if isinstance(vector, L.Vector):
            options = {"updatable": vector.updatable, "update": vector.update}
            layer = L.ConstantFunction(1, vector.features, natural_gradient=False, **options)
            layer.output.set_value(vector())
            self.draft.components[name], self.metadata[name] = layer, {"type": "ConstantComponent"}
        self._replace_with(ops.Layer(name), self._add(ops.Constant(0, 1)))

    def _widened(self, width: int) -> list[str]:
        def widened(name: str) -> str:
            if self.widths[name] == width:
                return name
            if isinstance(op := self.draft.nodes[name].op, ops.Constant):
                return self._add(ops.Constant(op.value, width))
            return self._add(L.FixedAffine(np.tile([1.0, 0.0], (width, 1))), name)

        return [*map(widened, self.node.inputs)]

    def _add(self, what: Any, *inputs: str) -> str:
        name = self.draft.unused(f"{self.node.name}.part")
        return self.draft.add(name, self.draft.op_for(name, what), inputs)

    def _replace_with(self, what: Any, *inputs: str) -> None:
        op = self.draft.op_for(self.node.name, what)
        self.draft.nodes[self.node.name] = self.node._replace(op=op, inputs=inputs)


def _is_exact(schedule: Schedule, delay: Node) -> bool:
    """Wherever it is used, Kaldi finds its input defined just if that is inside the sequence."""
    if delay.name not in schedule.nodes:
        return True
    assert isinstance(delay.op, ops.Delay)
    sequence, extent = Span.sequence(schedule.modulus), schedule.extents[delay.inputs[0]]
    first, last = (end + delay.op.shift for end in schedule.counted(delay.name))
    inner = sequence.intersection(extent)
    return bool(
        (first >= inner.first or extent.first == sequence.first)
        and ((last <= inner.last) | (extent.last == sequence.last)).all()
    )
