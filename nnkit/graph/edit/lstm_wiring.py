"""An `nnkit.LSTM` as primitive nodes, so that its matrices can be edited like any others."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from nnkit import layers
from nnkit.graph import ops
from nnkit.graph.build.draft import Draft
from nnkit.layers.lstm import LSTMCellParameters


def wire_lstm(draft: Draft, names: Iterable[str]) -> None:
    """Replaces LSTM nodes. Those that shared an LSTM share its parts."""
    parts: dict[tuple[str, str], str] = {}
    for name in names:
        _Wiring(draft, name, parts).run()


class _Wiring:
    def __init__(self, draft: Draft, name: str, parts: dict[tuple[str, str], str]):
        self.draft, self.node, self.parts = draft, draft.nodes[name], parts
        assert isinstance(self.node.op, ops.Recurrent)
        self.op = self.node.op
        self.lstm: layers.LSTM = draft.components[self.op.component]
        self.arguments = self.lstm.constructor_arguments()
        self.place = ""
        if self.lstm.spec.layer_norm:
            raise ValueError(f"The LSTM {name!r} has layer_norm, which no primitive node gives.")

    def run(self) -> None:
        lstm, (x,) = self.lstm, self.node.inputs
        spec, cells = lstm.spec, iter(lstm.cells)
        for layer in range(spec.layers):
            self.place = f"{layer}."
            if layer and lstm.dropout:
                dropout = layers.InvertedDropout(spec.out_features, lstm.dropout)
                x = self.layer("dropout", dropout, x)
            outputs = []
            for direction, sign in (("forward", -1), ("backward", 1))[: spec.directions]:
                self.place = f"{layer}.{direction}."
                outputs.append(self.cell(next(cells), x, sign * self.op.stride))
            self.place, merge = f"{layer}.", ops.Append() if spec.merge == "concat" else ops.Sum()
            x = self.add("output", merge, *outputs) if spec.bidirectional else outputs[0]
        # Like the LSTM, this is zero outside the sequence.
        self.draft.change(self.node.name, op=ops.Delay(0), inputs=(x,))

    def cell(self, cell: LSTMCellParameters, x: str, shift: int) -> str:
        weights, size, add = cell.weights, self.lstm.spec.hidden_features, self.add
        old_h = add("old_h", ops.Delay(shift, 0.0, weights.out_features))
        old_c = add("old_c", ops.Delay(shift, 0.0, size))
        kernel = jnp.hstack([weights.input_kernel, weights.recurrent_kernel])
        operand = add("operand", ops.Append(), x, old_h)
        gates = self.layer("gates", self.affine(cell, kernel, weights.total_bias), operand)

        def gate(name: str, index: int, peephole: int | None, c: str) -> str:
            total = add(f"{name}.product", ops.Slice(index * size, (index + 1) * size), gates)
            if weights.peepholes is not None and peephole is not None:
                values = weights.peepholes[peephole]
                vector = layers.Vector.from_values(values, param_dtype=values.dtype)
                vector.update = cell.update
                seen = add(f"{name}.seen", ops.Product(), self.layer(f"{name}.peephole", vector), c)
                total = add(f"{name}.total", ops.Sum(), total, seen)
            total = self.diff_clipped(name, total, self.lstm.options.diff_clip)
            return self.layer(
                name, (layers.Tanh if peephole is None else layers.Sigmoid)(size), total
            )

        input_gate, candidate = gate("input_gate", 0, 0, old_c), gate("candidate", 2, None, old_c)
        kept = add("kept", ops.Product(), gate("forget_gate", 1, 1, old_c), old_c)
        c = add("cell", ops.Sum(), kept, add("added", ops.Product(), input_gate, candidate))
        if (bound := self.lstm.options.cell_clip) is not None:
            c = self.layer("clipped_cell", layers.Clip(size, bound), c)
        c = self.diff_clipped("cell", c, self.lstm.options.cell_diff_clip)
        squashed = self.layer("cell_tanh", layers.Tanh(size), c)
        h = add("hidden", ops.Product(), gate("output_gate", 3, 2, c), squashed)
        if weights.projection is not None:
            h = self.layer("projection", self.affine(cell, weights.projection, None), h)
        if self.lstm.options.zoneout:
            h, c = self.zoned("h", h, old_h, weights.out_features), self.zoned("c", c, old_c, size)
        for delay, source in ((old_h, h), (old_c, c)):
            self.draft.change(delay, inputs=(source,))
        return h

    def diff_clipped(self, part: str, x: str, bound: float | None) -> str:
        if bound is None:
            return x
        clip = layers.ClipGradient(self.lstm.spec.hidden_features, threshold=bound)
        return self.layer(f"{part}.diff_clip", clip, x)

    def zoned(self, part: str, new: str, old: str, size: int) -> str:
        """Kaldi's dropout keeps a share of the way back in training, and scales it at inference."""
        back = self.add(
            f"{part}.back", ops.Sum(), old, self.add(f"{part}.negated", ops.Scale(-1), new)
        )
        held = self.layer(f"{part}.held", layers.Dropout(size, 1 - self.lstm.options.zoneout), back)
        return self.add(f"{part}.zoned", ops.Sum(), new, held)

    def affine(self, cell: LSTMCellParameters, kernel: Array, bias: Array | None) -> layers.Affine:
        names = "natural_gradient", "dtype", "param_dtype", "precision"
        options = {name: self.arguments[name] for name in names} | {"update": cell.update}
        if bias is None:
            return layers.Linear.from_matrix(kernel, **options)
        return layers.Affine.from_matrix(jnp.hstack([kernel, bias[:, None]]), **options)

    def add(self, part: str, op: ops.Op, *inputs: str) -> str:
        return self.draft.add(self.draft.unused(f"{self.node.name}.{self.place}{part}"), op, inputs)

    def layer(self, part: str, module: Any, *inputs: str) -> str:
        draft, key = self.draft, (self.op.component, self.place + part)
        if key not in self.parts:
            if self.lstm.deterministic:
                module.eval()
            self.parts[key] = draft.add_numbered(".".join(key), module)
        return self.add(part, draft.op_for(part, self.parts[key]), *inputs)
