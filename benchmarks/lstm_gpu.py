"""The tables that `python -m benchmarks.lstm` prints on a GPU, where PyTorch runs cuDNN.

Both sides allow TF32 in float32 products, as each does by default.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax.numpy as jnp
import torch

from benchmarks.contestants import (
    MODES,
    Compiled,
    Shape,
    compile_model,
    flax_lstm,
    nnkit_lstm,
    torch_lstm,
)
from benchmarks.network import wired_lstm
from benchmarks.timing import mean_pair, milliseconds, pair, print_header, print_row, race

SHAPES = [
    Shape(256, 32, 512, 512),
    Shape(1024, 16, 768, 768),
    Shape(200, 128, 1024, 1024),
    Shape(200, 64, 256, 1024, 256),
    Shape(256, 32, 512, 512, bidirectional=True, unequal=True),
    Shape(300, 32, 80, 512, 256, layers=3, bidirectional=True, unequal=True),
]


def compiling(rounds: int) -> None:
    print_header("Tracing and compiling: seconds, forward / training", ["shape", "nnkit"])
    seconds = [nnkit_lstm(SHAPES[0], training).compile_seconds for training in MODES.values()]
    print_row([SHAPES[0], pair(seconds)])


def float32(rounds: int) -> None:
    peers = {"cuDNN": (torch.float32, False), "graphed": (torch.float32, True)}
    _versus_cudnn("float32", jnp.float32, peers, rounds)


def bfloat16(rounds: int) -> None:
    peers = {
        "cuDNN": (torch.bfloat16, False),
        "graphed": (torch.bfloat16, True),
        # PyTorch asks for cuDNN's persistent kernel in float16, but not in bfloat16.
        "graphed float16": (torch.float16, True),
    }
    _versus_cudnn("bfloat16", jnp.bfloat16, peers, rounds)


def options(rounds: int) -> None:
    shape = SHAPES[0]
    tuned, plain = partial(nnkit_lstm, shape), partial(nnkit_lstm, shape, custom_vjp=False)
    kaldi = {"peepholes": True, "cell_clip": 50.0}
    rows = {
        ("none", "Flax"): (tuned, partial(flax_lstm, shape)),
        ("peepholes, cell clip", "plain scan"): (partial(tuned, **kaldi), partial(plain, **kaldi)),
        ("layer norm", "plain scan"): [partial(each, layer_norm=True) for each in (tuned, plain)],
        ("as a `Network`", "plain scan"): [partial(_wired, shape, on) for on in (True, False)],
    }
    programs = _compile({(row, side): rows[row][side] for row in rows for side in range(2)})
    columns = ["option", "peer", "nnkit", "peer's time", "x peer"]
    print_header(f"Without cuDNN, on {shape} in float32: ms, forward / training", columns)
    for row in rows:
        both = zip(programs[row, 0], programs[row, 1], strict=True)
        runs = [race({"nnkit": ours.call, "peer": peer.call}, rounds) for ours, peer in both]
        times = [milliseconds(runs, name, digits=2) for name in ("nnkit", "peer")]
        print_row([*row, *times, pair([run["peer"] / run["nnkit"] for run in runs])])


TABLES = (compiling, float32, bfloat16, options)


def _versus_cudnn(
    title: str, dtype: Any, peers: Mapping[str, tuple[torch.dtype, bool]], rounds: int
) -> None:
    programs = _compile({shape: partial(nnkit_lstm, shape, dtype=dtype) for shape in SHAPES})
    columns = ["shape", "nnkit", *peers, *(f"x {peer}" for peer in peers), "temporary MB"]
    print_header(f"{title}: ms, forward / training", columns)
    speedups: dict[str, list[list[float]]] = {peer: [] for peer in peers}
    for shape in SHAPES:
        runs = []
        for ours, training in zip(programs[shape], MODES.values(), strict=True):
            calls = {peer: torch_lstm(shape, training, *how) for peer, how in peers.items()}
            runs.append(race({"nnkit": ours.call} | calls, rounds))
        for peer in peers:
            speedups[peer].append([run[peer] / run["nnkit"] for run in runs])
        times = [milliseconds(runs, name, digits=2) for name in ("nnkit", *peers)]
        memory = " / ".join(str(each.temporary_bytes >> 20) for each in programs[shape])
        print_row([shape, *times, *(pair(speedups[peer][-1]) for peer in peers), memory])
    means = [mean_pair(speedups[peer]) for peer in peers]
    print_row(["geometric mean", "", *("" for _ in peers), *means, ""])


def _wired(shape: Shape, custom_vjp: bool, training: bool) -> Compiled:
    network = wired_lstm(shape, by_gate=False)
    network.custom_vjp = custom_vjp
    return compile_model(network, lambda net, *batch: net(*batch).outputs["h"], shape, training)


def _compile(builders: Mapping[Any, Callable[[bool], Compiled]]) -> dict[Any, list[Compiled]]:
    """Each in both modes. Compiling takes far longer than timing, so it is done in parallel."""
    with ThreadPoolExecutor() as pool:
        started = {name: pool.map(build, MODES.values()) for name, build in builders.items()}
        return {name: list(programs) for name, programs in started.items()}
