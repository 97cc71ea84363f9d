"""Running nnkit's commands and Kaldi's programs as whole processes."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

NNKIT = sys.executable, "-m", "nnkit"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Linux starts a child's record of its peak at its parent's size, so a small process has to ask.
_WAITER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(str(usage.ru_maxrss))
sys.exit(bool(status))
"""


class Usage(NamedTuple):
    peak_bytes: int


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="nnkit-bench-")


def new_folder() -> Path:
    """It lasts as long as this process."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


def run(*commands: Sequence[object], environment: Mapping[str, str] | None = None) -> None:
    """Runs the commands at the same time, and waits for them all."""
    logs = [tempfile.TemporaryFile() for _ in commands]  # noqa: SIM115
    running = [
        subprocess.Popen([*map(str, command)], env=environment, stdout=log, stderr=log)
        for command, log in zip(commands, logs, strict=True)
    ]
    for status, log in zip([each.wait() for each in running], logs, strict=True):
        with log:
            if status:
                log.seek(0)
                raise RuntimeError(log.read().decode(errors="replace")[-2000:])


def run_python(cache: Path, *command: object) -> Usage:
    """Runs a Python command with nnkit's compilation cache in `cache`."""
    environment = {n: v for n, v in os.environ.items() if "COMPILATION_CACHE" not in n}
    waiter = sys.executable, "-S", "-c", _WAITER, cache / "peak"
    run([*waiter, *command], environment=environment | {"XDG_CACHE_HOME": str(cache)})
    return Usage(int((cache / "peak").read_text()) << (0 if sys.platform == "darwin" else 10))


def has_kaldi() -> bool:
    return _kaldi_program("nnet3-compute") is not None


def run_kaldi(*commands: Sequence[object]) -> None:
    """All at once, each with its share of the cores. Other OpenBLAS settings only slow it."""
    environment = {n: v for n, v in os.environ.items() if not n.startswith("OPENBLAS")}
    environment["OPENBLAS_NUM_THREADS"] = str(max(CORES // len(commands), 1))
    found = ([_kaldi_program(str(name)), *rest] for name, *rest in commands)
    run(*found, environment=environment)


def _kaldi_program(name: str) -> str | None:
    return shutil.which(name, path=os.environ.get("KALDI_BIN"))
