"""The LSTM's cases. A shape is time, batch, input, cell and projection."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import nnkit
from benchmarks import lstm_work
from benchmarks.cases import Case, Target, Workload, between, on_gpu
from benchmarks.lstm_work import Shape, flax_call, function_call, module_call, network_call
from benchmarks.onnx_lstm import onnx_calls

MODES = {"forward": False, "training": True}
OPTIONS = {"peepholes": {"peepholes": True}, "layer norm": {"layer_norm": True}}
STEPS = 100


def cases(rng: np.random.Generator, scale: float) -> Iterator[Case]:
    def shape(batch: tuple, cell: tuple, projected: bool = False, **options: Any) -> Shape:
        time, features = max(int(between(rng, 90, 150) * scale), 2), between(rng, 40, 256, 8)
        hidden, rows = between(rng, *cell, 16), between(rng, *batch, 4)
        if on_gpu():
            time, rows, hidden = 2 * time, 2 * rows, hidden + 256
        projection = between(rng, hidden // 4, hidden // 2, 8) if projected else None
        return Shape(time, rows, features, hidden, projection, seed=seed, **options)

    def both_modes(work: str, shapes: list[Shape], build: Callable, ratio: float) -> Iterator[Case]:
        for mode, training in MODES.items():
            for each in shapes:
                target = Target(1, "cuDNN") if on_gpu() and build is _plain else Target(ratio)
                if each.unequal and not on_gpu():
                    target = Target(ratio, "PyTorch") if training else None
                near_roofline = work == "LSTM" and each.batch >= 32 and not on_gpu()
                build_it = partial(build, each, training)
                yield Case(f"{work}, {mode}", str(each), build_it, target, near_roofline / 1.4)

    seed = between(rng, 0, 10**6)
    projected = [shape((4, 16), (256, 384), True), shape((16, 32), (768, 1024), True)]
    plain = [shape((4, 16), (128, 256)), shape((32, 48), (384, 640))]
    stack = {"layers": 2, "bidirectional": True, "unequal": True}
    stacks = [shape((24, 32), (128, 192), **stack), shape((32, 40), (256, 320), True, **stack)]
    yield from both_modes("Projected LSTM", projected, _plain, 2.5)
    yield from both_modes("LSTM", plain, _plain, 1)
    yield from both_modes("LSTM in bfloat16", plain[1:], _bfloat16, 1 if on_gpu() else 2)
    yield from both_modes("Stacked BLSTM", stacks, _plain, 2)
    for name, options in OPTIONS.items():
        for each in projected[on_gpu() :]:
            build = partial(_with_options, each, options)
            yield Case(f"LSTM with {name}, training", str(each), build, Target(2))
    long = projected[0]._replace(time=8 * projected[0].time)
    yield Case("LSTM's other options, training", str(long), partial(_other_options, long))
    small = Shape(STEPS, 1, between(rng, 40, 80, 8), between(rng, 128, 256, 16), seed=seed)
    for each in small, small._replace(hidden=between(rng, 512, 1024, 16), projection=256, layers=3):
        yield Case("Streaming steps", str(each), partial(_steps, each), Target(1, "PyTorch"))


def _plain(shape: Shape, training: bool) -> Workload:
    from benchmarks.torch_lstm import lstm_calls

    # On a GPU the module is the same program as the function, and takes as long again to compile.
    interfaces = {"function": function_call, "module": module_call, "Network": network_call}
    if on_gpu() and training:
        del interfaces["module"]
    peers = lstm_calls(shape, training) | ({} if training else onnx_calls(shape))
    if not shape.projection:
        peers["Flax"] = flax_call(shape, training)
    ours = {name: build(shape, training) for name, build in interfaces.items()}
    return Workload(ours, peers, flops=shape.flops(training))


def _bfloat16(shape: Shape, training: bool) -> Workload:
    """On a CPU the peers are those in float32, and on a GPU those in half precision."""
    from benchmarks.torch_lstm import has_bfloat16, lstm_calls

    ours = {"function": function_call(shape, training, dtype=jnp.bfloat16)}
    narrow = lstm_calls(shape, training, "bfloat16") if has_bfloat16() else {}
    roofline = {"flops": shape.flops(training), "dtype": "bfloat16"}
    if on_gpu():
        # PyTorch asks for cuDNN's persistent kernel in float16, but not in bfloat16.
        return Workload(ours, narrow | lstm_calls(shape, training, "float16"), **roofline)
    peers = lstm_calls(shape, training) | ({} if training else onnx_calls(shape))
    return Workload(ours, peers, narrow, **roofline)


def _with_options(shape: Shape, options: dict[str, bool]) -> Workload:
    from benchmarks.torch_lstm import loop_calls

    scan = {"plain scan": function_call(shape, True, custom_vjp=False, **options)}
    ours = {"function": function_call(shape, True, **options)}
    return Workload(ours, loop_calls(shape, **options), scan, flops=shape.flops(True))


def _other_options(shape: Shape) -> Workload:
    variants = {"remat": {"remat": True}, "zoneout": {"zoneout": 0.1}}
    ours = {"function": function_call(shape, True)}
    ours |= {
        f"function, {name}": function_call(shape, True, **each) for name, each in variants.items()
    }
    return Workload(ours, flops=shape.flops(True))


def _steps(shape: Shape) -> Workload:
    from benchmarks.torch_lstm import step_call

    lstm, x = lstm_work.module_of(shape), jnp.asarray(shape.frames(shape.features)[:, :1])
    network = lstm_work.network_of(shape)

    def network_step(call: Callable, frame: Any, state: Any) -> tuple:
        result = call(frame, state=state, final=False)
        return result.outputs["h"], result.state

    def stream(step: Callable, frame: Any) -> None:
        state = None
        for _ in range(shape.time):
            y, state = step(frame, state)
            y.block_until_ready()

    function = partial(nnkit.functional.stacked_lstm_step, lstm.weights)
    ours = {
        "function": partial(stream, function, x[:, 0]),
        "module": partial(stream, lstm.step, x[:, 0]),
        "Network": partial(stream, partial(network_step, network), x),
        "`Network.compile`": partial(stream, partial(network_step, network.compile()), x),
    }
    peers = {"PyTorch": step_call(shape)} | onnx_calls(shape, stepping=True)
    return Workload(ours, peers, flops=shape.flops(False))
