"""Reading and writing Kaldi's tables. The files are in the system's cache."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.cases import Case, Target, Workload, between, noise
from benchmarks.processes import has_kaldi, new_folder, run_kaldi
from nnkit import tables


def cases(rng: np.random.Generator, scale: float) -> Iterator[Case]:
    seed = between(rng, 0, 10**6)
    short = rng.integers(20, 80, int(10_000 * scale) + 1), 13
    long = rng.integers(100, 1500, int(2000 * scale) + 1), between(rng, 40, 80)
    for work, kind, compress, sizes in [
        ("Reading a compressed ark", "ark", True, [short, long]),
        ("Reading it through an scp", "scp", True, [long]),
        ("Reading a plain ark", "ark", False, [long]),
    ]:
        for lengths, width in sizes:
            build = partial(_reading, kind, compress, seed, lengths, width)
            yield Case(work, _size(lengths, width), build, Target(1) if compress else None)
    for work, compress in ("Writing a compressed ark", True), ("Writing a plain ark", False):
        lengths, width = long[0][: len(long[0]) // 4 + 1], long[1]
        yield Case(work, _size(lengths, width), partial(_writing, compress, seed, lengths, width))


def matrices(seed: int, lengths: np.ndarray, width: int) -> list[np.ndarray]:
    frames = noise(seed, lengths.max(), width)
    return [frames[:length] for length in lengths]


def write(specifier: str, arrays: Sequence[np.ndarray], **options: Any) -> None:
    with tables.open_table(specifier, **options) as table:
        for index, array in enumerate(arrays):
            table.write(f"utt{index:06}", array)


def count_frames(specifier: str) -> int:
    return sum(len(matrix) for _, matrix in tables.read_table(specifier))


def _size(lengths: np.ndarray, width: int) -> str:
    return f"{len(lengths):,} x {lengths.min()}-{lengths.max()} frames of {width}"


def _reading(kind: str, compress: bool, seed: int, lengths: np.ndarray, width: int) -> Workload:
    folder, peers = new_folder(), {}
    arrays = matrices(seed, lengths, width)
    write(f"ark,scp:{folder / 'ark'},{folder / 'scp'}", arrays, compress=compress)
    specifier = f"{kind}:{folder / kind}"
    if has_kaldi():
        peers["feat-to-len"] = partial(run_kaldi, ["feat-to-len", specifier, "ark:/dev/null"])
    if find_spec("kaldi_native_io"):
        import kaldi_native_io

        def native() -> int:
            with kaldi_native_io.SequentialFloatMatrixReader(specifier) as reader:
                return sum(len(matrix) for _, matrix in reader)

        peers["kaldi-native-io"] = native
    moved = (folder / "ark").stat().st_size + 4 * int(lengths.sum()) * width
    return Workload({"`read_table`": partial(count_frames, specifier)}, peers, moved_bytes=moved)


def _writing(compress: bool, seed: int, lengths: np.ndarray, width: int) -> Workload:
    arrays, peers = matrices(seed, lengths, width), {}
    if find_spec("kaldi_native_io"):
        import kaldi_native_io as io

        def native() -> None:
            method = [io.CompressionMethod.kAutomaticMethod] * compress
            kind = io.CompressedMatrixWriter if compress else io.FloatMatrixWriter
            with kind("ark:/dev/null") as writer:
                for index, array in enumerate(arrays):
                    writer.write(f"utt{index:06}", array, *method)

        peers["kaldi-native-io"] = native
    ours = {"`open_table`": partial(write, "ark:/dev/null", arrays, compress=compress)}
    return Workload(ours, peers, moved_bytes=4 * int(lengths.sum()) * width)
