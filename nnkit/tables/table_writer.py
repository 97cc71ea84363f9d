"""Writing a table, one entry at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from os.path import realpath
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError
from nnkit._core.files import replacing
from nnkit.tables.compression import Form
from nnkit.tables.scripts import ScriptEntry, file_of, index_script
from nnkit.tables.specifiers import parse_specifier
from nnkit.tables.values import Kind, write_value
from nnkit.tables.writer import is_file_name, open_writer


class TableWriter:
    """Writes the entries of an archive or a script. `open_table` makes one.

    Args:
        name: The table's specifier, for errors.
        write: Stores a key and its value.
    """

    def __init__(self, name: str, write: Callable[[str, Any], None]):
        self.name, self._write = name, write

    def write(self, key: str, value: Any) -> None:
        """Adds an entry to the table.

        Args:
            key: One word of printable characters.
            value: An array of the table's kind, a `str` for a token, or `Blocks` for a matrix that
                is not compressed. Float64 matrices and vectors are stored as doubles, and all
                others as floats.

        Raises:
            InputError: The key or the value does not suit the table, or a file cannot be written.
        """
        try:
            self._write(key, value)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{self.name}: cannot hold {key}: {error}") from error


@contextmanager
def open_table(
    wspecifier: str,
    kind: Kind = "matrix",
    *,
    compress: bool | Form = False,
    allow_commands: bool = False,
) -> Iterator[TableWriter]:
    """Opens a Kaldi archive or script for writing.

    An archive and its script appear only if the block succeeds. With `scp:FILE`, each entry's file
    appears as that entry is written.

    Args:
        wspecifier: The table, such as `ark:out.ark`, `ark,t:-` for text on standard output, or
            `ark,scp:out.ark,out.scp`. `scp:FILE` names a script that says where each key goes.
        kind: What the values are: "matrix", "vector", "integers" or "token".
        compress: True stores binary matrices in the lossy form that Kaldi would choose. "CM",
            "CM2" or "CM3" names the form.
        allow_commands: Whether a file's name may be a shell command.

    Yields:
        The writer, whose `write(key, value)` adds an entry.

    Raises:
        InputError: The specifier is malformed, or a file cannot be written.

    Example:
        >>> import numpy as np
        >>> from nnkit import tables
        >>> with tables.open_table("ark,scp:feats.ark,feats.scp") as out:
        ...     out.write("a", np.eye(2, dtype=np.float32))
        >>> dict(tables.read_table("scp:feats.scp"))["a"].tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    archive, script, options = parse_specifier(wspecifier, write=True)
    open_file = partial(open_writer, binary="t" not in options, allow_commands=allow_commands)
    store = partial(write_value, kind=kind, compress=compress)

    def write_where_listed(key: str, value: Any) -> None:
        if key in entries:
            with open_file(entries[key].location) as writer:
                store(writer, value)
        elif "p" not in options:
            raise InputError(f"{wspecifier}: does not say where to write {key}.")

    def append(key: str, value: Any) -> None:
        content.token(key)
        offset = content.offset
        store(content, value)
        if index is not None:
            index.text(f"{key} {content.name}:{offset}\n")
        for writer in filter(None, (content, index)) if "f" in options else ():
            writer.flush()

    with ExitStack() as stack:
        if archive is None:
            entries = index_script(script or "", allow_commands)
            # All are claimed first, since each is replaced as soon as its value is there.
            for entry in entries.values():
                if is_file_name(entry.location):
                    stack.enter_context(replacing(_destination(entry)))
            yield TableWriter(wspecifier, write_where_listed)
            return
        if script is not None and (not is_file_name(archive) or archive.endswith(".gz")):
            raise InputError(f"{wspecifier}: a script can point only into an uncompressed file.")
        if script is not None and realpath(script) == realpath(archive):
            raise InputError(f"{wspecifier}: the archive and the script are the same file.")
        # The script is finished last, so that it never points into an archive that is not there.
        index = None if script is None else stack.enter_context(open_file(script))
        content = stack.enter_context(open_file(archive))
        yield TableWriter(wspecifier, append)


def _destination(entry: ScriptEntry) -> Path:
    name = entry.location
    if file_of(name) != name:
        raise InputError(
            f"{entry.place}: {name} is a place inside a file, which cannot be written to. For a "
            "new archive and script, use ark,scp:FILE,FILE."
        )
    return Path(name)
