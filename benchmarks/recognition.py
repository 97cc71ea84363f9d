"""The commands that train and decode, on the demo's synthetic speech. They have no peer."""

import functools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cases import Case, Workload, between
from benchmarks.processes import NNKIT, Usage, new_folder, run_python


def cases(rng: np.random.Generator, scale: float) -> Iterator[Case]:
    settings = between(rng, 0, 10**6), max(int(10 * scale), 1)
    yield Case("CTC, training", f"the demo, {settings[1]} epochs", partial(_training, settings))
    for size, many in ("one recording", False), ("the demo's training set", True):
        yield Case("CTC, decoding", size, partial(_decoding, settings, many))


@functools.cache
def _trained(seed: int, epochs: int) -> tuple[Path, Usage]:
    folder = new_folder()
    settings = "--set", f"training.epochs={epochs}", "--set", f"seed={seed}"
    return folder / "out", run_python(
        folder, *NNKIT, "train", "demo", *settings, "--out", folder / "out"
    )


def _training(settings: tuple[int, int]) -> Workload:
    _trained.cache_clear()
    return Workload({"`nnkit train`": lambda: _trained(*settings)[1]}, once=True)


def _decoding(settings: tuple[int, int], many: bool) -> Workload:
    out, _ = _trained(*settings)
    inputs = ["--data", out / "corpus/train"] if many else [min(out.glob("corpus/**/*.wav"))]
    command = *NNKIT, "decode", out / "model.safetensors", *inputs
    return Workload({"`nnkit decode`": partial(run_python, new_folder(), *command)})
