"""An LSTM's work, through each of nnkit's interfaces and through Flax.

Training means the outputs, and the gradients of every weight and of the input.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import nnkit
from benchmarks.cases import Call, Jitted, noise
from nnkit.layers import Affine, Linear, Sigmoid, Tanh


class Shape(NamedTuple):
    time: int
    batch: int
    features: int
    hidden: int
    projection: int | None = None
    layers: int = 1
    bidirectional: bool = False
    unequal: bool = False
    seed: int = 0

    @property
    def lengths(self) -> np.ndarray:
        """All of the time axis or, if unequal, evenly spread from 30% of it."""
        shares = np.linspace(1, 0.3 if self.unequal else 1, self.batch)
        return np.random.default_rng(self.seed).permutation(np.int32(np.ceil(shares * self.time)))

    @property
    def out_features(self) -> int:
        return (self.projection or self.hidden) * (1 + self.bidirectional)

    @property
    def layer_inputs(self) -> list[int]:
        return [self.features] + [self.out_features] * (self.layers - 1)

    def frames(self, features: int) -> np.ndarray:
        return noise(self.seed, self.batch, self.time, features)

    def flops(self, training: bool) -> float:
        """Of the matrix products on valid frames."""
        recurrent = 4 * (self.projection or self.hidden) + (self.projection or 0)
        weights = sum(self.hidden * (4 * inputs + recurrent) for inputs in self.layer_inputs)
        return (6 if training else 2) * weights * (1 + self.bidirectional) * int(self.lengths.sum())

    def __str__(self) -> str:
        notes = {
            f"{self.layers} layers": self.layers > 1,
            "both ways": self.bidirectional,
            "unequal": self.unequal,
        }
        sizes = [str(size) for size in self[:5] if size]
        return ", ".join(sizes + [note for note, applies in notes.items() if applies])


def module_of(shape: Shape, **options: Any) -> nnkit.LSTM:
    sizes = {"layers": shape.layers, "projection": shape.projection}
    options |= {"bidirectional": shape.bidirectional, "rngs": nnx.Rngs(shape.seed)}
    return nnkit.LSTM(shape.features, shape.hidden, **sizes, **options)


def function_call(shape: Shape, training: bool, **options: Any) -> Call:
    lstm = module_of(shape, **options)

    def run(weights: Any, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
        key = jax.random.key(0) if lstm.options.zoneout else None
        return nnkit.functional.stacked_lstm(weights, x, lengths, key=key, options=lstm.options)[0]

    return _jitted(run, lstm.weights, shape, training)


def module_call(shape: Shape, training: bool) -> Call:
    return _called(module_of(shape), lambda lstm, *batch: lstm(*batch)[0], shape, training)


def network_call(shape: Shape, training: bool) -> Call:
    return _called(network_of(shape), lambda net, *batch: net(*batch).outputs["h"], shape, training)


def network_of(shape: Shape) -> nnkit.Network:
    """One direction of one layer is wired from primitive nodes, and a stack is an LSTM node."""
    g, size = nnkit.Builder(rngs=nnx.Rngs(shape.seed)), shape.hidden
    x = g.input("x", shape.features)
    if shape.layers > 1 or shape.bidirectional:
        g.layer(module_of(shape), x, name="h")
    else:
        product = g.layer(Affine, g.append(x, g.past("h")), out_features=4 * size)
        gates = [product[start : start + size] for start in range(0, 4 * size, size)]
        i, f, c, o = map(g.layer, (Sigmoid, Sigmoid, Tanh, Sigmoid), gates)
        g["c"] = f * g.past("c") + i * c
        h = o * g.layer(Tanh, "c")
        g["h"] = g.layer(Linear, h, out_features=shape.projection) if shape.projection else h
    g.tag("h", "output")
    return g.build()


def flax_call(shape: Shape, training: bool) -> Call:
    rngs = nnx.Rngs(shape.seed)

    def layer(inputs: int) -> nnx.Module:
        def direction() -> nnx.RNN:
            return nnx.RNN(nnx.OptimizedLSTMCell(inputs, shape.hidden, rngs=rngs))

        return nnx.Bidirectional(direction(), direction()) if shape.bidirectional else direction()

    def run(layers: nnx.List, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
        for each in layers:
            x = each(x, seq_lengths=lengths)
        return x

    return _split(nnx.List(map(layer, shape.layer_inputs)), run, shape, training)


def _called(model: nnx.Module, run: Callable, shape: Shape, training: bool) -> Call:
    """Inference is called straight from Python, and training is inside the user's `jit`."""
    if training:
        return _split(model, run, shape, training)
    x, lengths = jnp.asarray(shape.frames(shape.features)), shape.lengths if shape.unequal else None
    return lambda: run(model, x, lengths)


def _split(model: nnx.Module, run: Callable, shape: Shape, training: bool) -> Call:
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def merged(params: nnx.State, *batch: Any) -> jax.Array:
        return run(nnx.merge(graph, params, rest, copy=True), *batch)

    return _jitted(merged, params, shape, training)


def _jitted(run: Callable, weights: Any, shape: Shape, training: bool) -> Call:
    def work(weights: Any, x: jax.Array, lengths: jax.Array | None, d_y: jax.Array) -> Any:
        if not training:
            return run(weights, x, lengths)
        y, pull_back = jax.vjp(lambda weights, x: run(weights, x, lengths), weights, x)
        return y, pull_back(d_y.astype(y.dtype))

    x, d_y = shape.frames(shape.features), shape.frames(shape.out_features)
    return Jitted(work, weights, x, shape.lengths if shape.unequal else None, d_y)
