"""Buffered bytes from whatever a Kaldi file name stands for."""

import gzip
import io
import math
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from nnkit._core.errors import InputError
from nnkit._core.files import MAX_STREAMED_TEXT_BYTES, note_input
from nnkit.tables.commands import open_command

CHUNK_BYTES = 1 << 16
# A plain file's size bounds what it can ask for, but a pipe's or a gzip file's does not.
MAX_STREAMED_VALUES = 1 << 27
_GZIP_MAGIC = b"\x1f\x8b"
_WITH_OFFSET = re.compile(r"(.+):([0-9]{1,18})")
_READ_ERRORS = (OSError, EOFError, zlib.error)


class Source:
    """A stream that can be looked into before it is consumed.

    Attributes:
        offset: Of the next byte; in a gzip file, after decompression.
        allocate: Makes the arrays that a plain file is read into, from a shape and a type.
    """

    def __init__(self, stream: Any, name: str, offset: int = 0, size: int | None = None):
        self.name, self.offset = name, offset
        self.allocate: Callable[[tuple[int, ...], Any], np.ndarray] = np.empty
        self._stream, self._size = stream, size
        self._buffer, self._position = b"", 0
        self._broken = False

    def look(self, count: int) -> bytes:
        """The next `count` bytes, or all that are left."""
        while len(self._buffer) - self._position < count and self._fill():
            pass
        return self._buffer[self._position : self._position + count]

    def match(self, pattern: re.Pattern[bytes], limit: int) -> re.Match[bytes]:
        """Matches a pattern that cannot fail, reading no further ahead than it has to."""
        while True:
            end = self._position + limit
            found = pattern.match(self._buffer, self._position, end)
            assert found is not None
            if found.end() < len(self._buffer) or found.end() == end or not self._fill():
                return found

    def buffered(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        """Consumes a match that has already been read from the stream, if there is one."""
        if found := pattern.match(self._buffer, self._position):
            self.skip(found.end() - self._position)
        return found

    def seek(self, offset: int) -> bool:
        """Moves within a plain file. It is false of any other stream, or past the end."""
        if self._size is None or offset > self._size:
            return False
        position = self._position + offset - self.offset
        # An array that is read past the buffer leaves it used up, and out of step with `offset`.
        if self._position <= position < len(self._buffer):
            self._position = position
        else:
            self._read(self._stream.seek, offset)
            self._buffer, self._position = b"", 0
        self.offset = offset
        return True

    def skip(self, count: int) -> None:
        """Consumes bytes that have been looked at."""
        self._position += count
        self.offset += count

    def accept(self, prefix: bytes) -> bool:
        found = self._buffer.startswith(prefix, self._position) or (
            self.look(1) == prefix[:1] and self.look(len(prefix)) == prefix
        )
        if found:
            self.skip(len(prefix))
        return found

    def until(self, stop: re.Pattern[bytes], most: int | None = None) -> bytes:
        """Consumes the bytes before the first that `stop` matches, or all that are left.

        Args:
            most: How many they may be. By default only a stream has a limit.
        """
        parts, start = [], self.offset
        most = most or (MAX_STREAMED_TEXT_BYTES if self._size is None else None)
        while True:
            found = stop.search(self._buffer, self._position)
            parts.append(self._buffer[self._position : found.start() if found else None])
            self.skip(len(parts[-1]))
            if most and self.offset - start > most:
                raise InputError(
                    f"{self.name}: at byte {start}, a line or a value in text goes on for more "
                    f"than the limit of {most:,} bytes; store it in binary."
                )
            if found or not self._fill():
                return b"".join(parts)

    def array(self, dtype: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
        """Consumes a new array, whose shape comes from the file and so may be absurd."""
        start, count = self.offset, np.dtype(dtype).itemsize * math.prod(shape)
        if count <= len(self._buffer) - self._position:
            self.skip(count)
            content = bytearray(self._buffer[self._position - count : self._position])
            return np.ndarray(shape, dtype, content)
        if self._size is None:
            if math.prod(shape) > MAX_STREAMED_VALUES:
                raise InputError(
                    f"{self.name}: at byte {start}, {what} is over the limit of "
                    f"{MAX_STREAMED_VALUES:,} values from a pipe or a gzip file. Unless that size "
                    "is damage, read it from a plain file."
                )
            content = bytearray()
            while len(content) < count and (part := self._take(count - len(content))):
                content += part
            found = len(content)
            if found == count:
                return np.frombuffer(content, dtype).reshape(shape)
        elif (found := self._left(count)) >= count:
            array = self.allocate(shape, dtype)
            if (found := self._read_into(array.reshape(-1).view(np.uint8).data)) == count:
                return array
        raise InputError(
            f"{self.name}: at byte {start}, expected {count:,} bytes of {what}, "
            f"found {found:,} before the end of the file."
        )

    def drain(self) -> None:
        while not self._broken and self._take(CHUNK_BYTES):
            pass

    def _left(self, wanted: int) -> int:
        """In a plain file, which may have grown since it was opened."""
        if (self._size or 0) - self.offset < wanted:
            self._size = _file_size(self._stream)
        return (self._size or 0) - self.offset

    def _take(self, most: int) -> bytes:
        self.look(1)
        part = self._buffer[self._position : self._position + most]
        self.skip(len(part))
        return part

    def _read_into(self, target: memoryview) -> int:
        count = len(part := self._take(len(target)))
        target[:count] = part
        if count < len(target):
            rest = self._read(self._stream.readinto, target[count:])
            self.offset += rest
            count += rest
        return count

    def _fill(self) -> bool:
        chunk = self._read(self._stream.read1, CHUNK_BYTES)
        if chunk:
            self._buffer, self._position = self._buffer[self._position :] + chunk, 0
        return bool(chunk)

    def _read(self, method: Any, argument: object) -> Any:
        try:
            return method(argument)
        except _READ_ERRORS as error:
            self._broken = True
            raise InputError(
                f"{self.name}: cannot be read after byte {self.offset}: {error}."
            ) from error


class ArchiveOpener(ExitStack):
    """`open_source` for a run of names, which keeps an archive open while they point into it."""

    def __init__(self) -> None:
        super().__init__()
        self._path: str | None = None
        self._source: Source | None = None

    @contextmanager
    def __call__(self, name: str, **options: Any) -> Iterator[Source]:
        parts = _WITH_OFFSET.fullmatch(name)
        if parts and self._source and parts[1] == self._path and self._source.seek(int(parts[2])):
            yield self._source
            return
        with ExitStack() as stack:
            source = stack.enter_context(open_source(name, **options))
            if parts and source.seek(source.offset):
                self.close()
                self._path, self._source = parts[1], source
                self.push(stack.pop_all())
            yield source


@contextmanager
def open_source(
    name: str | Path, *, allow_commands: bool = False, search: Sequence[Path] = ()
) -> Iterator[Source]:
    """Opens `path`, `path:offset`, `-` or `command |`. A `Path` is only ever a file.

    Args:
        search: Where to try a relative path that the working directory does not have.
    """
    with ExitStack() as stack:
        offset, is_command = 0, isinstance(name, str) and name.rstrip().endswith("|")
        if is_command:
            stream = stack.enter_context(open_command(str(name).strip(), allowed=allow_commands))
        elif name == "-":
            name, stream = "standard input", sys.stdin.buffer
            with suppress(io.UnsupportedOperation, AttributeError):
                note_input(stream.fileno())
        else:
            if isinstance(name, str):
                name, offset = split_offset(name)
            name = locate(Path(name), search)
            stream = stack.enter_context(_open_file(name))
        size = _file_size(stream) if isinstance(name, Path) else None
        try:
            zipped = isinstance(stream, io.BufferedReader) and stream.peek(2)[:2] == _GZIP_MAGIC
            if zipped:
                stream, size = stack.enter_context(gzip.GzipFile(fileobj=stream)), None
            if size is not None and offset > size:
                raise InputError(f"{name}: has {size:,} bytes, so it has no offset {offset}.")
            if offset:
                stream.seek(offset)
        except _READ_ERRORS as error:
            raise InputError(f"{name}: cannot be read at byte {offset}: {error}.") from error
        source = Source(stream, str(name), offset, size)
        yield source
        # An exit status and a checksum come only at the end.
        if is_command or (zipped and not offset):
            source.drain()


def split_offset(name: str) -> tuple[str, int]:
    parts = _WITH_OFFSET.fullmatch(name)
    return (parts[1], int(parts[2])) if parts else (name, 0)


def locate(path: Path, search: Sequence[Path]) -> Path:
    """`path` itself if it exists, else the first that does under a folder of `search`."""
    return next(filter(os.path.exists, (folder / path for folder in (Path(), *search))), path)


def _open_file(path: Path) -> io.BufferedReader:
    note_input(path)
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{str(path)!r}: not a file name.") from error


def _file_size(file: Any) -> int | None:
    status = os.fstat(file.fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) else None
