"""A run's directory: its lock, its record, its metrics and its models."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self

import filelock
import jax
import numpy as np
from flax import nnx

from nnkit._core.errors import InputError
from nnkit._core.files import check_output, write_atomically, writing
from nnkit._core.settings import Settings
from nnkit.training.config import TaskConfig
from nnkit.training.devices import Team

RECORD_VERSION = 1


class _Record(Settings):
    """What `run.json` holds.

    Attributes:
        data: The digest of each data set.
        start: The `_checksum` of the starting weights, unless the seed alone gave them.
        status: A run that `failed` with nothing to keep gives way to any other.
    """

    version: int
    config: dict[str, Any]
    data: dict[str, str]
    start: tuple[float, float] | None
    status: Literal["started", "finished", "failed"]


class Run:
    """The directory of a training run, which has its checkpoints, metrics and models.

    Pass it to `train`, inside a `with` block, which locks it. Training then resumes from its last
    checkpoint, if it has one.

    Args:
        directory: The folder, which is made if it does not exist.
        config: The run's settings. They are recorded, or compared with the record.
        team: The devices and processes that train; by default one device.

    Attributes:
        model: The path of the final model.
        best: The path of the model with the best validation score.
        metrics: The path of the metrics, which have a JSON object on each line.
        curves: The path where `nnkit train` draws them.
        checkpoints: The folder of checkpoints, which goes when the run finishes.
        features: A folder for the feature cache, which goes then too.
        was_finished: Whether `train` found the model already there.

    Raises:
        InputError: On entering, another process has the directory, or it has a run with other
            settings.
    """

    def __init__(self, directory: str | Path, config: TaskConfig, team: Team | None = None):
        self.directory, self.team = Path(directory), team or Team()
        self.model = self.directory / "model.safetensors"
        self.best = self.directory / "best.safetensors"
        self.metrics = self.directory / "metrics.jsonl"
        self.curves = self.directory / "curves.png"
        self._record = self.directory / "run.json"
        self._resume = self.directory / "nnkit-resume"
        self.checkpoints, self.features = self._resume / "checkpoints", self._resume / "features"
        self._outputs = self.model, self.best, self.metrics, self.curves, self._record
        self._config, self.was_finished = config, False
        self._exit: ExitStack | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            with self.team.sharing_errors():
                if self.team.leads:
                    stack.enter_context(self._locked())
                    self._check()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        assert self._exit is not None
        self._exit.close()
        self._exit = None

    def begin(self, data: Mapping[str, str], start: nnx.Module | None) -> None:
        """Records the run, or checks that its data and starting model are what they were.

        Args:
            data: The fingerprint of each data set, under the name that an error gives it.
            start: The model that training starts from, or None if the seed alone gives it.

        Raises:
            InputError: The directory has a run with other data or another starting model.
        """
        if self._exit is None:
            raise ValueError("A Run has to be used inside its `with` block, which locks it.")
        with self.team.sharing_errors():
            self.was_finished = self.model.exists()
            if not self.team.leads:
                return
            for path in () if self.was_finished else self._outputs:
                check_output(path)
            checksum = None if start is None else _checksum(start)
            if (stored := self._stored()) and stored.status != "failed":
                self._compare(stored.data, data, values=False)
                if not _checksums_match(stored.start, checksum):
                    raise self._other("starting model was another")
                return
            config = self._config.model_dump(mode="json")
            fields = {"config": config, "data": dict(data), "start": checksum, "status": "started"}
            self._write(_Record(version=RECORD_VERSION, **fields))

    def finish(self) -> None:
        """Marks the run as finished, once its model is written, and removes its checkpoints."""
        with self.team.sharing_errors():
            if self.team.leads:
                self._set_status("finished")
                for folder in self.checkpoints, self.features:
                    shutil.rmtree(folder, ignore_errors=True)
                with suppress(OSError):
                    self._resume.rmdir()
                for path in self._outputs:
                    for partial in self.directory.glob(f".{path.name}.*.partial"):
                        partial.unlink(missing_ok=True)

    def abandon(self) -> None:
        """Frees the directory for other settings, unless it has a checkpoint or a model."""
        if self.team.leads and not self._has_results():
            with suppress(InputError):
                self._set_status("failed")

    def rewind_metrics(self, size: int) -> None:
        """Drops the lines of the steps that will be taken again.

        Args:
            size: The bytes of the metrics file to keep.
        """
        if self.team.leads and self.metrics.exists() and self.metrics.stat().st_size > size:
            os.truncate(self.metrics, size)

    def log(self, line: Mapping[str, Any]) -> int:
        """Appends a line to the metrics file.

        Args:
            line: JSON values by name. A number that is not finite is written as null.

        Returns:
            The file's size in bytes; 0 in any process but the first, which alone writes.
        """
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
            for path in self.model, self.best, self.metrics, *self.checkpoints.glob("*"):
                if path.exists():
                    raise InputError(f"{path}: already exists; remove it, or choose another --out.")
        elif stored.status == "finished" and not self.model.exists():
            raise self._other(f"{self.model.name} was finished, but has gone")
        elif stored.status != "failed" or self._has_results():
            self._compare({"task": stored.config.get("task")}, {"task": self._config.task})
            configs = type(self._config).parse(stored.config, self._record), self._config
            old, new = (_flat(each.model_dump(mode="json")) for each in configs)
            self._compare(old, new)

    def _has_results(self) -> bool:
        return self.model.exists() or self.best.exists() or any(self.checkpoints.glob("*"))

    def _compare(self, old: Mapping[str, Any], new: Mapping[str, Any], values: bool = True) -> None:
        for key in sorted((old.keys() | new.keys()) - self._config.may_change):
            if old.get(key) != new.get(key):
                change = f"was {old.get(key)!r}, not {new.get(key)!r}" if values else "was another"
                raise self._other(f"{key} {change}")

    def _other(self, difference: str) -> InputError:
        return InputError(
            f"{self.directory}: already exists, and holds a run whose {difference}; "
            "remove it, or choose another --out."
        )

    def _set_status(self, status: str) -> None:
        if stored := self._stored():
            self._write(stored.model_copy(update={"status": status}))

    def _write(self, record: _Record) -> None:
        write_atomically(self._record, (record.model_dump_json(indent=2) + "\n").encode())

    def _stored(self) -> _Record | None:
        if not self._record.exists():
            return None
        try:
            # Not `read_text`, which is for inputs, and this file is replaced.
            values = json.loads(self._record.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self._record}: not the record of a run: {error}.") from error
        if isinstance(values, dict) and values.get("version", 0) != RECORD_VERSION:
            raise InputError(f"{self._record}: is not of format version {RECORD_VERSION}.")
        return _Record.parse(values, self._record)


def _checksum(model: nnx.Module) -> tuple[float, float]:
    """The weights' norm and one projection. Unlike a digest, it survives rounding."""
    squares = projection = 0.0
    for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)):
        weights = np.nan_to_num(np.asarray(leaf, np.float64).ravel(), posinf=0, neginf=0)
        squares += weights @ weights
        projection += weights @ np.cos(np.arange(len(weights)))
    return float(np.sqrt(squares)), float(projection)


def _checksums_match(one: tuple[float, float] | None, other: tuple[float, float] | None) -> bool:
    if one is None or other is None:
        return one == other
    return np.allclose(one, other, rtol=0, atol=1e-5 * one[0])


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
