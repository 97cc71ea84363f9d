"""Writing the tokens, numbers and arrays that Kaldi's files are made of, binary or text."""

import gzip
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnkit._core.files import open_atomically, writing
from nnkit.tables import compression
from nnkit.tables.commands import open_command
from nnkit.tables.reader import BINARY_HEADER

# The gzip program's default; Python's, 9, is far slower and gains little.
_GZIP_LEVEL = 6
_TOKEN = re.compile(r"[^\x00-\x20\x7f]+")


class Blocks(NamedTuple):
    """A matrix that comes some rows at a time, so that it is written without ever being whole.

    Attributes:
        shape: The shape of the whole matrix.
        rows: Its rows, as matrices, in order.
    """

    shape: tuple[int, int]
    rows: Iterable[np.ndarray]


class TokenWriter:
    """The inverse of `TokenReader`. Text has enough digits to be read back exactly."""

    def __init__(self, stream: Any, name: str, binary: bool):
        self.name, self.binary, self.offset = name, binary, 0
        self._stream = stream

    def header(self) -> None:
        if self.binary:
            self.raw(BINARY_HEADER)

    def token(self, token: str) -> None:
        if not _TOKEN.fullmatch(token):
            raise ValueError(f"{token!r} is not one word of printable characters.")
        self.text(f"{token} ")

    def integer(self, value: int) -> None:
        self.raw(struct.pack("<bi", 4, value) if self.binary else b"%d " % value)

    def number(self, value: float, double: bool = False) -> None:
        array = _floats([value], 1, double)
        self.raw(bytes([array.itemsize]) + array.tobytes() if self.binary else _format(array))

    def boolean(self, value: bool) -> None:
        self.text(("T" if value else "F") + ("" if self.binary else " "))

    def integers(self, values: Iterable[int]) -> None:
        self._integer_list([(value,) for value in values])

    def pairs(self, values: Iterable[tuple[int, int]]) -> None:
        self._integer_list(list(values))

    def vector(self, values: ArrayLike, double: bool = False) -> None:
        array = _floats(values, 1, double)
        if self.binary:
            self._binary_start("DV" if double else "FV", array.shape)
            self._binary_values(array)
        else:
            self.raw(b" [ " + _format(array) + b"]\n")

    def matrix(self, values: ArrayLike | Blocks, double: bool = False) -> None:
        if not isinstance(values, Blocks):
            array = _floats(values, 2, double)
            values = Blocks((array.shape[0], array.shape[1]), [array])
        # Kaldi has no matrix with only one size of zero.
        (length, width), filled = values.shape, all(values.shape)
        if self.binary:
            self._binary_start("DM" if double else "FM", values.shape if filled else (0, 0))
        else:
            self.raw(b" [" if filled else b" [ ")
        for block in values.rows if filled else ():
            array = _floats(block, 2, double)
            length -= len(array)
            if array.shape[1] != width:
                raise ValueError(f"a block has {array.shape[1]} columns, expected {width}.")
            if self.binary:
                self._binary_values(array)
            else:
                for row in array:
                    self.raw(b"\n  " + _format(row))
        if filled and length:
            raise ValueError(f"the blocks do not add up to the shape {values.shape}.")
        if not self.binary:
            self.raw(b"]\n")

    def compressed(self, values: ArrayLike, form: compression.Form | None = None) -> None:
        """A matrix in a lossy form, by default the one Kaldi would choose. Text stays exact."""
        array = _floats(values, 2, double=False)
        # Kaldi cannot read its own form of an empty compressed matrix.
        if not self.binary or not array.size:
            self.matrix(array)
            return
        form = form or compression.default_form(array)
        self.raw(f"{form} ".encode() + compression.compress(array, form))

    def text(self, text: str) -> None:
        self.raw(text.encode())

    def newline(self) -> None:
        if not self.binary:
            self.raw(b"\n")

    def raw(self, content: bytes | memoryview) -> None:
        with writing(self.name):
            self._stream.write(content)
        self.offset += len(content)

    def flush(self) -> None:
        with writing(self.name):
            self._stream.flush()

    def _binary_start(self, form: str, shape: Iterable[int]) -> None:
        self.token(form)
        for size in shape:
            self.integer(size)

    def _binary_values(self, array: np.ndarray) -> None:
        self.raw(array.reshape(-1).view(np.uint8).data)

    def _integer_list(self, items: list[tuple[int, ...]]) -> None:
        if self.binary:
            self.integer(len(items))
            self.raw(np.array(items, "<i4").tobytes())
        else:
            self.text("[ " + "".join(",".join(map(str, item)) + " " for item in items) + "]\n")


@contextmanager
def open_output(
    name: str | Path, *, binary: bool = True, allow_commands: bool = False
) -> Iterator[TokenWriter]:
    """Opens `path`, `path.gz`, `-` or `| command`, and writes the header.

    A regular file appears only if the block succeeds. A `Path` is only ever a file.
    """
    with open_writer(name, binary=binary, allow_commands=allow_commands) as writer:
        writer.header()
        yield writer


@contextmanager
def open_writer(name: str | Path, *, binary: bool, allow_commands: bool) -> Iterator[TokenWriter]:
    """Like `open_output` without the header, as archives and scripts have none."""
    with ExitStack() as stack:
        if name == "-":
            name, stream = "standard output", sys.stdout.buffer
            sys.stdout.flush()
        elif isinstance(name, str) and not is_file_name(name):
            command = open_command(name.strip(), write=True, allowed=allow_commands)
            stream = stack.enter_context(command)
        else:
            stream = stack.enter_context(open_atomically(Path(name)))
            if Path(name).suffix == ".gz":
                stream = stack.enter_context(_gzipped(stream, name))
        writer = TokenWriter(stream, str(name), binary)
        yield writer
        writer.flush()


def is_file_name(name: str) -> bool:
    return name != "-" and not name.lstrip().startswith("|")


@contextmanager
def _gzipped(stream: Any, name: object) -> Iterator[gzip.GzipFile]:
    zipped = gzip.GzipFile("", "wb", _GZIP_LEVEL, stream, mtime=0)
    try:
        yield zipped
        with writing(name):
            zipped.close()
    finally:
        with suppress(OSError):
            zipped.close()


def _floats(values: ArrayLike, dimensions: int, double: bool) -> np.ndarray:
    array = np.asarray(values, "<f8" if double else "<f4", order="C")
    if array.ndim != dimensions:
        expected = "a vector" if dimensions == 1 else "a matrix"
        raise ValueError(f"the array has shape {array.shape}, expected {expected}.")
    return array


def _format(row: np.ndarray) -> bytes:
    return (b"%.17g " if row.itemsize == 8 else b"%.9g ") * len(row) % tuple(row.tolist())
