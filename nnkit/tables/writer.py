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
    """Writes the tokens, numbers and arrays that `TokenReader` reads. `open_output` makes one.

    Text has enough digits to be read back exactly.

    Args:
        stream: An open binary file.
        name: The file's name, for errors.
        binary: Whether to write Kaldi's binary form, or its text.

    Attributes:
        offset: The number of bytes that have been written.
    """

    def __init__(self, stream: Any, name: str, binary: bool):
        self.name, self.binary, self.offset = name, binary, 0
        self._stream = stream

    def header(self) -> None:
        """Writes the mark that starts a binary object. Text has none."""
        if self.binary:
            self.raw(BINARY_HEADER)

    def token(self, token: str) -> None:
        """Writes a word, and a space after it.

        Args:
            token: Printable characters, with no space among them.
        """
        if not _TOKEN.fullmatch(token):
            raise ValueError(f"{token!r} is not one word of printable characters.")
        self.text(f"{token} ")

    def integer(self, value: int) -> None:
        """Writes a 32-bit integer.

        Args:
            value: The integer.
        """
        self.raw(struct.pack("<bi", 4, value) if self.binary else b"%d " % value)

    def number(self, value: float, double: bool = False) -> None:
        """Writes a floating-point number.

        Args:
            value: The number.
            double: Whether to store a double, and not a float.
        """
        array = _floats([value], 1, double)
        self.raw(bytes([array.itemsize]) + array.tobytes() if self.binary else _format(array))

    def boolean(self, value: bool) -> None:
        """Writes a boolean, as `T` or `F`.

        Args:
            value: The boolean.
        """
        self.text(("T" if value else "F") + ("" if self.binary else " "))

    def integers(self, values: Iterable[int]) -> None:
        """Writes a list of 32-bit integers, in the form that models have.

        Args:
            values: The integers.
        """
        self._integer_list([(value,) for value in values])

    def pairs(self, values: Iterable[tuple[int, int]]) -> None:
        """Writes a list of pairs of 32-bit integers.

        Args:
            values: The pairs.
        """
        self._integer_list(list(values))

    def vector(self, values: ArrayLike, double: bool = False) -> None:
        """Writes a vector of numbers.

        Args:
            values: An array with one axis.
            double: Whether to store doubles, and not floats.
        """
        array = _floats(values, 1, double)
        if self.binary:
            self._binary_start("DV" if double else "FV", array.shape)
            self._binary_values(array)
        else:
            self.raw(b" [ " + _format(array) + b"]\n")

    def matrix(self, values: ArrayLike | Blocks, double: bool = False) -> None:
        """Writes a matrix. One with no rows or no columns is stored as 0 x 0.

        Args:
            values: A `[rows, columns]` array, or its rows in blocks.
            double: Whether to store doubles, and not floats.
        """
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
        """Writes a matrix in a lossy form. In text, or if it is empty, it is written exactly.

        Args:
            values: A `[rows, columns]` array of finite numbers.
            form: "CM", "CM2" or "CM3"; by default the one that Kaldi would choose.
        """
        array = _floats(values, 2, double=False)
        # Kaldi cannot read its own form of an empty compressed matrix.
        if not self.binary or not array.size:
            self.matrix(array)
            return
        form = form or compression.default_form(array)
        self.raw(f"{form} ".encode() + compression.compress(array, form))

    def text(self, text: str) -> None:
        """Writes text as it is, in UTF-8, even to a binary file.

        Args:
            text: The characters, with any line ending.
        """
        self.raw(text.encode())

    def newline(self) -> None:
        """Ends a line of a text file. In a binary file it writes nothing."""
        if not self.binary:
            self.raw(b"\n")

    def raw(self, content: bytes | memoryview) -> None:
        """Writes bytes as they are.

        Args:
            content: The bytes.
        """
        with writing(self.name):
            self._stream.write(content)
        self.offset += len(content)

    def flush(self) -> None:
        """Passes what has been written on to the file or the pipe."""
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
    """Opens a file in one of Kaldi's forms for writing, and writes its header.

    A regular file appears only if the block succeeds.

    Args:
        name: A file, which is gzipped if it ends in `.gz`, or `-` or `| command`. A `Path` is only
            ever a file.
        binary: Whether to write Kaldi's binary form, or its text.
        allow_commands: Whether a command may be run.

    Yields:
        A writer of tokens, numbers and arrays.

    Raises:
        InputError: The file cannot be written, or the command fails or is not allowed.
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
