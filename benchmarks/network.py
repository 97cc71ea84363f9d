"""Networks: an LSTM wired from primitive nodes beside `nnkit.LSTM`, and how analysis scales."""

import time

import jax
from flax import nnx

import nnkit
from benchmarks.contestants import Shape, compile_model, nnkit_lstm
from benchmarks.timing import describe_machine, print_header, print_row, race
from nnkit.layers import Affine, Linear, Sigmoid, Tanh

ROUNDS = 11
SHAPES = [
    Shape(100, 32, 256, 256),
    Shape(100, 32, 512, 512),
    Shape(100, 32, 256, 256, unequal=True),
    Shape(200, 16, 80, 320, 160),
    Shape(200, 16, 256, 1024, 256),
    Shape(300, 1, 256, 1024, 256),
]


def wired_lstm(shape: Shape, by_gate: bool) -> nnkit.Network:
    """With one affine node for all the gates, or one for each."""
    g, size = nnkit.Builder(rngs=nnx.Rngs(0)), shape.hidden
    joined = g.append(g.input("x", shape.features), g.past("h"))
    if by_gate:
        gates = [g.layer(Affine, joined, out_features=size) for _ in range(4)]
    else:
        product = g.layer(Affine, joined, out_features=4 * size)
        gates = [product[start : start + size] for start in range(0, 4 * size, size)]
    i, f, c, o = map(g.layer, (Sigmoid, Sigmoid, Tanh, Sigmoid), gates)
    g["c"] = f * g.past("c") + i * c
    h = o * g.layer(Tanh, "c")
    g["h"] = g.layer(Linear, h, out_features=shape.projection) if shape.projection else h
    g.tag("h", "output")
    return g.build()


def wired() -> None:
    print_header(
        "A wired LSTM's time over nnkit.LSTM's",
        [
            "time, batch, input, cell, projection",
            "pass",
            "LSTM, ms",
            "wired",
            "by gate",
            "compile, s",
        ],
    )
    for shape in SHAPES:
        for training in (False, True):
            programs = {"module": nnkit_lstm(shape, training)} | {
                name: compile_model(wired_lstm(shape, name == "by gate"), _outputs, shape, training)
                for name in ("wired", "by gate")
            }
            seconds = race({name: each.call for name, each in programs.items()}, ROUNDS)
            ratios = [f"{seconds[name] / seconds['module']:.2f}" for name in ("wired", "by gate")]
            compiling = f"{programs['wired'].compile_seconds:.1f}"
            label = "training" if training else "forward"
            print_row([shape, label, f"{1e3 * seconds['module']:.0f}", *ratios, compiling])


def scaling() -> None:
    print_header("Building and scheduling, seconds", ["nodes", "chain", "one loop"])
    for nodes in (500, 5000, 50_000):
        print_row([f"{nodes:,}", *(f"{_analysis(nodes, looped):.2f}" for looped in (False, True))])


def _outputs(net: nnkit.Network, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    return net(x, lengths).outputs["h"]


def _analysis(nodes: int, looped: bool) -> float:
    start, g = time.perf_counter(), nnkit.Builder()
    x = g.input("x", 8)
    h = x + g.past("y") if looped else x
    for _ in range(nodes // 2):
        h = g.past(h) + x
    g.sum(h, name="y", tags="output")
    g.build().look_ahead()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(describe_machine())
    wired()
    scaling()
