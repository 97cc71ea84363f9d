"""Scripts (scp files): lines of a key and where its value is, perhaps with a range."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from nnkit._core.errors import InputError
from nnkit._core.files import OutputIsInputError, inputs_are_protected, note_input
from nnkit.tables.commands import CommandRefusedError
from nnkit.tables.ranges import select, split_range
from nnkit.tables.reader import TokenReader
from nnkit.tables.source import Source, locate, open_source, split_offset
from nnkit.tables.values import Kind, read_value

logger = logging.getLogger(__name__)

_SCRIPT_IN_COMMAND = re.compile(r"\bscp(?:,\w+)*:([^\s|;'\"]+)")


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
        name, ranges = split_range(entry.location)
        try:
            with self.open(name, allow_commands=self.allow_commands, search=self.search) as data:
                value = read_value(TokenReader(data), self.kind)
            return value if ranges is None else select(value, ranges)
        except OutputIsInputError:
            raise
        except InputError as error:
            message = f"{entry.place}: {entry.key}: {error}"
            if not self.permissive or isinstance(error, CommandRefusedError):
                raise InputError(message) from error
            logger.warning(f"{message} It is left out.")
            return None


def file_of(location: str) -> str:
    """The file or the command that a script's entry names, without its offset and range."""
    return split_offset(split_range(location)[0])[0]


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


def note_table(name: str, is_script: bool, search: Sequence[Path] = ()) -> None:
    """Notes the files that a table will be read from, so that no output replaces one of them.

    A script is read through for that, and again for its values, so that it is never in memory. One
    from a pipe cannot be, and its files are noted as they are opened.
    """
    if not inputs_are_protected() or name == "-":
        return
    if name.endswith("|"):
        for script in _SCRIPT_IN_COMMAND.findall(name):
            note_table(script, True, search)
        return
    note_input(path := Path(split_offset(name)[0]))
    # On macOS, each opening of such a name goes on from where the last stopped.
    if is_script and path.is_file() and not name.startswith(("/dev/stdin", "/dev/fd/")):
        note_targets(_entries_before_a_fault(name), search)


def _entries_before_a_fault(name: str) -> Iterator[ScriptEntry]:
    """Whoever reads the values meets the fault in its turn."""
    with suppress(InputError):
        yield from read_script(name, allow_commands=False)


def note_targets(entries: Iterable[ScriptEntry], search: Sequence[Path]) -> None:
    """What a script points into is an input, even if none of its entries there is asked for."""
    last = None
    for entry in entries if inputs_are_protected() else ():
        if (name := file_of(entry.location)) != last:
            note_input(locate(Path(last := name), search))
