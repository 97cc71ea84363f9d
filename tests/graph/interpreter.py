"""A network's meaning, one frame of one sequence at a time, in NumPy."""

import functools
import itertools

import numpy as np

from nnkit.graph import ops

ACTIVATIONS = {"Tanh": np.tanh, "Sigmoid": lambda x: 1 / (1 + np.exp(-x))}


class Interpreter:
    def __init__(self, net, weights, inputs, outputs, subsampling=1):
        """`weights` is by dotted path, and `inputs` has one sequence's arrays."""
        self.net, self.weights, self.inputs, self.outputs = net, weights, inputs, outputs
        self.length, self.subsampling = len(inputs["x"]), subsampling
        self.value, self.defined = functools.cache(self._value), functools.cache(self._defined)
        roots = outputs
        delayed = [net.node(name).inputs[0] for name in net.find(kind=ops.Delay, below=roots)]
        left, right = self._context([*roots, *delayed])
        last = self.length - 1
        self._pad(-left, (last if delayed else last // subsampling * subsampling) + right)

    def run(self):
        times = range(0, self.length, self.subsampling)
        return {
            name: np.reshape([self.value(name, t) for t in times], (-1, self.net.width(name)))
            for name in self.outputs
        }

    def _pad(self, first, last):
        self.first, self.last = first, last
        self.defined.cache_clear()

    def _context(self, roots):
        def enough(left, right, phase):
            self._pad(phase - left, phase + right)
            return all(self.defined(name, phase) for name in roots)

        left = next(n for n in itertools.count() if all(enough(n, 999, p) for p in range(6)))
        right = next(n for n in itertools.count() if all(enough(999, n, p) for p in range(6)))
        return left, right

    def _defined(self, name, t):
        _, op, inputs, _ = self.net.node(name)
        match op:
            case ops.Input():
                return op.per_sequence or self.first <= t <= self.last
            case ops.Delay() | ops.IfDefined() | ops.At():
                return True
            case ops.Failover():
                return self.defined(inputs[1], t) or self.defined(inputs[0], t)
            case ops.Offset():
                t += op.shift
            case ops.Round():
                t -= t % op.period
        return all(self.defined(each, t) for each in inputs)

    def _value(self, name, t):
        _, op, inputs, _ = self.net.node(name)
        width = self.net.width(name)
        assert self.defined(name, t)
        match op:
            case ops.Input():
                given = self.inputs[name]
                return given if op.per_sequence else given[np.clip(t, 0, self.length - 1)]
            case ops.Delay():
                inside = 0 <= t + op.shift < self.length
                return self.value(inputs[0], t + op.shift) if inside else np.full(width, op.fill)
            case ops.IfDefined():
                return self.value(inputs[0], t) if self.defined(inputs[0], t) else np.zeros(width)
            case ops.Failover():
                return self.value(inputs[0 if self.defined(inputs[0], t) else 1], t)
            case ops.Offset():
                return self.value(inputs[0], t + op.shift)
            case ops.Round():
                return self.value(inputs[0], t - t % op.period)
            case ops.Switch():
                return self.value(inputs[t % len(inputs)], t)
            case ops.At():
                return self.value(inputs[0], op.time)
        return self._combined(name, op, [self.value(each, t) for each in inputs])

    def _combined(self, name, op, xs):
        match op:
            case ops.Constant():
                return np.full(op.features, op.value)
            case ops.Parameter():
                return self.weights[f"{op.component}.values"]
            case ops.Identity():
                return xs[0]
            case ops.Sum():
                return sum(xs)
            case ops.Product():
                return functools.reduce(np.multiply, xs)
            case ops.Scale():
                return op.factor * xs[0]
            case ops.Append():
                return np.concatenate(xs)
            case ops.Slice():
                return xs[0][op.start : op.stop]
        kind = self.net.kind(name)
        if kind in ACTIVATIONS:
            return ACTIVATIONS[kind](xs[0])
        if kind == "PerElementScale":
            return self.weights[f"{op.component}.scales"] * xs[0]
        bias = self.weights.get(f"{op.component}.bias", 0)
        return self.weights[f"{op.component}.kernel"] @ xs[0] + bias
