"""Reading the tokens, numbers and arrays that Kaldi's files are made of, binary or text."""

import codecs
import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nnkit._core.errors import InputError
from nnkit.tables import compression
from nnkit.tables.ranges import select, split_range
from nnkit.tables.source import Source, open_source

BINARY_HEADER = b"\0B"
MAX_TOKEN_BYTES = 4096
# Python takes many times the bytes for these that a file does.
MAX_LINE_BYTES = 1 << 25
MAX_LIST_ITEMS = 1 << 22
MAX_SHOWN = 40
_WORD = re.compile(rb"\s*(\S*)")
# Nearly every token has this form, which needs no further check.
_PLAIN_TOKEN = re.compile(rb"([!-~]{1,256}) ")
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")
_LINE_END = re.compile(rb"[\n\0]")
_NOT_SPACE = re.compile(rb"\S")
# Stopping at what no array holds finds a lost bracket without reading the rest of the file.
_ARRAY_END = re.compile(rb"[\]\[<\0]")
_MATRIX_FORMS = ("FM", "DM", *compression.FORMS)
_VECTOR_FORMS = ("FV", "DV")
_FLOAT_TYPES = {"F": "<f4", "D": "<f8"}
T = TypeVar("T")


class TokenReader:
    """Reads the tokens, numbers and arrays of one of Kaldi's files. `open_input` makes one.

    If the file has something else, a method raises an `InputError` that names the file, the byte
    offset and what was expected.

    Args:
        source: The file's bytes.

    Attributes:
        name: The file's name, for errors.
        binary: Whether values are read in Kaldi's binary form, as the last header said.
    """

    def __init__(self, source: Source):
        self.source, self.name, self.binary = source, source.name, False
        source.accept(codecs.BOM_UTF8)

    @property
    def offset(self) -> int:
        """The position of the next byte; in a gzip file, after decompression."""
        return self.source.offset

    def header(self) -> None:
        """Finds out whether the next object is binary. Each entry of an archive says so itself."""
        self.binary = self.source.accept(BINARY_HEADER)

    def peek(self) -> str:
        """Looks at the next token, and leaves it unread.

        Returns:
            The token, or an empty string at the end of the file.
        """
        return self._word()[1].decode(errors="replace")

    def at_end(self) -> bool:
        """Checks for the end of the file.

        Returns:
            Whether nothing but white space is left.
        """
        return not self._word()[1]

    def token(self, expected: str = "a token", *, optional: bool = False) -> str:
        """Reads the next word, such as `<Nnet3>` or a key.

        Args:
            expected: What an error says was expected.
            optional: Whether the file may end here.

        Returns:
            The word. It is empty if it was optional, and the file has ended.
        """
        if plain := self.source.buffered(_PLAIN_TOKEN):
            return plain[1].decode()
        return "" if optional and self.at_end() else self._parse_word(_decode_token, expected)

    def accept(self, token: str) -> bool:
        """Reads a token only if it is the given one.

        Args:
            token: The word that may come next.

        Returns:
            Whether it came, and was read.
        """
        found = self.peek() == token
        if found:
            self.token()
        return found

    def expect(self, *alternatives: str) -> str:
        """Reads a token that has to be one of those given.

        Args:
            *alternatives: The words that may come next.

        Returns:
            The one that came.
        """
        if self.peek() not in alternatives:
            raise self.error(" or ".join(alternatives))
        return self.token()

    def integer(self) -> int:
        """Reads a 32-bit integer.

        Returns:
            Its value.
        """
        if not self.binary:
            return self._parse_word(parse_int32, "an integer")
        return self._unpack("<i", "an integer", marker=b"\4")[0]

    def number(self) -> float:
        """Reads a float or a double.

        Returns:
            Its value.
        """
        if not self.binary:
            return self._parse_word(float, "a number")
        marker, layout = (b"\10", "<d") if self.source.look(1) == b"\10" else (b"\4", "<f")
        return self._unpack(layout, "a number", marker)[0]

    def boolean(self) -> bool:
        """Reads a boolean, which Kaldi writes as `T` or `F`.

        Returns:
            Its value.
        """
        if not self.binary:
            return self.expect("T", "F") == "T"
        if self.source.look(1) not in (b"T", b"F"):
            raise self.error("T or F")
        return self._unpack("c", "T or F")[0] == b"T"

    def integers(self) -> list[int]:
        """Reads a list of 32-bit integers, in the form that models have.

        Returns:
            The integers, in order.
        """
        what = "a list of integers"
        if self.binary:
            return self.source.array("<i4", (self._items(what),), what).tolist()
        return self._parse_list(parse_int32, what)

    def pairs(self) -> list[tuple[int, int]]:
        """Reads a list of pairs of 32-bit integers.

        Returns:
            The pairs, in order.
        """
        what = "a list of integer pairs"
        if self.binary:
            return list(map(tuple, self.source.array("<i4", (self._items(what), 2), what).tolist()))
        return self._parse_list(_parse_pair, what)

    def vector(self) -> np.ndarray:
        """Reads a vector of floats or doubles.

        Returns:
            A new array: float32, unless it is stored as binary doubles.
        """
        if not self.binary:
            return self._parse_brackets(_parse_vector, "a vector on one line")
        dtype = _FLOAT_TYPES[self._form(_VECTOR_FORMS, "a vector (FV, DV)")[0]]
        size = self.size("a vector")
        return self.source.array(dtype, (size,), f"a vector of {size}")

    def matrix(self) -> np.ndarray:
        """Reads a matrix, which may be compressed.

        Returns:
            A new `[rows, columns]` array: float32, unless it is stored as binary doubles.
        """
        if not self.binary:
            return self._parse_brackets(_parse_matrix, "a matrix with rows of one length")
        form = self._form(_MATRIX_FORMS, "a matrix (FM, DM, CM, CM2, CM3)")
        start, least, span = self.offset, 0.0, 0.0
        if form in compression.FORMS:
            least, span, rows, columns = self._unpack(compression.HEADER.format, "a matrix header")
        else:
            rows, columns = self.size("a matrix"), self.size("a matrix")
        if min(rows, columns) < 0 or (rows and not columns):
            raise self.error("the size of a matrix", f"{rows} x {columns}", start)
        if form not in compression.FORMS:
            what = f"a {rows} x {columns} matrix"
            return self.source.array(_FLOAT_TYPES[form[0]], (rows, columns), what)
        if not columns:
            # Kaldi writes four bytes too many after an empty compressed matrix.
            self.source.accept(bytes(4))
        return compression.decompress(self.source, form, least, span, rows, columns)

    def size(self, what: str) -> int:
        """Reads a binary count, which must not be negative.

        Args:
            what: The thing whose items it counts, such as "a vector", for errors.

        Returns:
            The count.
        """
        start, expected = self.offset, f"the size of {what}"
        (size,) = self._unpack("<i", expected, marker=b"\4")
        if size < 0:
            raise self.error(expected, str(size), start)
        return size

    def line(self, *, ended: bool = False) -> str:
        """Reads the rest of a line of UTF-8 text.

        Args:
            ended: Whether even the file's last line must have a line ending.

        Returns:
            The text, without its ending.
        """
        start = self.offset
        if not self.source.look(1):
            raise self.error("a line")
        content = self.source.until(_LINE_END, MAX_LINE_BYTES)
        if not self.source.accept(b"\n") and (ended or self.source.look(1)):
            raise self.error("the end of a line of text")
        try:
            return content.removesuffix(b"\r").decode()
        except UnicodeDecodeError as error:
            found = _describe(content[error.start :])
            raise self.error("UTF-8 text", found, start + error.start) from None

    def error(
        self, expected: str, found: str | None = None, offset: int | None = None
    ) -> InputError:
        """Makes the error for something unexpected in the file.

        Args:
            expected: What should have been there, such as "a matrix".
            found: What was there; by default the next word, at its own offset.
            offset: The byte at which `found` starts; by default the next one.

        Returns:
            The error, for the caller to raise.
        """
        if found is None:
            word = self._word()
            found, offset = _describe(word[1]), self.offset + word.start(1) - word.start()
        offset = self.offset if offset is None else offset
        return InputError(f"{self.name}: at byte {offset}, expected {expected}, found {found}.")

    def _word(self) -> re.Match[bytes]:
        while True:
            word = self.source.match(_WORD, 2 * MAX_TOKEN_BYTES)
            spaces = word.start(1) - word.start()
            if spaces < MAX_TOKEN_BYTES:
                return word
            self.source.skip(spaces)

    def _parse_word(self, parse: Callable[[bytes], T], expected: str) -> T:
        word = self._word()
        try:
            value = parse(word[1])
        except ValueError:
            raise self.error(expected) from None
        self.source.skip(len(word[0]))
        # One space belongs to the word, but the end of a line is left for `line`.
        if self.source.look(1) in (b" ", b"\t"):
            self.source.skip(1)
        return value

    def _form(self, forms: tuple[str, ...], expected: str) -> str:
        start = self.source.offset
        if (form := self.token(expected)) not in forms:
            raise self.error(expected, _describe(form.encode()), start)
        return form

    def _unpack(self, layout: str, expected: str, marker: bytes = b"") -> tuple[Any, ...]:
        count = len(marker) + struct.calcsize(layout)
        content = self.source.look(count)
        if not content.startswith(marker):
            raise self.error(expected)
        if len(content) < count:
            raise self.error(expected, _describe(b""))
        self.source.skip(count)
        return struct.unpack_from(layout, content, len(marker))

    def _items(self, what: str) -> int:
        start, size = self.offset, self.size(what)
        if size > MAX_LIST_ITEMS:
            raise self.error(f"{what} of at most {MAX_LIST_ITEMS:,}", f"one of {size:,}", start)
        return size

    def _parse_list(self, parse: Callable[[bytes], T], what: str) -> list[T]:
        return self._parse_brackets(lambda text: [*map(parse, text.split())], what, MAX_LINE_BYTES)

    def _parse_brackets(self, parse: Callable[[bytes], T], what: str, most: int | None = None) -> T:
        self.source.until(_NOT_SPACE)
        start = self.offset
        if not self.source.accept(b"["):
            raise self.error(f"[ to open {what}")
        text = self.source.until(_ARRAY_END, most)
        if not self.source.accept(b"]"):
            raise self.error(f"] to close {what}")
        try:
            return parse(text)
        except ValueError:
            for word in re.finditer(rb"[^\s,;]+", text):
                try:
                    float(word[0])
                except ValueError:
                    found, offset = _describe(word[0]), start + 1 + word.start()
                    raise self.error("a number", found, offset) from None
            raise self.error(what, _describe(b"[" + text + b"]"), start) from None


