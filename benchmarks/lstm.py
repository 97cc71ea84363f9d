"""Times `nnkit.LSTM` beside PyTorch and Flax: `python -m benchmarks.lstm [TABLE ...]`.

If JAX finds a GPU, the tables are those of `lstm_gpu`. `JAX_PLATFORMS=cpu` gives the CPU's.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import torch
from flax import nnx

import nnkit
from benchmarks import lstm_gpu
from benchmarks.contestants import MODES, Shape, flax_lstm, nnkit_lstm, torch_lstm
from benchmarks.timing import (
    describe_machine,
    mean_pair,
    milliseconds,
    on_gpu,
    pair,
    peak_flops,
    print_header,
    print_row,
    race,
)

PROJECTED = [
    Shape(200, 16, 256, 1024, 256),
    Shape(200, 16, 80, 320, 160),
    Shape(300, 1, 256, 1024, 256),
    Shape(150, 13, 77, 301, 99),
    Shape(150, 4, 256, 512, 128),
    Shape(80, 64, 40, 256, 128),
    Shape(100, 16, 40, 512, 256, layers=2, bidirectional=True),
    Shape(120, 32, 80, 320, 160, layers=2, bidirectional=True, unequal=True),
]
UNPROJECTED = [
    Shape(100, 32, 256, 256),
    Shape(100, 32, 512, 512),
    Shape(300, 1, 256, 256),
    Shape(150, 7, 123, 200),
    Shape(100, 64, 40, 128),
    Shape(100, 16, 80, 384, layers=3),
    Shape(100, 24, 80, 256, bidirectional=True),
    Shape(120, 32, 80, 256, layers=2, bidirectional=True, unequal=True),
]
BFLOAT16 = UNPROJECTED[:5]
STREAMING_STEPS = 200


def projected(rounds: int) -> None:
    _versus_peers("Projected", PROJECTED, rounds)


def unprojected(rounds: int) -> None:
    _versus_peers("Unprojected", UNPROJECTED, rounds)


def bfloat16(rounds: int) -> None:
    columns = ["nnkit", "PyTorch bfloat16", "PyTorch float32", "x PyTorch float32"]
    title = f"Unprojected in bfloat16 ({peak_flops(jnp.bfloat16) / 1e9:.0f} GFLOP/s at best)"
    print_header(f"{title}: ms, forward / training", ["shape", *columns])
    speedups = []
    for shape in BFLOAT16:
        runs = []
        for training in MODES.values():
            calls = {
                "nnkit": nnkit_lstm(shape, training, dtype=jnp.bfloat16).call,
                "float32": torch_lstm(shape, training),
            }
            runs.append(race(calls, rounds))
            # Timed once: without bfloat16 instructions, PyTorch takes seconds a call.
            runs[-1] |= race({"bfloat16": torch_lstm(shape, training, torch.bfloat16)}, 1)
        speedups.append([run["float32"] / run["nnkit"] for run in runs])
        times = [milliseconds(runs, name) for name in ("nnkit", "bfloat16", "float32")]
        print_row([shape, *times, pair(speedups[-1])])
    print_row(["geometric mean", "", "", "", mean_pair(speedups)])


def options(rounds: int) -> None:
    shape = Shape(1000, 16, 80, 320, 160)
    variants = {
        "none": {},
        "peepholes, cell clip": {"peepholes": True, "cell_clip": 50.0},
        "layer norm": {"layer_norm": True},
        "zoneout": {"zoneout": 0.1},
        "remat": {"remat": True},
        "custom_vjp=False": {"custom_vjp": False},
    }
    print_header(f"Options, training on {shape}", ["option", "ms", "x none", "temporary MB"])
    compiled = {name: nnkit_lstm(shape, True, **settings) for name, settings in variants.items()}
    times = race({name: each.call for name, each in compiled.items()}, rounds)
    for name, seconds in times.items():
        memory = compiled[name].temporary_bytes >> 20
        print_row([name, f"{seconds * 1e3:.0f}", f"{seconds / times['none']:.2f}", memory])


def compiling(rounds: int) -> None:
    print_header("Tracing and compiling: seconds, forward / training", ["shape", "nnkit", "Flax"])
    shapes = [Shape(time, 16, 80, 256) for time in (50, 500, 5000)]
    for shape in [*shapes, Shape(500, 16, 80, 256, layers=3, bidirectional=True)]:
        cells = []
        for build in (nnkit_lstm, flax_lstm):
            jax.clear_caches()
            seconds = [build(shape, training).compile_seconds for training in MODES.values()]
            cells.append(pair(seconds))
        print_row([shape, *cells])


def streaming(rounds: int) -> None:
    columns = ["input, cell, projection, layers", "`LSTM.step`", "`stacked_lstm_step`", "PyTorch"]
    print_header("One step at batch 1, called from Python: microseconds", columns)
    for sizes in [(40, 128, None, 1), (80, 320, 160, 3), (256, 1024, 256, 1)]:
        times = _time_steps(rounds, *sizes).values()
        label = ", ".join(str(size or "none") for size in sizes)
        print_row([label, *(f"{seconds / STREAMING_STEPS * 1e6:.0f}" for seconds in times)])


def _time_steps(
    rounds: int, features: int, hidden: int, projection: int | None, layers: int
) -> dict[str, float]:
    lstm = nnkit.LSTM(features, hidden, projection=projection, layers=layers, rngs=nnx.Rngs(0))
    peer = torch.nn.LSTM(features, hidden, layers, proj_size=projection or 0)
    frame, torch_frame, weights = jnp.ones((1, features)), torch.ones(1, 1, features), lstm.weights

    def stream(step: Callable, frame: object) -> None:
        state = None
        with torch.inference_mode():
            for _ in range(STREAMING_STEPS):
                y, state = step(frame, state)
                if isinstance(y, jax.Array):
                    y.block_until_ready()

    function = partial(nnkit.functional.stacked_lstm_step, weights)
    calls = {
        "module": partial(stream, lstm.step, frame),
        "function": partial(stream, function, frame),
        "torch": partial(stream, peer, torch_frame),
    }
    return race(calls, rounds)


def _versus_peers(title: str, shapes: list[Shape], rounds: int) -> None:
    peak = peak_flops(jnp.float32)
    peers = ["PyTorch"] if shapes[0].projection else ["PyTorch", "Flax"]
    columns = ["shape", "floor", "nnkit", *peers, *(f"x {peer}" for peer in peers), "temporary MB"]
    print_header(f"{title} ({peak / 1e9:.0f} GFLOP/s at best): ms, forward / training", columns)
    speedups: dict[str, list[list[float]]] = {peer: [] for peer in peers}
    for shape in shapes:
        runs, memory = [], []
        for training in MODES.values():
            ours = nnkit_lstm(shape, training)
            calls = {"nnkit": ours.call, "PyTorch": torch_lstm(shape, training)}
            if "Flax" in peers:
                calls["Flax"] = flax_lstm(shape, training).call
            runs.append(race(calls, rounds) | {"floor": shape.flops(training) / peak})
            memory.append(f"{ours.temporary_bytes / 2**20:.0f}")
        for peer in peers:
            speedups[peer].append([run[peer] / run["nnkit"] for run in runs])
        times = [milliseconds(runs, name) for name in ("floor", "nnkit", *peers)]
        ratios = [pair(speedups[peer][-1]) for peer in peers]
        print_row([shape, *times, *ratios, " / ".join(memory)])
    means = [mean_pair(speedups[peer]) for peer in peers]
    print_row(["geometric mean", "", "", *("" for _ in peers), *means, ""])


def main() -> None:
    cpu_tables = (projected, unprojected, bfloat16, options, compiling, streaming)
    tables = lstm_gpu.TABLES if on_gpu() else cpu_tables
    by_name = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(by_name)}; all by default")
    parser.add_argument("--rounds", type=int, default=7, help="timed calls per contestant")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(by_name):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
    print(describe_machine())
    for name in arguments.tables or by_name:
        by_name[name](arguments.rounds)


if __name__ == "__main__":
    main()
