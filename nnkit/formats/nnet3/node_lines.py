"""A lowered network's nodes as config lines, with what Kaldi allows folded into descriptors."""

import re
from collections import deque
from collections.abc import Container, Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from nnkit import layers as L
from nnkit.formats.nnet3.components import FileComponent, type_of
from nnkit.formats.nnet3.descriptors import KEYWORDS
from nnkit.formats.nnet3.table import INPUTLESS
from nnkit.graph import Node, Topology, ops

# Beyond these a part gets a node of its own, so that sharing cannot make a descriptor explode.
MAX_DEPTH, MAX_LENGTH = 16, 2000


class _Form(IntEnum):
    """What a descriptor has in it. Each may only be inside some others."""

    FORWARDING = 0
    SUM = 1
    OPTIONAL = 2
    CONSTANT = 3
    APPEND = 4


class _Descriptor(NamedTuple):
    """`scales` has the factor of each node in it. Kaldi allows only one in a term."""

    text: str
    form: _Form
    scales: Mapping[str, float]


class _Names:
    """Unique names of the kind that Kaldi allows, and the originals where those are."""

    def __init__(self) -> None:
        self._taken = set[str](KEYWORDS)

    def new(self, wanted: str) -> str:
        name = base = re.sub(r"^(?![A-Za-z_])|[^\w.-]", "_", wanted, flags=re.ASCII)
        number = 1
        while name in self._taken:
            number += 1
            name = f"{base}_{number}"
        self._taken.add(name)
        return name


