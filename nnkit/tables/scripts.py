"""Scripts (scp files): lines of a key and where its value is, perhaps with a range."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnkit.errors import InputError
from nnkit.tables.commands import CommandRefusedError
from nnkit.tables.reader import TokenReader
from nnkit.tables.source import Source, open_source
from nnkit.tables.values import Kind, read_value

logger = logging.getLogger(__name__)

# Like Kaldi, forgive a last row that was worked out from rounded times.
MOST_ROWS_OVERSHOT = 3
_WITH_RANGE = re.compile(r"(.+)\[([^\[\]]*)\]")
_SPAN = re.compile(r"\s*([0-9]{1,10})\s*:\s*([0-9]{1,10})\s*")


class ScriptEntry(NamedTuple):
    key: str
    location: str
    place: str


class EntryLoader(NamedTuple):
    """Fetches the values that a script points to."""

    kind: Kind
    permissive: bool
    allow_commands: bool
    search: Sequence[Path]
    open: Callable[..., AbstractContextManager[Source]] = open_source

    def load(self, entry: ScriptEntry) -> Any:
        """The entry's value; `None` if it cannot be read and the table is permissive."""
        ranged = _WITH_RANGE.fullmatch(entry.location)
        name = ranged[1] if ranged else entry.location
        try:
            with self.open(name, allow_commands=self.allow_commands, search=self.search) as data:
                value = read_value(TokenReader(data), self.kind)
            return _select(value, ranged[2]) if ranged else value
        except InputError as error:
            message = f"{entry.place}: {entry.key}: {error}"
            if not self.permissive or isinstance(error, CommandRefusedError):
                raise InputError(message) from error
            logger.warning(f"{message} It is left out.")
            return None


def read_script(name: str, allow_commands: bool) -> Iterator[ScriptEntry]:
    with open_source(name, allow_commands=allow_commands) as source:
        reader = TokenReader(source)
        for number in itertools.count(1):
            if not source.look(1):
                return
            # Scripts that are joined with `cat` keep each part's byte-order mark.
            fields = reader.line().removeprefix("\ufeff").strip().split(maxsplit=1)
            place = f"{source.name}:{number}"
            if len(fields) == 1:
                raise InputError(f"{place}: expected 'key file', found only {fields[0][:40]!r}.")
            if fields:
                yield ScriptEntry(fields[0], fields[1], place)


def index_script(name: str, allow_commands: bool) -> dict[str, ScriptEntry]:
    entries: dict[str, ScriptEntry] = {}
    for entry in read_script(name, allow_commands):
        if (first := entries.setdefault(entry.key, entry)) is not entry:
            raise InputError(
                f"{entry.place}: {entry.key} is repeated; it is first at {first.place}."
            )
    return entries


def _select(value: Any, ranges: str) -> np.ndarray:
    """The part that `first:last` or `first:last,first:last` names. The last is included."""
    shape, parts, slices = np.shape(value), ranges.split(","), []
    for part, size, overshoot in zip(parts, shape, (MOST_ROWS_OVERSHOT, 0), strict=False):
        if part.strip() == ":":
            slices.append(slice(None))
        elif span := _SPAN.fullmatch(part):
            first, last = int(span[1]), int(span[2])
            if first < size and first <= last < size + overshoot:
                slices.append(slice(first, last + 1))
    if len(slices) != len(parts):
        raise InputError(f"[{ranges}] is not a range within a value of shape {shape}.")
    return value[tuple(slices)].copy()
