"""Prints one table of nnkit's speed beside its peers', on JAX's default device.

It downloads nothing. A peer that is not installed is left out: Kaldi is looked for in KALDI_BIN or
on the PATH, and torchaudio in TORCHAUDIO_PYTHON or in this Python. A whole run on a CPU also writes
its table and its headline rows into the manual.
"""

import argparse
import json
import os
import platform
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path

# Several processes share a GPU, and a compilation cache would hide the time that compiling takes.
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}

import jax

import nnkit
from benchmarks.cases import Case, on_gpu
from benchmarks.catalogue import cases_for
from benchmarks.processes import CORES, has_kaldi
from benchmarks.report import COLUMNS, cells_of, print_header, print_row, write_pages
from benchmarks.worker import MARK

DOCS = Path(__file__).parent.parent / "docs"
GPU_MINUTES = 7.5
# Of a limited time, the share in which workers may start to compile a case, and then to finish it.
COMPILING_SHARE, READY_SHARE = 0.4, 0.6
PACKAGES = "jax", "flax", "torch", "torchaudio", "onnxruntime", "kaldi-native-io"


class Worker:
    def __init__(self, case: Case, numbers: list[int], options: argparse.Namespace):
        python = os.environ.get("TORCHAUDIO_PYTHON") if case.torchaudio else None
        arguments = options.seed, options.scale, options.rounds, *numbers
        if options.workers > 1:
            arguments += "--together", time.time() + 60 * COMPILING_SHARE * (options.minutes or 1e6)
        # Or a process might spend its start compiling Python, which an installed one does not.
        environment = {**os.environ, **case.environment}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self.numbers, self.stopped = numbers, False
        self.process = subprocess.Popen(
            [python or sys.executable, "-m", "benchmarks.worker", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            start_new_session=True,
        )
        self._lines = (line for line in self.process.stdout if line.startswith(MARK))

    def wait_until_ready(self, deadline: float | None) -> None:
        self._next(deadline)

    def results(self, deadline: float | None) -> Iterator[tuple[int, list[dict]]]:
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        for number in self.numbers:
            found = self._next(deadline)
            ended = {"problem": "out of time"} if self.stopped else {"problem": "it died"}
            yield number, found[1] if found else [ended | {"failed": not self.stopped}]
        self.process.wait()

    def stop(self) -> None:
        self.stopped = True
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)

    def _next(self, deadline: float | None) -> list | None:
        # A line that is already waiting is read, however late it is.
        timer = threading.Timer(max((deadline or 0) - time.time(), 0.1), self.stop)
        if deadline:
            timer.start()
        try:
            line = next(self._lines, None)
        finally:
            timer.cancel()
        return json.loads(line.removeprefix(MARK)) if line else None


def measure(cases: dict[int, Case], options: argparse.Namespace) -> Iterator[tuple[int, list]]:
    def after(share: float) -> float | None:
        return start + 60 * share * options.minutes if options.minutes else None

    start, groups = time.time(), defaultdict[tuple, list[int]](list)
    for index, (number, case) in enumerate(cases.items()):
        # One at a time, each module has a process, so that none inherits much from another.
        group = index % options.workers if options.workers > 1 else case.build.func.__module__
        groups[group, case.torchaudio, *case.environment.items()].append(number)
    with ExitStack() as stack:

        def started(numbers: list[int]) -> Worker:
            worker = Worker(cases[numbers[0]], numbers, options)
            stack.callback(worker.stop)
            return worker

        if options.workers == 1:
            for worker in map(started, groups.values()):
                worker.wait_until_ready(after(1))
                yield from worker.results(after(1))
            return
        workers = [*map(started, groups.values())]
        for worker in workers:
            worker.wait_until_ready(after(READY_SHARE))
        yield from sorted(result for worker in workers for result in worker.results(after(1)))


def describe_machine() -> str:
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    packages = [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    device, cpu_info = jax.devices()[0].device_kind, Path("/proc/cpuinfo")
    if device == "cpu" and cpu_info.exists():
        device = next(iter(re.findall(r"model name\s*: (.*)", cpu_info.read_text())), device)
    machine = f"nnkit {nnkit.__version__}", device, f"{CORES} cores", platform.machine()
    kaldi = "Kaldi" if has_kaldi() else "no Kaldi"
    return ", ".join([*machine, f"Python {platform.python_version()}", *packages, kaldi])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="only the rows whose work and input match this")
    add("--seed", type=int, default=secrets.randbelow(10_000), help="of the inputs; by default new")
    add("--scale", type=float, default=1.0, help="multiplies each input's frames or utterances")
    add("--rounds", type=int, default=7, help="the most timed calls of each implementation")
    add("--workers", type=int, help="that compile at once; by default one, but several on a GPU")
    add("--minutes", type=float, help=f"then it stops; by default {GPU_MINUTES} on a GPU")
    add("--out", type=Path, help="a folder for the pages; by default docs, for a whole CPU run")
    add("--list", action="store_true", help="only name the cases")
    options = parser.parse_args()
    options.workers = options.workers or (max(min(CORES // 2, 8), 1) if on_gpu() else 1)
    if options.minutes is None and on_gpu():
        options.minutes = GPU_MINUTES
    if min(options.rounds, options.workers, options.scale) <= 0 or options.seed < 0:
        parser.error("--rounds, --workers and --scale must be positive, and --seed not negative")
    try:
        pattern = re.compile(options.pattern, re.IGNORECASE)
    except re.error as error:
        parser.error(f"{options.pattern!r} is not a regular expression: {error}")
    every = enumerate(cases_for(options.seed, options.scale))
    cases = {n: case for n, case in every if pattern.search(f"{case.work}: {case.input}")}
    if not cases:
        parser.error(f"no case matches {options.pattern!r}; --list names them")
    if options.list:
        print(*(f"{case.work}: {case.input}" for case in cases.values()), sep="\n")
        return
    conditions = f"{describe_machine()}; seed {options.seed}"
    print_header(conditions, list(COLUMNS))
    # So that the workers are stopped too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    failed, table = False, []
    for number, rows in measure(cases, options):
        for row in rows:
            table.append(cells_of(cases[number], row))
            print_row(table[-1])
            failed |= row.get("failed", False)
    whole = options.scale == 1 and not (options.pattern or options.minutes or failed or on_gpu())
    if options.out or whole:
        write_pages(options.out or DOCS, f"Measured with {conditions}.", table)
    sys.exit(failed)


if __name__ == "__main__":
    main()
