"""One checkpoint's folder: arrays written by Orbax, the position, copies of files, and digests."""

import filecmp
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from nnkit._core.files import open_atomically, writing

_ARRAYS, _POSITION, _COPIES, _DIGESTS = "arrays", "position/metadata", "copies", "digests.json"

Content = tuple[dict[str, np.ndarray], dict[str, Any]]


def write_checkpoint(folder: Path, content: Content, files: Sequence[Path], process: int) -> None:
    """Fills a new folder, with a copy of each of `files` that exists."""
    arrays, position = content
    for each in folder / _COPIES, (folder / _POSITION).parent:
        each.mkdir(parents=True)
    with _checkpointer(process) as checkpointer:
        checkpointer.save((folder / _ARRAYS).absolute(), args=ocp.args.StandardSave(arrays))
    (folder / _POSITION).write_text(json.dumps(position), encoding="utf-8")
    for path in filter(Path.is_file, files):
        shutil.copy(path, folder / _COPIES)
    written = sorted(filter(Path.is_file, folder.rglob("*")))
    digests = {path.relative_to(folder).as_posix(): _digest(path) for path in written}
    (folder / _DIGESTS).write_text(json.dumps(digests, indent=2), encoding="utf-8")
    for path in *written, folder / _DIGESTS:
        _flush_to_disk(path)


def read_checkpoint(folder: Path, process: int) -> Content | None:
    """It is `None` if the checkpoint is damaged. Orbax reads nothing that fails its digest."""
    if not _has_digests(folder):
        try:
            return _read(folder, process)
        except (PermissionError, MemoryError):
            raise
        except Exception:
            # Orbax raises every kind of error for damage, plain `Exception` included.
            return None
    return _read(folder, process) if _matches_digests(folder) else None


def restore_files(folder: Path, files: Sequence[Path]) -> None:
    """Makes each of `files` what it was when the checkpoint was written."""
    for path in files if _has_digests(folder) else ():
        if not (copy := folder / _COPIES / path.name).exists():
            path.unlink(missing_ok=True)
        elif not (path.exists() and filecmp.cmp(copy, path, shallow=False)):
            with copy.open("rb") as source, open_atomically(path) as target, writing(path):
                shutil.copyfileobj(source, target)


def _has_digests(folder: Path) -> bool:
    """Version 0.4 wrote neither of these."""
    return (folder / _DIGESTS).exists() or (folder / _COPIES).exists()


def _matches_digests(folder: Path) -> bool:
    try:
        digests = dict(json.loads((folder / _DIGESTS).read_bytes()))
        return _POSITION in digests and all(_digest(folder / n) == d for n, d in digests.items())
    except PermissionError:
        raise
    except (OSError, ValueError, TypeError):
        return False


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _read(folder: Path, process: int) -> Content:
    position = json.loads((folder / _POSITION).read_bytes())
    with _checkpointer(process) as checkpointer:
        arrays = checkpointer.restore(
            (folder / _ARRAYS).absolute(), args=ocp.args.StandardRestore()
        )
    return arrays, position


@contextmanager
def _checkpointer(process: int) -> Iterator[ocp.Checkpointer]:
    """Each process is on its own, since it has every array whole."""
    alone = ocp.options.MultiprocessingOptions(
        primary_host=process,
        active_processes={process},
        barrier_sync_key_prefix=f"process{process}",
    )
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    # Orbax's threads log a traceback for each error that they then raise here.
    library = logging.getLogger("absl")
    was_disabled, library.disabled = library.disabled, True
    try:
        with closing(ocp.Checkpointer(handler, multiprocessing_options=alone)) as checkpointer:
            yield checkpointer
    finally:
        library.disabled = was_disabled
