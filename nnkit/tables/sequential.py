"""Reading a table from start to end, one entry in memory at a time."""

import logging
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError
from nnkit.tables.reader import TokenReader
from nnkit.tables.scripts import EntryLoader, note_table, read_script
from nnkit.tables.source import ArchiveOpener, open_source
from nnkit.tables.specifiers import parse_specifier
from nnkit.tables.values import Kind, read_value

logger = logging.getLogger(__name__)

Entries = Generator[tuple[str, Any], None, None]


def read_table(
    rspecifier: str,
    kind: Kind = "matrix",
    *,
    allow_commands: bool = False,
    search: Sequence[Path] = (),
) -> Entries:
    """Reads a Kaldi archive or script from start to end, one entry at a time.

    Args:
        rspecifier: The table, such as `ark:feats.ark` or `scp:feats.scp`. With the option `p`,
            entries that cannot be read are left out, with a warning.
        kind: What the values are: "matrix", "vector", "integers" or "token".
        allow_commands: Whether the table, or a script's entry, may be a shell command.
        search: The folders in which to try a script's relative paths that the working directory
            does not have.

    Returns:
        A generator of each key with its value. Matrices and vectors are float32, unless they are
        stored as binary doubles. Integers are an int32 array, and a token is a `str`.

    Raises:
        InputError: The specifier is malformed, or, as the entries are read, a file is missing or
            damaged.

    Example:
        >>> from pathlib import Path
        >>> from nnkit import tables
        >>> _ = Path("feats.txt").write_text("a [\\n 1 2\\n 3 4 ]\\nb [\\n 5 6 ]\\n")
        >>> for key, matrix in tables.read_table("ark:feats.txt"):
        ...     print(key, matrix.tolist())
        a [[1.0, 2.0], [3.0, 4.0]]
        b [[5.0, 6.0]]
    """
    archive, script, options = parse_specifier(rspecifier)
    if script is not None:
        note_table(script, True, search)
        return _script_entries(script, EntryLoader(kind, "p" in options, allow_commands, search))
    assert archive is not None
    note_table(archive, False)
    return _archive_entries(archive, kind, "p" in options, allow_commands)


def _script_entries(name: str, loader: EntryLoader) -> Entries:
    with ArchiveOpener() as opener:
        loader = loader._replace(open=opener)
        for entry in read_script(name, loader.allow_commands):
            if (value := loader.load(entry)) is not None:
                yield entry.key, value


def _archive_entries(name: str, kind: Kind, permissive: bool, allow_commands: bool) -> Entries:
    with open_source(name, allow_commands=allow_commands) as source:
        reader = TokenReader(source)
        try:
            while key := reader.token("a key", optional=True):
                key = key.removeprefix("\ufeff")
                try:
                    value = read_value(reader, kind)
                except InputError as error:
                    raise InputError(f"{error} The key is {key}.") from error
                yield key, value
        except InputError as error:
            if not permissive:
                raise
            logger.warning(f"{error} The rest of the archive is left out.")
