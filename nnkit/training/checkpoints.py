"""The latest checkpoint of a run, written and read by Orbax."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from nnkit.errors import InputError, raise_problems
from nnkit.training.team import Team, is_key, map_as_numbers


class Checkpoints:
    """A new checkpoint replaces the last only once it is whole.

    Arrays are stored by their paths, as the host has them, so any devices can resume from them.
    """

    def __init__(self, folder: Path, team: Team):
        self._folder, self._team = folder, team
        self._manager: Any = None
        # The leader goes first, and clears away what a killed write left.
        for leader in True, False:
            with team.failing_together(), self._naming("cannot hold checkpoints"):
                if team.leads == leader:
                    self._manager = self._open()

    def save(self, step: int, arrays: Any, position: dict[str, Any]) -> None:
        with self._team.failing_together(), self._naming("a new checkpoint cannot be written"):
            if self._team.leads:
                stored = {name: np.asarray(leaf) for name, leaf in _by_path(arrays).items()}
                items = ocp.args.Composite(
                    arrays=ocp.args.StandardSave(stored), position=ocp.args.JsonSave(position)
                )
                # It stays if the write fails, since the other arrays' writes end only later.
                hook, sys.unraisablehook = (
                    sys.unraisablehook,
                    _ignoring_late_writes(sys.unraisablehook),
                )
                self._manager.save(step, args=items, force=True)
                self._manager.wait_until_finished()
                sys.unraisablehook = hook

    def restore(self, like: Any, padded: str) -> tuple[Any, dict[str, Any]] | None:
        """Arrays in the structure of `like`, and the position; `None` if there is no checkpoint.

        Args:
            padded: The part of `like` whose arrays are padded to suit the number of devices.
        """
        with self._team.failing_together(), self._naming("the checkpoint is damaged"):
            if (step := self._manager.latest_step()) is None:
                return None
            items = {"arrays": ocp.args.StandardRestore(), "position": ocp.args.JsonRestore()}
            restored = self._manager.restore(step, args=ocp.args.Composite(**items))
        stored, wanted = restored.arrays, _by_path(like)
        raise_problems(
            [
                f"{self._folder}: the checkpoint is of another model, with regard to {name}."
                for name in sorted(stored.keys() | wanted.keys())
                if name not in stored.keys() & wanted.keys()
                or (np.shape(stored[name]) != wanted[name].shape and not name.startswith(padded))
            ]
        )
        values = (stored.get(_name(path)) for path, _ in jax.tree.leaves_with_path(like))

        def filled(leaf: Any) -> Any:
            array, value = np.zeros(leaf.shape, leaf.dtype), next(values)
            if value is not None:
                common = tuple(map(slice, np.minimum(array.shape, np.shape(value))))
                array[common] = np.asarray(value)[common]
            return jax.device_put(array)

        return self._team.replicate(map_as_numbers(filled, like)), restored.position

    def close(self) -> None:
        self._manager.close()

    def _open(self) -> ocp.CheckpointManager:
        """Each process is on its own, since it has every array whole."""
        team = self._team
        self._folder.mkdir(parents=True, exist_ok=True)
        alone = ocp.options.MultiprocessingOptions(
            primary_host=team.process,
            active_processes={team.process},
            barrier_sync_key_prefix=f"process{team.process}",
        )
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            create=False,
            enable_async_checkpointing=False,
            cleanup_tmp_directories=team.leads,
            multiprocessing_options=alone,
        )
        return ocp.CheckpointManager(self._folder.absolute(), options=options)

    @contextmanager
    def _naming(self, cause: str) -> Iterator[None]:
        # Orbax's threads log a traceback for each error that they then raise here.
        library = logging.getLogger("absl")
        was_disabled, library.disabled = library.disabled, True
        try:
            yield
        except (OSError, ValueError, KeyError) as error:
            code = re.search(r"os_error_code='(\d+)'", str(error))
            detail = os.strerror(int(code[1])) if code else str(error).partition(" [")[0]
            detail = getattr(error, "strerror", None) or " ".join(detail.split())
            raise InputError(f"{self._folder}: {cause}: {detail}.") from error
        finally:
            library.disabled = was_disabled


def _ignoring_late_writes(hook: Callable[..., Any]) -> Callable[..., None]:
    """Orbax closes its event loop at the first failed write, and each later one complains."""

    def filtered(report: Any) -> None:
        if str(report.exc_value) != "Event loop is closed":
            hook(report)

    return filtered


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":").replace("/", "|")


def _by_path(tree: Any) -> dict[str, Any]:
    """Orbax refuses empty arrays."""
    return {
        _name(path): jax.random.key_data(leaf) if is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if leaf.size
    }
