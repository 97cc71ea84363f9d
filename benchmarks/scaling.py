"""Ten times the work, beside a tenth of it."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
from flax import nnx

import nnkit
from benchmarks import tables
from benchmarks.cases import Call, Case, Target, Workload, between, noise, on_gpu
from benchmarks.lstm_work import Shape, function_call, network_call, network_of
from benchmarks.memory import peak_bytes
from benchmarks.processes import new_folder
from benchmarks.search_task import search_task
from benchmarks.transducer import Lattice, fused_loss, gradient
from nnkit import inference, layers, transducer
from nnkit.graph.schedule.schedule import schedule_for

TENTH = "a tenth"


def cases(rng: np.random.Generator, scale: float) -> Iterator[Case]:
    seed = between(rng, 0, 10**6)
    for work, unit, interface, call, (least, most) in [
        ("LSTM, training", "frames", "function", partial(_lstm, function_call), (150, 250)),
        ("LSTM, training", "frames", "Network", partial(_lstm, network_call), (150, 250)),
        ("Inference", "utterances", "`inference.compute`", _inference, (200, 300)),
        ("Reading a compressed scp", "utterances", "`read_table`", _reading, (500, 800)),
        ("RNN-T loss with its joint", "frames", "function", _loss, (150, 250)),
        ("Beam search", "frames", "function", _search, (150, 250)),
        ("Building and scheduling", "nodes", "Network", _scheduling, (500, 800)),
        ("Compiling and running", "nodes", "Network", _compiling, (20, 30)),
    ]:
        size = max(int(between(rng, least, most) * scale), 6)
        build = partial(_tenfold, interface, partial(call, seed), size)
        yield Case(f"Tenfold: {work}", f"{10 * size:,} {unit}", build, Target(1 / 12, TENTH))


def _tenfold(interface: str, build: Callable[[int], Call], size: int) -> Workload:
    tenth, note = build(size), ""
    if not on_gpu():
        jax.block_until_ready(tenth())
        note = f"a tenth takes {(peak_bytes(tenth) or 0) >> 20} MB"
    return Workload({interface: build(10 * size)}, references={TENTH: tenth}, note=note)


def _lstm(build: Callable, seed: int, frames: int) -> Call:
    return build(Shape(frames, 16, 80, 320, 160, seed=seed), True)


def _inference(seed: int, count: int) -> Call:
    network = network_of(Shape(1, 1, 40, 128, 64, seed=seed))
    lengths = np.random.default_rng(seed).integers(100, 1000, count)
    utterances = [(str(n), x) for n, x in enumerate(tables.matrices(seed, lengths, 40))]
    return lambda: sum(1 for _ in inference.compute(network, utterances))


def _reading(seed: int, count: int) -> Call:
    folder, lengths = new_folder(), np.random.default_rng(seed).integers(100, 500, count)
    specifier = f"ark,scp:{folder / 'ark'},{folder / 'scp'}"
    tables.write(specifier, tables.matrices(seed, lengths, 40), compress=True)
    return partial(tables.count_frames, f"scp:{folder / 'scp'}")


def _loss(seed: int, frames: int) -> Call:
    shape = Lattice(4, frames, 40, 200, 128, seed)
    return gradient(fused_loss, shape.joint_arrays(), shape.targets())


def _search(seed: int, frames: int) -> Call:
    model, encoded, lengths, _ = search_task(seed, 40, 128, 16, frames)
    return lambda: transducer.beam_search(model, encoded, lengths, beam=4).scores


def _scheduling(seed: int, nodes: int) -> Call:
    def call() -> None:
        g = nnkit.Builder()
        x = g.input("x", 8)
        h = x + g.past("y")
        for _ in range(nodes // 2):
            h = g.past(h) + x
        g.sum(h, name="y", tags="output")
        schedule_for.cache_clear()
        g.build().look_ahead()

    return call


def _compiling(seed: int, nodes: int) -> Call:
    g = nnkit.Builder(rngs=nnx.Rngs(seed))
    h = g.input("x", 64)
    for _ in range(nodes // 4):
        h = h + g.layer(layers.Tanh, g.layer(layers.Affine, g.past(h), out_features=64))
    g.tag(h, "output")
    network, x = g.build(), noise(seed, 4, 100, 64)

    def call() -> object:
        jax.clear_caches()
        return network(x).outputs

    return call
