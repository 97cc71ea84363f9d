"""A run's last two checkpoints, and going back to the newest that is sound."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from nnkit._core.errors import InputError, raise_problems
from nnkit.training.checkpoint_files import read_checkpoint, restore_files, write_checkpoint
from nnkit.training.devices import is_key, map_as_numbers
from nnkit.training.migrations import migrated
from nnkit.training.run import Run

logger = logging.getLogger(__name__)


class Checkpoints:
    """A new checkpoint replaces the one before the last, and only once it is whole.

    Arrays are stored by their paths, as the host has them, so any devices can resume from them.
    The run's best model and metrics are stored too, so that they go back with the weights.
    """

    def __init__(self, run: Run):
        folder, team = run.checkpoints, run.team
        self._folder, self._team, self._results = folder, team, (run.best, run.metrics)
        self._last: int | None = None
        with team.sharing_errors(), self._naming("cannot hold checkpoints"):
            if team.leads:
                folder.mkdir(parents=True, exist_ok=True)
                # What a killed write left.
                for leftover in set(folder.iterdir()) - {folder / str(n) for n in self._steps()}:
                    shutil.rmtree(leftover, ignore_errors=True)

    def save(self, step: int, arrays: Any, position: dict[str, Any]) -> None:
        with self._team.sharing_errors(), self._naming("a new checkpoint cannot be written"):
            if self._team.leads:
                stored = {name: np.asarray(leaf) for name, leaf in _by_path(arrays).items()}
                draft = self._folder / ".partial"
                try:
                    write_checkpoint(draft, (stored, position), self._results, self._team.process)
                    # Any found damaged stay until now, in case the fault was a passing one.
                    for old in set(self._steps()) - {self._last}:
                        shutil.rmtree(self._folder / str(old))
                    draft.rename(self._folder / str(step))
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
        self._last = step

    def restore(self, like: Any, padded: str) -> tuple[Any, dict[str, Any]] | None:
        """Arrays in the structure of `like`, and the position; `None` if there is no checkpoint.

        Args:
            padded: The part of `like` whose arrays are padded to suit the number of devices.
        """
        if (content := self._newest_sound()) is None:
            self._rewind_results()
            return None
        (stored, position), wanted = content, _by_path(like)
        stored = migrated(stored, wanted)
        raise_problems(
            [
                f"{self._folder}: the checkpoint is of another model, with regard to {name}."
                for name in sorted(stored.keys() | wanted.keys())
                if name not in stored.keys() & wanted.keys()
                or (np.shape(stored[name]) != wanted[name].shape and not name.startswith(padded))
            ]
        )
        self._rewind_results()
        values = (stored.get(_name(path)) for path, _ in jax.tree.leaves_with_path(like))

        def filled(leaf: Any) -> Any:
            array, value = np.zeros(leaf.shape, leaf.dtype), next(values)
            if value is not None:
                common = tuple(map(slice, np.minimum(array.shape, np.shape(value))))
                array[common] = np.asarray(value)[common]
            return jax.device_put(array)

        return self._team.replicate(map_as_numbers(filled, like)), position

    def _newest_sound(self) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
        """The leader says which there are, and each process has to be able to read the one."""
        team, content, damaged = self._team, None, []
        with team.sharing_errors(), self._naming("the checkpoints cannot be read"):
            steps = self._steps() if team.leads else []
        while (step := team.largest(steps.pop() if steps else -1)[0]) >= 0:
            with team.sharing_errors(), self._naming("the checkpoint cannot be read"):
                content = read_checkpoint(self._folder / str(step), team.process)
            if not team.largest(content is None)[0]:
                self._last = step
                break
            content = None
            damaged.append(str(step))
        if damaged and team.leads:
            which = f"of step {damaged[0]} is" if len(damaged) == 1 else "and the one before it are"
            place = "the start" if self._last is None else f"step {self._last}"
            logger.warning(
                f"{self._folder}: the checkpoint {which} damaged; going back to {place}."
            )
        return content

    def _rewind_results(self) -> None:
        with self._team.sharing_errors():
            if self._team.leads and self._last is not None:
                restore_files(self._folder / str(self._last), self._results)
            elif self._team.leads:
                best, _ = self._results
                best.unlink(missing_ok=True)

    def _steps(self) -> list[int]:
        return sorted(int(each.name) for each in self._folder.iterdir() if each.name.isdecimal())

    @contextmanager
    def _naming(self, cause: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError) as error:
            code = re.search(r"os_error_code='(\d+)'", str(error))
            detail = os.strerror(int(code[1])) if code else str(error).partition(" [")[0]
            detail = getattr(error, "strerror", None) or " ".join(detail.split())
            raise InputError(f"{self._folder}: {cause}: {detail}.") from error


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":").replace("/", "|")


def _by_path(tree: Any) -> dict[str, Any]:
    """Orbax refuses empty arrays."""
    return {
        _name(path): jax.random.key_data(leaf) if is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if leaf.size
    }
