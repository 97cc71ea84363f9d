"""Peak memory and loading speed as a corpus grows: `python -m benchmarks.corpus`."""

import json
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.processes import NNKIT, new_folder, run_python
from benchmarks.report import print_header, print_row
from nnkit import data, training
from nnkit.training.augment import Augmenter

CONFIG = Path(__file__).parent.parent / "configs/digits.yaml"


def repeated(source: Path, hours: int) -> Path:
    """A data directory that lists the source's recordings again and again, under new keys."""
    directory, seconds, rows = source.with_name(f"{hours} hours"), 0.0, []
    utterances = [(u, soundfile.info(u.path).duration) for u in data.read_data_directory(source)]
    for utterance, duration in cycle(utterances):
        rows.append((f"u{len(rows)}", utterance))
        if (seconds := seconds + duration) >= 3600 * hours:
            break
    directory.mkdir()
    (directory / "wav.scp").write_text("".join(f"{key} {u.path}\n" for key, u in rows))
    (directory / "text").write_text("".join(f"{key} {' '.join(u.words)}\n" for key, u in rows))
    return directory


def measure(directory: Path) -> list[str]:
    out, cache, start = directory / "out", directory / "cache", time.perf_counter()
    command = [*NNKIT, "train", CONFIG, "--set", "training.epochs=1"]
    options = ["--data", directory, "--out", out, "--cache", cache]
    usage = run_python(new_folder(), *command, *options)
    seconds = time.perf_counter() - start
    epoch = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])

    config = training.read_config(CONFIG)
    corpus, _ = training.load_corpora(config, directory, cache=cache)
    augment = Augmenter(config, np.zeros(config.features.dimension), corpus.labels, 1)
    batcher = data.Batcher(corpus.features, corpus.labels, batch_size=config.training.batch_size)
    start = time.perf_counter()
    frames = sum(make().lengths.sum() for make in batcher.makers(np.random.default_rng(0), augment))
    speeds = epoch["frames_per_second"], frames / (time.perf_counter() - start)
    figures = len(corpus.labels), usage.peak_bytes >> 20, seconds, *speeds
    return [f"{each:,.0f}" for each in figures]


def main() -> None:
    columns = ["hours", "utterances", "peak MB", "whole process, s", "training, frames/s"]
    print_header("One epoch", [*columns, "the loader alone, frames/s"])
    corpus = new_folder() / "corpus"
    data.synthesise_corpus(corpus)
    for hours in 1, 10:
        print_row([hours, *measure(repeated(corpus / "train", hours))])


if __name__ == "__main__":
    main()
