"""Reading text and writing files, with errors that name the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

from nnkit.errors import InputError

# Names here, such as /dev/stdout, stand for an open stream even when they lead to a regular file.
_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves `path` either as it was or complete, whenever the process stops."""
    with open_atomically(path) as file, writing(path):
        file.write(content)


@contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that replaces `path`, or what it links to, only if the block succeeds.

    A device or a FIFO cannot be replaced, so it is written in place.
    """
    with writing(path):
        in_place = path.parent in _STREAM_FOLDERS or (path.exists() and not path.is_file())
        target = Path(os.path.realpath(path))
        partial = target.parent / f".{target.name}.{uuid4().hex}.partial"
        file = path.open("ab") if in_place else partial.open("xb")
    try:
        yield file
        with writing(path):
            file.flush()
            if not in_place:
                os.fsync(file.fileno())
                partial.replace(target)
    finally:
        # Closing repeats a flush that failed, which would hide the first error.
        with suppress(OSError):
            file.close()
        partial.unlink(missing_ok=True)


@contextmanager
def writing(name: object) -> Iterator[None]:
    """Turns the system's errors into ones that name what was being written."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: cannot be written: {error.strerror}.") from error
