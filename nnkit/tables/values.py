"""The kinds of value that a table holds, and how one of each is stored."""

from typing import Any, Literal

import numpy as np

from nnkit.tables.compression import Form
from nnkit.tables.reader import TokenReader, parse_int32
from nnkit.tables.writer import Blocks, TokenWriter

Kind = Literal["matrix", "vector", "integers", "token"]
# Unlike a model's list of integers, a table's repeats the width before every item.
_MARKED_INTEGER = np.dtype([("width", "u1"), ("value", "<i4")])


def read_value(reader: TokenReader, kind: Kind) -> Any:
    reader.header()
    return _READERS[kind](reader)


def write_value(writer: TokenWriter, value: Any, kind: Kind, compress: bool | Form) -> None:
    """Float64 arrays are stored as doubles, and all others as floats."""
    if kind == "token":
        writer.token(value)
        writer.text("\n")
        return
    writer.header()
    if isinstance(value, Blocks):
        if kind != "matrix" or compress:
            raise ValueError("blocks can be written only as an uncompressed matrix.")
        writer.matrix(value)
        return
    array = np.asarray(value)
    if kind == "integers":
        _write_integers(writer, array)
    elif kind == "vector":
        writer.vector(array, double=array.dtype == np.float64)
    elif compress:
        writer.compressed(array, None if compress is True else compress)
    else:
        writer.matrix(array, double=array.dtype == np.float64)


def _read_token(reader: TokenReader) -> str:
    start, words = reader.offset, reader.line().split()
    if len(words) != 1:
        raise reader.error("one word after the key", str(len(words)), start)
    return words[0]


def _read_integers(reader: TokenReader) -> np.ndarray:
    start, what = reader.offset, "a vector of integers"
    if reader.binary:
        items = reader.source.array(_MARKED_INTEGER, (reader.size(what),), what)
        if (items["width"] != 4).any():
            raise reader.error(what, "other binary data", start)
        return items["value"].copy()
    # Only the line's end shows that the last vector of a file is whole.
    words, values = reader.line(ended=True).split(), []
    for word in words:
        try:
            values.append(parse_int32(word))
        except ValueError:
            raise reader.error(what, repr(word[:40]), start) from None
    return np.array(values, np.int32)


def _write_integers(writer: TokenWriter, array: np.ndarray) -> None:
    if array.ndim != 1 or not np.array_equal(values := array.astype(np.int32), array):
        raise ValueError(f"the {array.dtype} array of shape {array.shape} is not an int32 vector.")
    if writer.binary:
        items = np.empty(len(values), _MARKED_INTEGER)
        items["width"], items["value"] = 4, values
        writer.integer(len(items))
        writer.raw(items.tobytes())
    else:
        writer.text("".join(f"{value} " for value in values.tolist()) + "\n")


_READERS = {
    "matrix": TokenReader.matrix,
    "vector": TokenReader.vector,
    "integers": _read_integers,
    "token": _read_token,
}
