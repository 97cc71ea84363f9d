"""The terms in which `table` describes a component, and a component's fields in a file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nnkit.formats.reading import MAX_SIZE
from nnkit.tables import TokenReader, TokenWriter

Values = dict[str, Any]
"""A component's fields, by name.

A plain name is an argument or an array of the layer. The prefix `update.` marks an `UpdateOptions`
field, `ng.` one of natural gradient, `stats.` a statistic, and `metadata.` what only the file
needs, which goes in `Network.kaldi.components`.
"""
REQUIRED: Any = object()


class Codec(NamedTuple):
    """`parse` takes a config's text."""

    read: Callable[[TokenReader], Any]
    write: Callable[[TokenWriter, Any], None]
    parse: Callable[[str], Any]


def _size(value: int) -> int:
    if abs(value) > MAX_SIZE:
        raise ValueError(f"{value} is beyond the limit of {MAX_SIZE}")
    return value


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "false", "f"):
        raise ValueError("expected true or false")
    return text.lower().startswith("t")


def _integers(text: str) -> list[int]:
    return [_size(int(each)) for each in text.replace(":", ",").split(",")]


def _read_columns(reader: TokenReader) -> list[int]:
    """An old binary Permute has floats."""
    if reader.binary and reader.peek() == "FV":
        return np.rint(np.nan_to_num(reader.vector())).clip(-1, MAX_SIZE).astype(int).tolist()
    return reader.integers()


SIZE = Codec(lambda reader: _size(reader.integer()), TokenWriter.integer, lambda t: _size(int(t)))
COUNT = Codec(TokenReader.integer, lambda w, n: w.integer(int(min(n, 2**31 - 1))), int)
NUMBER = Codec(TokenReader.number, TokenWriter.number, float)
DOUBLE = Codec(TokenReader.number, lambda writer, value: writer.number(value, double=True), float)
BOOLEAN = Codec(TokenReader.boolean, TokenWriter.boolean, _boolean)
FLAG = Codec(lambda reader: True, lambda writer, value: None, _boolean)
INTEGERS = Codec(TokenReader.integers, TokenWriter.integers, _integers)
COLUMNS = INTEGERS._replace(read=_read_columns)
PAIRS = Codec(
    TokenReader.pairs, TokenWriter.pairs, lambda text: [_integers(p) for p in text.split(";")]
)
VECTOR = Codec(TokenReader.vector, TokenWriter.vector, Path)
MATRIX = Codec(TokenReader.matrix, TokenWriter.matrix, Path)


class Field(NamedTuple):
    """One value.

    Attributes:
        tokens: Its token, then any older spellings. If empty, it follows the last value. If None,
            only a config has it.
        name: Its name among the `Values`. If empty, it is read and dropped.
        key: Its name in a config.
        default: Its value in a file that lacks it.
    """

    tokens: str | None
    codec: Codec
    name: str
    key: str | None = None
    default: Any = REQUIRED
    written: Literal["always", "unless default", "never"] = "always"


def setting(
    token: str, codec: Codec, name: str = "", *, default: Any = REQUIRED, key: str = ""
) -> Field:
    """One that a config has too. By default `<KeyScale>` is `key-scale` there, and `key_scale`."""
    key = key or re.sub(r"(?<=\w)(?=[A-Z])", "-", token.strip("<>")).lower()
    return Field(token, codec, name or key.replace("-", "_"), key, default)


def optional(token: str, codec: Codec, name: str = "", *, default: Any, key: str = "") -> Field:
    """A `setting` that a file leaves out while it has its default."""
    return setting(token, codec, name, default=default, key=key)._replace(written="unless default")


def legacy(tokens: str, codec: Codec, name: str = "") -> Field:
    """One that only older files have."""
    return Field(tokens, codec, name, None, None, "never")


def config_only(key: str, codec: Codec, name: str | None = None) -> Field:
    return Field(None, codec, name or key.replace("-", "_"), key)


@dataclass(frozen=True)
class ComponentType:
    """A type of component, and the layer that it becomes.

    Attributes:
        fields: In the order of a file.
        after_reading: Gives further values for the layer, from those read. `None` removes one.
        before_writing: Gives further values for the file, from the layer's.
    """

    layer: Any
    fields: Sequence[Field]
    after_reading: Callable[[Values], Values] = lambda _: {}
    before_writing: Callable[[Values], Values] = lambda _: {}

    def has(self, name: str) -> bool:
        return any(field.name == name for field in self.fields)


def read_fields(reader: TokenReader, fields: Sequence[Field]) -> Values:
    values, present = {}, False
    for field in fields:
        if field.tokens is None:
            continue
        if tokens := field.tokens.split():
            present = field.default is REQUIRED or reader.peek() in tokens
            if present:
                reader.expect(*tokens)
        if present:
            values[field.name] = field.codec.read(reader)
        elif field.default is not None:
            values.setdefault(field.name, field.default)
    values.pop("", None)
    return values


def write_fields(writer: TokenWriter, fields: Sequence[Field], values: Values) -> None:
    for field in fields:
        if field.tokens is None or field.written == "never":
            continue
        value = values.get(field.name, field.default)
        if field.written == "always" or value != field.default:
            if field.tokens:
                writer.token(field.tokens.split()[0])
            field.codec.write(writer, value)