class _RangeReader(TokenReader):
    """Gives a part of the one matrix or vector that a name with a range stands for."""

    def __init__(self, source: Source, ranges: str):
        super().__init__(source)
        self.ranges = ranges

    def matrix(self) -> np.ndarray:
        return self._part(super().matrix())

    def vector(self) -> np.ndarray:
        return self._part(super().vector())

    def token(self, expected: str = "a token", *, optional: bool = False) -> str:
        if self.peek() not in (*_MATRIX_FORMS, *_VECTOR_FORMS):
            raise self.error(f"a matrix or a vector to take [{self.ranges}] of")
        return super().token(expected)

    def _part(self, value: np.ndarray) -> np.ndarray:
        try:
            return select(value, self.ranges)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error


@contextmanager
def open_input(name: str | Path, *, allow_commands: bool = False) -> Iterator[TokenReader]:
    """Opens one of Kaldi's files, gzipped or not, and reads its header.

    Args:
        name: A file, `file:offset`, `-` or `command |`. A matrix's or a vector's may end in a
            range, as `feats.ark:12[3:5]` does. A `Path` is only ever a file.
        allow_commands: Whether a command may be run.

    Yields:
        A reader of the file's tokens, numbers and arrays.

    Raises:
        InputError: The file cannot be opened, or the command fails or is not allowed.
    """
    ranges = None
    if isinstance(name, str) and not os.path.lexists(name):
        name, ranges = split_range(name)
    with open_source(name, allow_commands=allow_commands) as source:
        reader = TokenReader(source) if ranges is None else _RangeReader(source, ranges)
        reader.header()
        yield reader


def parse_int32(word: bytes | str) -> int:
    value = int(word)
    if not -(1 << 31) <= value < 1 << 31:
        raise ValueError(word)
    return value


def _decode_token(word: bytes) -> str:
    if not 0 < len(word) < MAX_TOKEN_BYTES or _CONTROL.search(word):
        raise ValueError(word)
    return word.decode()


def _parse_pair(word: bytes) -> tuple[int, int]:
    first, second = map(parse_int32, word.split(b","))
    return first, second


def _parse_matrix(text: bytes) -> np.ndarray:
    rows = [row for row in text.replace(b";", b"\n").decode("ascii").splitlines() if row.strip()]
    if not rows:
        return np.zeros((0, 0), np.float32)
    return np.loadtxt(rows, np.float32, comments=None, ndmin=2)


def _parse_vector(text: bytes) -> np.ndarray:
    if b"\n" in text or b";" in text:
        raise ValueError("a matrix")
    return _parse_matrix(text).flatten()


def _describe(content: bytes) -> str:
    if not content:
        return "the end of the file"
    return repr(content[:MAX_SHOWN])[1:] + ("..." if len(content) > MAX_SHOWN else "")
