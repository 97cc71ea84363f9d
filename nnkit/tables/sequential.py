"""Reading a table from start to end, one entry in memory at a time."""

import logging
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError
from nnkit.tables.reader import TokenReader
from nnkit.tables.scripts import EntryLoader, note_table_inputs, read_script
from nnkit.tables.source import Reopener, open_source
from nnkit.tables.specifiers import parse_specifier
from nnkit.tables.values import Kind, read_value

logger = logging.getLogger(__name__)

Entries = Generator[tuple[str, Any], None, None]
_PLAIN_KEY = re.compile(rb"([!-~]{1,256}) ")


def read_table(
    rspecifier: str,
    kind: Kind = "matrix",
    *,
    allow_commands: bool = False,
    search: Sequence[Path] = (),
) -> Entries:
    """Yields each key with its array, or with a `str` if the kind is "token".

    Args:
        search: Where to try a script's relative paths that the working directory does not have.
    """
    archive, script, options = parse_specifier(rspecifier)
    if script is not None:
        note_table_inputs(script, True, search)
        return _script_entries(script, EntryLoader(kind, "p" in options, allow_commands, search))
    assert archive is not None
    note_table_inputs(archive, False)
    return _archive_entries(archive, kind, "p" in options, allow_commands)


def _script_entries(name: str, loader: EntryLoader) -> Entries:
    with Reopener() as reopener:
        loader = loader._replace(open=reopener)
        for entry in read_script(name, loader.allow_commands):
            if (value := loader.load(entry)) is not None:
                yield entry.key, value


def _archive_entries(name: str, kind: Kind, permissive: bool, allow_commands: bool) -> Entries:
    with open_source(name, allow_commands=allow_commands) as source:
        reader = TokenReader(source)
        try:
            while (plain := source.buffered(_PLAIN_KEY)) or not reader.at_end():
                key = plain[1].decode() if plain else reader.token("a key").removeprefix("\ufeff")
                yield key, _value_of(key, reader, kind)
        except InputError as error:
            if not permissive:
                raise
            logger.warning(f"{error} The rest of the archive is left out.")


def _value_of(key: str, reader: TokenReader, kind: Kind) -> Any:
    try:
        return read_value(reader, kind)
    except InputError as error:
        raise InputError(f"{error} The key is {key}.") from error