class NodeLines:
    """Walks back from the outputs. A part that cannot be folded in gets a NoOp.

    Attributes:
        lines: The config.
        components: By their names in it.
    """

    def __init__(
        self, topology: Topology, components: Mapping[str, FileComponent], quadratic: Container[str]
    ):
        self.nodes, self.widths = topology.nodes, topology.widths
        self._node_names, self._component_names = _Names(), _Names()
        self._stored = {name: self._component_names.new(name) for name in components}
        self.components = {self._stored[name]: each for name, each in components.items()}
        outputs = self._renamed(topology.tagged["output"], "output", True)
        inputs = {n: each.op for n, each in self.nodes.items() if isinstance(each.op, ops.Input)}
        self._names: dict[str, str] = {}
        for per_sequence, usual in ((False, "input"), (True, "ivector")):
            alike = [name for name, op in inputs.items() if op.per_sequence == per_sequence]
            self._names |= self._renamed(alike, usual, len(alike) == 1)
        self._open: list[str] = []
        self._pending: deque[str] = deque()
        self._descriptors: dict[str, _Descriptor] = {}
        lines = {n: f"input-node name={self._names[n]} dim={self.widths[n]}" for n in inputs}
        last = [
            f"output-node name={new} input={self._descriptor(name).text} "
            f"objective={'quadratic' if name in quadratic else 'linear'}"
            for name, new in outputs.items()
        ]
        while self._pending:
            name = self._pending.popleft()
            lines[name] = self._line(self.nodes[name])
        self.lines = [lines[name] for name in self.nodes if name in lines] + last

    def _renamed(self, names: Iterable[str], usual: str, may_rename: bool) -> dict[str, str]:
        """Kaldi's programs look for the `usual` name, so the first gets it if none has it."""
        wanted = {name: name for name in names}
        if wanted and may_rename and usual not in wanted:
            wanted[next(iter(wanted))] = usual
        return {name: self._node_names.new(each) for name, each in wanted.items()}

    def _line(self, node: Node) -> str:
        name = self._names[node.name]
        if isinstance(node.op, ops.Slice):
            start, source = 0, node
            while isinstance(source.op, ops.Slice):
                whole = self.nodes[source.inputs[0]]
                start, source = start + source.op.start % self.widths[whole.name], whole
            return (
                f"dim-range-node name={name} input-node={self._named(source.name).text} "
                f"dim-offset={start} dim={self.widths[node.name]}"
            )
        if node.component is None:
            component, text = self._component_names.new(name), self._inlined(node).text
            self.components[component] = FileComponent(L.NoOp(self.widths[node.name]), {})
        else:
            component = self._stored[node.component]
            inputless = type_of(*self.components[component]) in INPUTLESS
            text = name if inputless else self._descriptor(node.inputs[0]).text
        return f"component-node name={name} component={component} input={text}"

    def _named(self, name: str) -> _Descriptor:
        if name not in self._names:
            self._names[name] = self._node_names.new(name)
            self._pending.append(name)
        return _Descriptor(self._names[name], _Form.FORWARDING, {name: 1.0})

    def _descriptor(self, name: str, most: _Form = _Form.APPEND) -> _Descriptor:
        node = self.nodes[name]
        if isinstance(node.op, ops.Input) and node.op.per_sequence:
            return self._wrapped("ReplaceIndex({}, t, 0)", self._named(name))
        own_line = isinstance(node.op, ops.Input | ops.Slice | ops.ComponentOp)
        if own_line or name in self._open or len(self._open) > MAX_DEPTH:
            return self._named(name)
        if name not in self._descriptors:
            self._descriptors[name] = self._inlined(node)
        text = self._descriptors[name]
        too_long = len(text.text) > MAX_LENGTH and bool(self._open)
        return self._named(name) if text.form > most or too_long or name in self._names else text

    def _inlined(self, node: Node) -> _Descriptor:
        self._open.append(node.name)
        text = self._expression(node.op, node.inputs)
        self._open.pop()
        return text

    def _expression(self, op: ops.Op, inputs: tuple[str, ...]) -> _Descriptor:
        match op:
            case ops.Constant():
                return _Descriptor(f"Const({op.value:.9g}, {op.features})", _Form.CONSTANT, {})
            case ops.Identity():
                return self._descriptor(inputs[0])
            case ops.Append():
                text = ", ".join(self._descriptor(name).text for name in inputs)
                return _Descriptor(f"Append({text})", _Form.APPEND, {})
            case ops.Scale():
                inner = self._descriptor(inputs[0], _Form.SUM)
                inner = self._named(inputs[0]) if "Switch(" in inner.text else inner
                scales = {name: op.factor * each for name, each in inner.scales.items()}
                return _Descriptor(f"Scale({op.factor:.9g}, {inner.text})", inner.form, scales)
            case ops.Offset() | ops.Round() | ops.At():
                return self._moved(op, inputs[0])
            case ops.Switch():
                return self._combined("Switch", inputs, _Form.FORWARDING, _Form.FORWARDING)
            case ops.Sum():
                return self._combined("Sum", inputs, _Form.CONSTANT, _Form.SUM)
        return self._combined(type(op).__name__, inputs, _Form.OPTIONAL, _Form.OPTIONAL)

    def _moved(self, op: ops.Offset | ops.Round | ops.At, name: str) -> _Descriptor:
        if isinstance(op, ops.Offset):
            inner = self._descriptor(name, _Form.OPTIONAL)
            return self._wrapped(f"Offset({{}}, {op.shift})", inner)
        # A Round of the i-vector itself is how Kaldi's online decoder picks the latest.
        bare = isinstance(self.nodes[name].op, ops.Input) and not getattr(op, "time", 0)
        inner = self._named(name) if bare else self._descriptor(name, _Form.OPTIONAL)
        if isinstance(op, ops.Round):
            return self._wrapped(f"Round({{}}, {op.period})", inner)
        return self._wrapped(f"ReplaceIndex({{}}, t, {op.time})", inner)

    def _combined(
        self, word: str, inputs: tuple[str, ...], most: _Form, least: _Form
    ) -> _Descriptor:
        parts = [self._descriptor(name, most) for name in inputs]
        for index, part in enumerate(parts):
            clash = any(
                other.scales.get(n, f) != f for n, f in part.scales.items() for other in parts
            )
            if clash and set(part.scales.values()) != {1.0}:
                parts[index] = self._named(inputs[index])
        scales = {name: factor for part in parts for name, factor in part.scales.items()}
        form = max(least, *(part.form for part in parts))
        return _Descriptor(f"{word}({', '.join(part.text for part in parts)})", form, scales)

    @staticmethod
    def _wrapped(pattern: str, inner: _Descriptor) -> _Descriptor:
        return inner._replace(text=pattern.format(inner.text))
