"""The same LSTM work, set up for nnkit, PyTorch and Flax.

Training means the outputs, and the gradients of every weight and of the input.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch.nn.utils.rnn import pack_padded_sequence

import nnkit
from benchmarks.timing import on_gpu

MODES = {"forward": False, "training": True}


class Shape(NamedTuple):
    time: int
    batch: int
    features: int
    hidden: int
    projection: int | None = None
    layers: int = 1
    bidirectional: bool = False
    unequal: bool = False

    @property
    def lengths(self) -> np.ndarray:
        """All of the time axis or, if unequal, evenly spread from 30% of it."""
        shares = np.linspace(1, 0.3 if self.unequal else 1, self.batch)
        return np.random.default_rng(0).permutation(np.rint(shares * self.time).astype(np.int32))

    @property
    def out_features(self) -> int:
        return (self.projection or self.hidden) * (1 + self.bidirectional)

    @property
    def layer_inputs(self) -> list[int]:
        return [self.features] + [self.out_features] * (self.layers - 1)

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


class Compiled(NamedTuple):
    call: Callable[[], object]
    compile_seconds: float
    temporary_bytes: int


def nnkit_lstm(shape: Shape, training: bool, **options: Any) -> Compiled:
    lstm = nnkit.LSTM(
        shape.features,
        shape.hidden,
        layers=shape.layers,
        projection=shape.projection,
        bidirectional=shape.bidirectional,
        rngs=nnx.Rngs(0),
        **options,
    )
    key = jax.random.key(0)
    return compile_model(
        lstm, lambda lstm, x, lengths: lstm(x, lengths, key=key)[0], shape, training
    )


def flax_lstm(shape: Shape, training: bool) -> Compiled:
    rngs = nnx.Rngs(0)

    def layer(inputs: int) -> nnx.Module:
        def direction() -> nnx.RNN:
            return nnx.RNN(nnx.OptimizedLSTMCell(inputs, shape.hidden, rngs=rngs))

        return nnx.Bidirectional(direction(), direction()) if shape.bidirectional else direction()

    def run(layers: nnx.List, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
        for each in layers:
            x = each(x, seq_lengths=lengths)
        return x

    return compile_model(nnx.List(map(layer, shape.layer_inputs)), run, shape, training)


def torch_lstm(
    shape: Shape, training: bool, dtype: torch.dtype = torch.float32, graphed: bool = False
) -> Callable[[], None]:
    """Time-major and already packed, which is the fastest way to call it.

    On a GPU this is cuDNN. With `graphed`, its kernels are replayed as one CUDA graph.
    """
    placed: dict[str, Any] = {"dtype": dtype, "device": "cuda" if on_gpu() else "cpu"}
    # Or PyTorch leaves bfloat16 weights apart, and copies them into cuDNN's buffer on every call.
    torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)
    lstm = torch.nn.LSTM(
        shape.features,
        shape.hidden,
        shape.layers,
        bidirectional=shape.bidirectional,
        proj_size=shape.projection or 0,
        **placed,
    )
    x = torch.randn(shape.time, shape.batch, shape.features, **placed)
    if shape.unequal:
        x = pack_padded_sequence(x, sorted(shape.lengths, reverse=True))
    frames = (x if isinstance(x, torch.Tensor) else x.data).requires_grad_(training)
    d_y = torch.randn(*frames.shape[:-1], shape.out_features, **placed)

    def call() -> None:
        with torch.inference_mode(not training):
            y = lstm(x)[0]
            if training:
                torch.autograd.grad(
                    y.data if shape.unequal else y, [frames, *lstm.parameters()], d_y
                )

    if not on_gpu():
        return call
    launch = _captured(call) if graphed else call

    def synchronised() -> None:
        launch()
        torch.cuda.synchronize()

    return synchronised


def _captured(call: Callable[[], None]) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    # JAX's own threads may use the GPU meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        call()
    # The graph has only the addresses of the arrays that `call` keeps alive.
    return lambda alive=call: graph.replay()


def compile_model(model: nnx.Module, run: Callable, shape: Shape, training: bool) -> Compiled:
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def work(params: nnx.State, x: jax.Array, lengths: jax.Array | None, d_y: jax.Array) -> Any:
        def forward(params: nnx.State, x: jax.Array) -> jax.Array:
            return run(nnx.merge(graph, params, rest, copy=True), x, lengths)

        if not training:
            return forward(params, x)
        y, pull_back = jax.vjp(forward, params, x)
        return y, pull_back(d_y.astype(y.dtype))

    def noise(width: int) -> jax.Array:
        return jax.random.normal(jax.random.key(width), (shape.batch, shape.time, width))

    lengths = jnp.asarray(shape.lengths) if shape.unequal else None
    arguments = params, noise(shape.features), lengths, noise(shape.out_features)
    start = time.perf_counter()
    compiled = jax.jit(work).lower(*arguments).compile()
    seconds = time.perf_counter() - start
    memory = compiled.memory_analysis()
    assert memory is not None
    return Compiled(lambda: compiled(*arguments), seconds, memory.temp_size_in_bytes)
