"""Kaldi's models: loading, inference and training. The outputs go to /dev/null."""

import sys
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import nnkit
from benchmarks import kaldi_peer
from benchmarks.cases import Case, Target, Workload, between, noise, on_gpu
from benchmarks.kaldi_models import FEATURES, NAMES, PDFS, model_file
from benchmarks.processes import CORES, NNKIT, new_folder, run_kaldi, run_python
from nnkit import inference, tables
from nnkit.formats.nnet1 import without_softmax

HOUR_FRAMES = 360_000
STEPS = 2
IMPORT = "importing JAX and Flax"
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def cases(rng: np.random.Generator, scale: float) -> Iterator[Case]:
    def lengths(frames: float) -> list[int]:
        drawn = rng.integers(100, 1000, int(frames * scale) // 100 + 2)
        return drawn[: max(np.searchsorted(np.cumsum(drawn), frames * scale), 2)].tolist()

    seed, short = between(rng, 0, 10**6), [between(rng, 150, 300)]
    some, hour = lengths(18_000), lengths(HOUR_FRAMES)
    equal = [between(rng, 250, 350)] * max(int(32 * scale), 2)
    chunks = 16, max(int(between(rng, 120, 160) * scale), 2)
    for name in NAMES:
        model, factored = (name, seed), name == "TDNN-F"
        step, ratio = 1 if name == "BLSTM" else 3, 1.5 if factored else 2
        inputs = [(short, step), (some, step), (equal, 1)]
        for each, subsampling in inputs[on_gpu() : 3 - on_gpu()]:
            build = partial(_inference, model, each, subsampling, None)
            yield Case(f"{name}, inference", _size(each, subsampling), build, Target(ratio))
        if factored:
            build = partial(_inference, model, some, step, jnp.bfloat16)
            yield Case(f"{name} in bfloat16, inference", _size(some, step), build, Target(2))
        work = f"{name}, {STEPS} training steps", "{} x {} frames".format(*chunks)
        if name == "BLSTM" or not on_gpu():
            yield Case(*work, partial(_training, model, chunks, "Trainer"), Target(5))
        if factored and not on_gpu():
            build = partial(_training, model, chunks, "Trainer, huge pages")
            yield Case(*work, build, Target(5), environment=HUGE_PAGES)
        work = f"{name}, whole process"
        build = partial(_command, model, short, step)
        yield Case(work, _size(short, step), build, Target(1 / 3, IMPORT))
        build = partial(_command, model, hour, step)
        yield Case(work, _size(hour, step), build, Target(1.3 if factored else 2))
    for name in NAMES[1:]:
        target = Target(1) if name == "TDNN-LSTM" else None
        yield Case(f"{name}, loading", "binary", partial(_loading, (name, seed)), target)
    yield Case("TDNN-LSTM, copying", "binary", partial(_copying, ("TDNN-LSTM", seed)))


def _size(lengths: list[int], subsampling: int) -> str:
    span = "-".join(map(str, sorted({min(lengths), max(lengths)})))
    return f"{len(lengths):,} x {span} frames" + (f", 1 in {subsampling}" * (subsampling > 1))


def _utterances(model: tuple, lengths: list[int]) -> list[np.ndarray]:
    return np.split(noise(model[1], sum(lengths), FEATURES), np.cumsum(lengths)[:-1])


def _flops(network: nnkit.Network, frames: int, subsampling: int = 1) -> float:
    """Two for each weight of each frame that the outputs need, leaving out their context."""
    schedule, total = network._schedule(None, subsampling=subsampling), 0.0
    for name, node in schedule.nodes.items():
        if node.component:
            weights = jax.tree.leaves(nnx.state(network.components[node.component], nnx.Param))
            share = len(schedule.residues[name]) / schedule.modulus
            total += 2 * share * frames * sum(each.size for each in weights if each.ndim == 2)
    return total


def _inference(model: tuple, lengths: list[int], subsampling: int, dtype: object) -> Workload:
    path, utterances = model_file(*model), _utterances(model, lengths)
    network, archive = nnkit.load(path), kaldi_peer.write_archive(utterances)
    compute = partial(inference.compute, network, subsampling=subsampling)

    def table_to_table() -> None:
        with tables.open_table("ark:/dev/null") as table:
            for key, output in compute(tables.read_table(archive), dtype=dtype):
                table.write(key, output)

    ours, note = {"`inference.compute`": table_to_table}, ""
    if dtype:
        first = [("first", utterances[0])]
        exact, narrow = (next(compute(first, dtype=each))[1] for each in (None, dtype))
        note = f"largest error {abs(narrow - exact).max() / abs(exact).max():.1%}"
    elif len(set(lengths)) == 1:
        x = jnp.asarray(np.stack(utterances))
        ours["Network"] = lambda: network(x, subsampling=subsampling).outputs
    peers, start_ups = kaldi_peer.inference(path, utterances, subsampling)
    roofline = {"flops": _flops(network, sum(lengths), subsampling)}
    roofline |= {"dtype": "bfloat16"} if dtype else {"precision": "highest"}
    return Workload(ours, peers, start_ups=start_ups, note=note, **roofline)


def _command(model: tuple, lengths: list[int], subsampling: int) -> Workload:
    """A short job is timed once the cache has its program, and a long one with an empty cache."""
    path, utterances, cache = model_file(*model), _utterances(model, lengths), new_folder()
    arguments = path, kaldi_peer.write_archive(utterances), "ark:/dev/null"
    command = *NNKIT, "compute", f"--frame-subsampling-factor={subsampling}", *arguments
    importing = partial(run_python, cache, sys.executable, "-c", "import jax, flax.nnx")
    # Python's own bytecode cache is filled first, as installing does.
    run_python(cache, sys.executable, "-c", "import nnkit.cli, nnkit.formats, nnkit.inference")
    return Workload(
        {"`nnkit compute`": partial(run_python, cache, *command)},
        kaldi_peer.inference(path, utterances, subsampling)[0],
        {IMPORT: importing} if len(lengths) == 1 else {},
        flops=_flops(nnkit.load(path), sum(lengths), subsampling),
        precision="highest",
        once=len(lengths) > 1,
    )


def _training(model: tuple, chunks: tuple[int, int], interface: str) -> Workload:
    """The steps after the first. In all of them natural gradient updates its estimates."""
    from nnkit.training.step import Trainer

    path, x = model_file(*model), noise(model[1], *chunks, FEATURES)
    labels = np.random.default_rng(model[1]).integers(PDFS, size=chunks, dtype=np.int32)
    network = without_softmax(nnkit.load(path))
    peers, start_ups = kaldi_peer.training(path, x, labels, STEPS, network.context())
    flops = 3 * STEPS * _flops(network, labels.size)
    network = network.add("labels", nnkit.graph.ops.Input(PDFS), tags="label")
    network = network.add("loss", nnkit.graph.ops.CrossEntropy(), ["labels", "output"], "criterion")
    network.train()
    optimiser = nnkit.optim.kaldi_sgd(1e-3, nnkit.update_options(network), sequences=len(x))
    if model[0] == "BLSTM":
        optimiser = nnkit.optim.clipped_momentum(1e-5, clip=250)

    def loss(network: nnkit.Network, batch: dict, key: jax.Array) -> tuple[jax.Array, None]:
        return network.loss(batch, key=key), None

    trainer, after_first = Trainer(network, loss, lambda _: optimiser, 0), []
    step = partial(trainer.step, {"input": x, "labels": labels}, 0, 0.0, len(x))

    def steps() -> object:
        if not after_first:
            step()
            after_first.append(jax.tree.map(jnp.copy, trainer.state.rest))
        trainer.state = trainer.state._replace(rest=jax.tree.map(jnp.copy, after_first[0]))
        return [step() for _ in range(STEPS)]

    return Workload({interface: steps}, peers, start_ups=start_ups, peers_repeat=CORES, flops=flops)


def _loading(model: tuple) -> Workload:
    path, own = model_file(*model), new_folder() / "model.safetensors"
    nnkit.save(nnkit.load(path), own)
    ours = {"`load`": partial(nnkit.load, path), "`load`, nnkit's format": partial(nnkit.load, own)}
    size = path.stat().st_size
    return Workload(ours, kaldi_peer.loading(path), moved_bytes=2 * size, note=f"{size >> 20} MB")


def _copying(model: tuple) -> Workload:
    path, cache = model_file(*model), new_folder()
    command = *NNKIT, "convert", path, "/dev/null", "--to=kaldi"
    peers = {"nnet3-copy": partial(run_kaldi, ["nnet3-copy", path, "/dev/null"])}
    ours = {"`nnkit convert`": partial(run_python, cache, *command)}
    return Workload(ours, peers if kaldi_peer.has_kaldi() else {})
