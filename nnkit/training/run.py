"""A run's directory: its lock, its record, its metrics and its models."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import filelock

from nnkit.errors import InputError
from nnkit.files import read_text, write_atomically, writing
from nnkit.settings import Settings
from nnkit.training.team import Team

RECORD_VERSION = 1
# They cannot change a result. For a file, the content is compared instead of the place.
_FREE_SETTINGS = {
    "data.train",
    "data.valid",
    "model.definition",
    "model.init",
    "model.feature_transform",
    "model.transition_model",
    "training.checkpoint_minutes",
    "training.log_steps",
}


class _Record(Settings):
    """`sources` has the digest of each file that the model starts from, and of each data set."""

    version: int
    config: dict[str, Any]
    sources: dict[str, str]


class Run:
    """Pass it to `train`, inside a `with` block. Training then resumes from its checkpoint.

    Args:
        sources: The files that the model starts from, by any name.

    Raises:
        InputError: Another process has the directory, or it has a run with other settings.
    """

    def __init__(
        self,
        directory: str | Path,
        config: Settings,
        sources: Mapping[str, Path] | None = None,
        team: Team | None = None,
    ):
        self.directory, self.team = Path(directory), team or Team()
        self.model, self.best = (self.directory / f"{n}.safetensors" for n in ("model", "best"))
        self.metrics, self._record = self.directory / "metrics.jsonl", self.directory / "run.json"
        self._resume = self.directory / "nnkit-resume"
        self.checkpoints, self.features = self._resume / "checkpoints", self._resume / "features"
        self._config, self._exit = config, ExitStack()
        self._sources = {name: _digest(path) for name, path in (sources or {}).items()}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            with self.team.failing_together():
                if self.team.leads:
                    stack.enter_context(self._locked())
                    self._check()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def is_finished(self) -> bool:
        """Whether the model is there, and was trained on these data directories."""
        if not self.model.exists():
            return False
        stored = self._stored()
        if stored is None or stored.config["data"] != self._config.model_dump(mode="json")["data"]:
            raise self._taken(self.model)
        self.tidy()
        return True

    def begin(self, fingerprints: Mapping[str, str]) -> None:
        """Records the run, or checks that its data is what it was."""
        with self.team.failing_together():
            if self.model.exists():
                raise self._taken(self.model)
            if not self.team.leads:
                return
            sources, stored = self._sources | dict(fingerprints), self._stored()
            if stored is not None:
                self._compare(stored.sources, sources, values=False)
            config = self._config.model_dump(mode="json")
            record = _Record(version=RECORD_VERSION, config=config, sources=sources)
            write_atomically(self._record, (record.model_dump_json(indent=2) + "\n").encode())

    def abandon(self) -> None:
        """Frees the directory for other settings, unless it has a checkpoint or a model."""
        if self.team.leads and not (self.best.exists() or any(self.checkpoints.glob("*"))):
            self.metrics.unlink(missing_ok=True)
            self._record.unlink(missing_ok=True)

    def tidy(self) -> None:
        """Removes what only resuming needs, and what a killed write left."""
        if self.team.leads:
            shutil.rmtree(self._resume, ignore_errors=True)
            for path in self.model, self.best:
                for partial in self.directory.glob(f".{path.name}.*.partial"):
                    partial.unlink(missing_ok=True)

    def rewind_metrics(self, size: int) -> None:
        """Drops the lines of the steps that will be taken again."""
        if self.team.leads and self.metrics.exists() and self.metrics.stat().st_size > size:
            os.truncate(self.metrics, size)

    def log(self, line: Mapping[str, Any]) -> int:
        """Appends to the metrics, and returns their size in bytes."""
        if not self.team.leads:
            return 0
        line = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()
        }
        with writing(self.metrics), self.metrics.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            return file.tell()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies."""
        new, lock = not self.directory.exists(), self.directory / ".nnkit.lock"
        with ExitStack() as stack:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(lock, blocking=False))
            except filelock.Timeout:
                raise InputError(f"{self.directory}: another process is training there.") from None
            except OSError as error:
                cause = f"cannot hold the model: {error.strerror}"
                raise InputError(f"{self.directory}: {cause}.") from error
            try:
                yield
            finally:
                if new and [*self.directory.iterdir()] == [lock]:
                    with suppress(OSError):
                        lock.unlink()
                        self.directory.rmdir()

    def _check(self) -> None:
        stored = self._stored()
        if stored is None:
            for path in self.model, self.best, self.metrics:
                if path.exists():
                    raise self._taken(path)
            if any(self.checkpoints.glob("*")):
                raise InputError(f"{self._record}: is missing, so {self.checkpoints} is of no use.")
            return
        kind = type(self._config)
        if stored.config.get("task") != (task := getattr(self._config, "task", None)):
            self._compare({"task": stored.config.get("task")}, {"task": task})
        configs = kind.parse(stored.config, self._record), self._config
        old, new = (_flat(each.model_dump(mode="json")) for each in configs)
        self._compare(old, new)
        files = {n: digest for n, digest in stored.sources.items() if not n.endswith(" data")}
        self._compare(files, self._sources, values=False)

    def _compare(self, old: Mapping[str, Any], new: Mapping[str, Any], values: bool = True) -> None:
        for key in sorted((old.keys() | new.keys()) - _FREE_SETTINGS):
            if old.get(key) != new.get(key):
                change = f"was {old.get(key)!r}, not {new.get(key)!r}" if values else "was another"
                raise InputError(
                    f"{self.directory}: holds a run whose {key} {change}; "
                    "remove it, or choose another --out."
                )

    def _stored(self) -> _Record | None:
        if not self._record.exists():
            return None
        try:
            values = json.loads(read_text(self._record))
        except json.JSONDecodeError as error:
            raise InputError(f"{self._record}: not the record of a run: {error}.") from error
        if isinstance(values, dict) and values.get("version", 0) != RECORD_VERSION:
            raise InputError(f"{self._record}: is not of format version {RECORD_VERSION}.")
        return _Record.parse(values, self._record)

    def _taken(self, path: Path) -> InputError:
        return InputError(f"{path}: already exists; remove it, or choose another --out.")


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
