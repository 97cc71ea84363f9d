"""Full-size Kaldi models beside Kaldi: python -m benchmarks.kaldi KALDI_BIN DEFINITION...

Kaldi's start-up is subtracted, as nnkit's compiling is left out. Each row first tries Kaldi's
programs and settings, one process on both cores and one on each, and then races the fastest.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import nnkit
from benchmarks.timing import describe_machine, print_header, print_row
from nnkit import inference, tables
from nnkit.training.step import Trainer

ROUNDS = 3
UTTERANCES, FRAMES = 32, 300
CHUNKS, CHUNK_FRAMES, STEPS = 16, 150, 2
Command = Callable[[str], list[str]]
"""From the name of a share of the work."""


class Bench:
    def __init__(self, binaries: Path, definition: Path, folder: Path):
        self.binaries, self.folder, self.name = binaries, folder, definition.stem
        self.is_nnet1 = definition.suffix == ".proto"
        self.kaldi("nnet-initialize" if self.is_nnet1 else "nnet3-init", definition, "first")
        self.network = nnkit.load(folder / "first")
        self.width, self.pdfs = self.network.width("input"), self.network.width("output")
        self.rng = np.random.default_rng(0)

    def kaldi(self, *command: object) -> None:
        self.seconds(lambda _: list(map(str, command)), [""])

    def seconds(self, command: Command, shares: list[str]) -> float:
        """Runs one process for each share, and gives each its part of the cores."""
        environment = {n: v for n, v in os.environ.items() if not n.startswith("OPENBLAS")}
        environment["OPENBLAS_NUM_THREADS"] = str(max((os.cpu_count() or 1) // len(shares), 1))
        start, running = time.perf_counter(), []
        for program, *arguments in map(command, shares):
            log = tempfile.TemporaryFile()  # noqa: SIM115
            arguments = [self.binaries / program, *arguments]
            running.append(
                (subprocess.Popen(arguments, cwd=self.folder, env=environment, stderr=log), log)
            )
        for process, log in running:
            with log:
                if process.wait():
                    log.seek(0)
                    raise RuntimeError(log.read().decode()[-2000:])
        return time.perf_counter() - start

    def write(self, name: str, arrays: np.ndarray, kind: tables.Kind = "matrix") -> None:
        with tables.open_table(f"ark:{self.folder / name}", kind) as table:
            for index, array in enumerate(arrays):
                table.write(f"utt{index:03}", array)

    def training(self) -> None:
        """The steps after the first, which has natural gradient's start-up in it."""
        x = self.rng.normal(size=(CHUNKS, CHUNK_FRAMES, self.width)).astype(np.float32)
        labels = self.rng.integers(self.pdfs, size=x.shape[:2], dtype=np.int32)
        command = self._training_command(x, labels)
        ours = self._our_training(x, labels)
        extra = CHUNKS * CHUNK_FRAMES * STEPS
        theirs = [(command, ["long"], ["short"], 1), (command, ["long"] * 2, ["short"] * 2, 2)]
        self._race("training", extra, ours, theirs)
        self.network = nnkit.load(self.folder / "short.model")

    def inference(self, subsampling: int) -> None:
        x = self.rng.normal(size=(UTTERANCES, FRAMES, self.width)).astype(np.float32)
        for name, part in (
            ("all", x),
            ("half", x[: UTTERANCES // 2]),
            ("one", x[:1, :subsampling]),
        ):
            self.write(name, part)
        flags = [f"--frame-subsampling-factor={subsampling}", f"--frames-per-chunk={FRAMES}"]
        sizes = f"--minibatch-size={UTTERANCES}", f"--edge-minibatch-size={UTTERANCES}"
        programs = [["nnet3-compute", *flags], ["nnet3-compute-batch", *flags, *sizes]]
        theirs = []
        for program in [["nnet-forward"]] if self.is_nnet1 else programs:

            def command(share: str, program: list[str] = program) -> list[str]:
                return [*program, "--use-gpu=no", "short.model", f"ark:{share}", "ark:/dev/null"]

            theirs += [(command, ["all"], ["one"], 1), (command, ["half"] * 2, ["one"] * 2, 1)]

        def ours() -> None:
            utterances = tables.read_table(f"ark:{self.folder / 'all'}")
            with tables.open_table("ark:/dev/null") as table:
                for key, output in inference.compute(
                    self.network, utterances, subsampling=subsampling
                ):
                    table.write(key, output)

        label = "inference" + (f", subsampled by {subsampling}" if subsampling > 1 else "")
        self._race(label, x[..., 0].size, ours, theirs)

    def _training_command(self, x: np.ndarray, labels: np.ndarray) -> Command:
        for name, steps in (("short", 1), ("long", 1 + STEPS)):
            self.write(f"{name}.feats", np.concatenate([x] * steps))
            self.write("ali", np.concatenate([labels] * steps), "integers")
            self.kaldi("ali-to-post", "ark:ali", f"ark:{name}.post")
            if not self.is_nnet1:
                left, right = self.network.context()
                context = f"--left-context={left}", f"--right-context={right}"
                sizes = f"--num-pdfs={self.pdfs}", f"--num-frames={CHUNK_FRAMES}"
                self.kaldi(
                    "nnet3-get-egs",
                    *sizes,
                    *context,
                    f"ark:{name}.feats",
                    f"ark:{name}.post",
                    "ark:egs",
                )
                self.kaldi(
                    "nnet3-merge-egs", f"--minibatch-size={CHUNKS}", "ark:egs", f"ark:{name}.egs"
                )
        if not self.is_nnet1:
            return lambda n: ["nnet3-train", "--use-gpu=no", "first", f"ark:{n}.egs", f"{n}.model"]
        flags = (
            "--use-gpu=no",
            f"--num-streams={CHUNKS}",
            "--learn-rate=1e-5",
            "--max-frames=100000",
        )
        program = "nnet-train-multistream-perutt"
        return lambda n: [program, *flags, f"ark:{n}.feats", f"ark:{n}.post", "first", f"{n}.model"]

    def _our_training(self, x: np.ndarray, labels: np.ndarray) -> Callable[[], object]:
        network = nnkit.formats.nnet1.without_softmax(self.network)
        network = network.add("labels", nnkit.graph.ops.Input(self.pdfs), tags="label")
        network = network.add(
            "loss", nnkit.graph.ops.CrossEntropy(), ["labels", "output"], "criterion"
        )
        network.train()
        optimiser = nnkit.optim.kaldi_sgd(1e-3, nnkit.update_options(network), sequences=CHUNKS)
        if self.is_nnet1:
            optimiser = nnkit.optim.clipped_momentum(1e-5, clip=250)

        def loss(network: nnkit.Network, batch: dict, key: jax.Array) -> tuple[jax.Array, None]:
            return network.loss(batch, key=key), None

        trainer, batch = (
            Trainer(network, loss, lambda _: optimiser, 0),
            {"input": x, "labels": labels},
        )
        trainer.step(batch, 0, 0.0, CHUNKS)
        after_first = jax.tree.map(jnp.copy, trainer.state.rest)

        def steps() -> None:
            # The same steps as Kaldi's, in all of which natural gradient updates its estimates.
            trainer.state = trainer.state._replace(rest=jax.tree.map(jnp.copy, after_first))
            jax.block_until_ready([trainer.step(batch, 0, 0.0, CHUNKS) for _ in range(STEPS)])

        return steps

    def _race(
        self, label: str, frames: int, ours: Callable[[], object], theirs: list[tuple]
    ) -> None:
        """Each of `theirs` is a command, its work, its start-up, and how often it does the work."""

        @functools.cache
        def start_up(command: Command, *shares: str) -> float:
            return self.seconds(command, list(shares))

        def their_seconds(command: Command, work: list[str], start: list[str], times: int) -> float:
            return (self.seconds(command, work) - start_up(command, *start)) / times

        def our_seconds() -> float:
            start = time.perf_counter()
            ours()
            return time.perf_counter() - start

        ours()
        tried = [their_seconds(*each) for each in theirs]
        best = theirs[int(np.argmin(tried))]
        rounds = [(our_seconds(), their_seconds(*best)) for _ in range(ROUNDS)]
        our, their = (statistics.median(each) for each in zip(*rounds, strict=True))
        setting = f"{len(best[1])} x {best[0]('')[0]}"
        rates = [f"{frames / seconds:,.0f}" for seconds in (our, their)]
        ratios = [f"{seconds / our:.2f}" for seconds in (their, min(tried[::2]))]
        print_row([self.name, label, *rates, setting, *ratios])


def main(binaries: str, *definitions: str) -> None:
    print(describe_machine())
    columns = ["nnkit", "Kaldi", "its best setting", "x that", "x one process"]
    print_header("Input frames per second", ["model", "work", *columns])
    for definition in map(Path, definitions):
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(binaries), definition.resolve(), Path(folder))
            bench.training()
            for subsampling in (1,) if bench.is_nnet1 else (1, 3):
                bench.inference(subsampling)


if __name__ == "__main__":
    main(*sys.argv[1:])
