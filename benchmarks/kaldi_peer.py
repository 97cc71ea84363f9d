"""Kaldi's programs, at their fastest settings. Each function gives no calls if it is absent."""

import functools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cases import Call, noise, on_gpu
from benchmarks.kaldi_models import FEATURES, PDFS
from benchmarks.processes import CORES, has_kaldi, new_folder, run_kaldi
from benchmarks.tables import write
from benchmarks.timing import seconds_of
from nnkit import tables

Calls = dict[str, Call]
_ON_A_CPU = "--use-gpu=no"
_NNET3_PROGRAMS = [
    ("nnet3-compute", "--frames-per-chunk=600"),
    ("nnet3-compute-batch", "--frames-per-chunk=150", "--minibatch-size=32"),
    ("nnet3-compute-batch", "--frames-per-chunk=300", "--minibatch-size=16"),
]


def is_peer() -> bool:
    """Only its CPU programs are set up, and they are no peer for a GPU."""
    return has_kaldi() and not on_gpu()


def write_archive(arrays: Sequence[np.ndarray], kind: tables.Kind = "matrix") -> str:
    specifier = f"ark:{new_folder() / 'table'}"
    write(specifier, arrays, kind=kind)
    return specifier


def inference(model: Path, utterances: list[np.ndarray], subsampling: int) -> tuple[Calls, Calls]:
    """The work, and its start-up."""
    if not is_peer():
        return {}, {}
    program, processes = _fastest(model)
    if len(utterances) == 1:
        program, processes = _programs(model)[0], 1
    name = _name(program[0], processes)
    start = [utterances[0][:subsampling]] * processes
    work = partial(_inference, model, program, processes, subsampling)
    return {name: work(utterances)}, {name: work(start)}


def loading(model: Path) -> Calls:
    """The quickest way to have Kaldi read a model is to run it on nothing."""
    if not has_kaldi():
        return {}

    def call() -> None:
        try:
            run_kaldi(["nnet3-compute", _ON_A_CPU, model, "ark:/dev/null", "ark:/dev/null"])
        except RuntimeError as error:
            if "Done 0 utterances" not in str(error):
                raise

    return {"nnet3-compute": call}


def training(
    model: Path, x: np.ndarray, labels: np.ndarray, steps: int, context: tuple[int, int]
) -> tuple[Calls, Calls]:
    """The first step and `steps` more, and the first alone, which starts natural gradient.

    A process on each core takes whole minibatches, as Kaldi's parallel jobs do, which is faster
    than one on all the cores. So they do `CORES` times the work between them.
    """
    if not is_peer():
        return {}, {}

    def job(count: int) -> Call:
        features = write_archive([*x] * count)
        alignments, folder = write_archive([*labels] * count, "integers"), new_folder()
        posteriors, single, merged = (f"ark:{folder / name}" for name in ("post", "egs", "merged"))
        run_kaldi(["ali-to-post", alignments, posteriors])
        if _is_nnet1(model):
            flags = f"--num-streams={len(x)}", "--learn-rate=1e-5", "--max-frames=100000"
            command = [program, _ON_A_CPU, *flags, features, posteriors, model, "/dev/null"]
        else:
            flags = f"--left-context={context[0]}", f"--right-context={context[1]}"
            flags += f"--num-pdfs={PDFS}", f"--num-frames={x.shape[1]}"
            run_kaldi(["nnet3-get-egs", *flags, features, posteriors, single])
            run_kaldi(["nnet3-merge-egs", f"--minibatch-size={len(x)}", single, merged])
            command = [program, _ON_A_CPU, model, merged, "/dev/null"]
        return partial(run_kaldi, *[command] * CORES)

    program = "nnet-train-multistream-perutt" if _is_nnet1(model) else "nnet3-train"
    name = _name(program, CORES)
    return {name: job(1 + steps)}, {name: job(1)}


@functools.cache
def _fastest(model: Path) -> tuple[tuple[str, ...], int]:
    """Tries each program as one process on all cores, and as one on each."""
    sample = [noise(0, length, FEATURES) for length in range(200, 800, 25)]
    if _is_nnet1(model):
        sample = sample[: 2 * CORES]
    settings = [(program, count) for program in _programs(model) for count in {1, CORES}]
    return min(settings, key=lambda each: seconds_of(_inference(model, *each, 3, sample)))


def _programs(model: Path) -> list[tuple[str, ...]]:
    return [("nnet-forward",)] if _is_nnet1(model) else _NNET3_PROGRAMS


def _inference(
    model: Path, program: tuple[str, ...], processes: int, subsampling: int, utterances: list
) -> Call:
    flags = [] if _is_nnet1(model) else [f"--frame-subsampling-factor={subsampling}"]
    shares: list[list] = [[] for _ in range(min(processes, len(utterances)))]
    for each in sorted(utterances, key=len, reverse=True):
        min(shares, key=lambda share: sum(map(len, share))).append(each)
    commands = [
        [*program, _ON_A_CPU, *flags, model, write_archive(s), "ark:/dev/null"] for s in shares
    ]
    return partial(run_kaldi, *commands)


def _name(program: str, processes: int) -> str:
    return f"{processes} x {program}" if processes > 1 else program


def _is_nnet1(model: Path) -> bool:
    with model.open("rb") as file:
        return b"<Nnet>" in file.read(16)
