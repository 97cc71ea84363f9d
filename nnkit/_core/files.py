"""Reading text and writing files, with errors that name the file.

Every reader calls `note_input`, and every writer `open_atomically`. That is how a command, which
runs inside `protecting_inputs`, never replaces a file that it reads.
"""

import functools
import io
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from uuid import uuid4

from nnkit._core.errors import InputError

MAX_STREAMED_TEXT_BYTES = 1 << 28
# Names here, such as /dev/stdout, stand for an open stream even when they lead to a regular file.
_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
_ACCESS_LIST = "system.posix_acl_access"

_Inode = tuple[int, int]
_Name = str | Path | int


class OutputIsInputError(InputError):
    """A fault of the command line, so nothing that skips bad entries may pass over it."""


@dataclass
class _FilesInUse:
    """The regular files that a command has read, and those that it is about to replace."""

    inputs: dict[_Inode, _Name] = field(default_factory=dict)
    outputs: dict[_Inode, Path] = field(default_factory=dict)
    refusal: OutputIsInputError | None = None

    def check(self, inode: _Inode) -> None:
        source, output = self.inputs.get(inode), self.outputs.get(inode)
        # A new file may have the inode of one that has been removed.
        if source is None or output is None or _inode(source) != _inode(output):
            return
        source = "standard input" if isinstance(source, int) else source
        what = "also an input" if str(source) == str(output) else f"the same file as {source}"
        self.refusal = OutputIsInputError(
            f"{output}: is {what}, which writing it would destroy; choose another name."
        )
        raise self.refusal


# These are not context variables, since a command reads and writes in several threads.
_files_in_use: _FilesInUse | None = None
_partials: set[Path] = set()


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """Refuses to both read and replace a file inside the block, whichever is tried second."""
    global _files_in_use
    outer, _files_in_use = _files_in_use, _FilesInUse()
    try:
        yield
    finally:
        _files_in_use = outer


def inputs_are_protected() -> bool:
    return _files_in_use is not None


def note_input(file: _Name) -> None:
    """Records that a file is about to be read, by its name or descriptor. It need not exist."""
    if (files := _files_in_use) and (inode := _inode(file)):
        files.inputs[inode] = file
        files.check(inode)


@contextmanager
def replacing(path: Path) -> Iterator[None]:
    """Refuses a file that is an input or read-only, and its use as an input inside the block."""
    files = _files_in_use or _FilesInUse()
    if (inode := _inode(path)) is None:
        yield
        return
    files.outputs[inode] = path
    try:
        files.check(inode)
        # Renaming over it would need only the folder's permission.
        if path.parent not in _STREAM_FOLDERS and not os.access(path, os.W_OK):
            raise InputError(f"{path}: is read-only; remove it, or choose another name.")
        yield
    finally:
        files.outputs.pop(inode, None)


def check_output(path: Path) -> None:
    """Raises now what writing `path` would raise later, for being an input or read-only."""
    with replacing(path):
        pass


def read_text(path: Path) -> str:
    """Reads UTF-8 text. Only that of a pipe or a device has a limit on its size."""
    note_input(path)
    try:
        with path.open("rb") as file:
            content = file.read(-1 if path.is_file() else MAX_STREAMED_TEXT_BYTES)
            if not path.is_file() and file.read(1):
                raise InputError(
                    f"{path}: gives more than {MAX_STREAMED_TEXT_BYTES:,} bytes, the limit for "
                    "text from a pipe or a device; put it in a file."
                )
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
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

    The new file has the old one's permissions. A device or a FIFO cannot be replaced, so it is
    written in place.
    """
    with replacing(path), ExitStack() as stack:
        with writing(path):
            in_place = is_stream(path)
            target = Path(os.path.realpath(path))
            partial = target.parent / f".{target.name}.{uuid4().hex}.partial"
            stack.callback(_remove_partial, partial)
            _partials.add(partial)
            # Whoever opens a file keeps their access, so it is private until it is like the old.
            mode = 0o600 if (replaces := not in_place and target.exists()) else 0o666
            opener = functools.partial(os.open, mode=mode)
            file = path.open("ab") if in_place else open(partial, "xb", opener=opener)  # noqa: SIM115
            stack.callback(_close_quietly, file)
            if replaces and os.name == "posix":
                _copy_permissions(target, file.fileno())
        yield file
        # A caller that skips bad entries may have caught it.
        if _files_in_use and _files_in_use.refusal:
            raise _files_in_use.refusal
        with writing(path):
            file.flush()
            if not in_place:
                os.fsync(file.fileno())
                partial.replace(target)


def is_stream(path: Path) -> bool:
    """Returns whether `path` is a device, a pipe or an open descriptor, and not a plain file."""
    return path.parent in _STREAM_FOLDERS or (path.exists() and not path.is_file())


def remove_partial_files() -> None:
    """Cleans up for a process that has to end without leaving its `open_atomically` blocks."""
    for partial in list(_partials):
        _remove_partial(partial)


@contextmanager
def writing(name: object) -> Iterator[None]:
    """Turns the system's errors into ones that name what was being written."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: cannot be written: {error.strerror}.") from error


def _inode(file: _Name) -> _Inode | None:
    """Returns what all the names and links of a regular file have in common."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _copy_permissions(source: Path, descriptor: int) -> None:
    """Gives nobody more access than they had. Some file systems have no permissions to set."""
    status = source.stat()
    for owner, group in (-1, status.st_gid), (status.st_uid, -1):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    if hasattr(os, "setxattr"):
        # The folder may have handed down a list that the old file did not have.
        with suppress(OSError):
            os.removexattr(descriptor, _ACCESS_LIST)
    mode = status.st_mode & 0o777
    if os.fstat(descriptor).st_gid != status.st_gid:
        # The members of the new group were among the others.
        mode &= 0o707 | mode << 3
    elif hasattr(os, "setxattr"):
        with suppress(OSError):
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))
    with suppress(OSError):
        os.fchmod(descriptor, mode)


def _close_quietly(file: IO[bytes]) -> None:
    """Closing repeats a flush that failed, which would hide the first error."""
    with suppress(OSError):
        file.close()


def _remove_partial(partial: Path) -> None:
    with suppress(OSError, ValueError):
        partial.unlink()
    _partials.discard(partial)
