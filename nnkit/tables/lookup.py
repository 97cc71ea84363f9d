"""Reading a table by key."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError
from nnkit.tables.scripts import EntryLoader, index_script, note_targets
from nnkit.tables.sequential import Entries, read_table
from nnkit.tables.specifiers import parse_specifier
from nnkit.tables.values import Kind


class Lookup:
    """A table that is read by key, with `key in table` and `table[key]`. `open_lookup` makes one.

    Each look-up gives a new copy of the value. A missing key raises an `InputError`.

    Args:
        name: The table's specifier, for errors.
        find: Gives a key's value, or `None`.
    """

    def __init__(self, name: str, find: Callable[[str], Any]):
        self.name, self._find = name, find

    def __contains__(self, key: str) -> bool:
        return self._find(key) is not None

    def __getitem__(self, key: str) -> Any:
        value = self._find(key)
        if value is None:
            raise InputError(f"{self.name}: has no entry for {key}.")
        # The value may be asked for again, so the caller must not be able to change it.
        return value if isinstance(value, str) else value.copy()


class _ArchiveReader:
    """Reads no further than it has to, and keeps what may still be asked for."""

    def __init__(self, name: str, entries: Entries, options: frozenset[str]):
        self.name, self._entries, self._kept = name, entries, dict[str, Any]()
        self._sorted, self._called_sorted = "s" in options, "cs" in options
        self._last_read = self._last_asked = ""

    def find(self, key: str) -> Any:
        if self._called_sorted and key != self._last_asked:
            if key < self._last_asked:
                raise InputError(
                    f"{self.name}: {key} is needed after {self._last_asked}, but the option cs "
                    "promises sorted order; remove it."
                )
            self._kept = {each: value for each, value in self._kept.items() if each >= key}
            self._last_asked = key
        while key not in self._kept and not (self._sorted and self._last_read > key):
            if (entry := next(self._entries, None)) is None:
                break
            self._keep(*entry)
        return self._kept.get(key)

    def _keep(self, key: str, value: Any) -> None:
        if key in self._kept or key == self._last_read:
            raise InputError(f"{self.name}: {key} is repeated.")
        if self._sorted and key < self._last_read:
            raise InputError(
                f"{self.name}: {key} comes after {self._last_read}, but the option s promises "
                "sorted order; remove it."
            )
        self._last_read = key
        if key >= self._last_asked:
            self._kept[key] = value


@contextmanager
def open_lookup(
    rspecifier: str,
    kind: Kind = "matrix",
    *,
    allow_commands: bool = False,
    search: Sequence[Path] = (),
) -> Iterator[Lookup]:
    """Opens a Kaldi archive or script for reading by key.

    A script's values are read on demand. An archive's stay in memory once passed, unless it has
    the options `s,cs`, which promise that it is sorted and that keys are asked for in order.

    Args:
        rspecifier: The table, such as `ark,s,cs:ali.ark` or `scp:ivectors.scp`.
        kind: What the values are: "matrix", "vector", "integers" or "token".
        allow_commands: Whether the table, or a script's entry, may be a shell command.
        search: The folders in which to try a script's relative paths that the working directory
            does not have.

    Yields:
        The table, whose values have the types that `read_table` gives.

    Raises:
        InputError: A file is missing or damaged, a key is repeated, or `s` or `cs` is untrue.
    """
    archive, script, options = parse_specifier(rspecifier)
    if script is not None:
        loader = EntryLoader(kind, "p" in options, allow_commands, search)
        index = index_script(script, allow_commands)
        note_targets(index.values(), search)
        # `key in table` and then `table[key]` read the value once.
        find = lru_cache(1)(lambda key: loader.load(index[key]) if key in index else None)
        yield Lookup(rspecifier, find)
        return
    with closing(read_table(rspecifier, kind, allow_commands=allow_commands)) as entries:
        yield Lookup(rspecifier, _ArchiveReader(rspecifier, entries, options).find)
        # An exit status and a checksum come only at the end.
        if str(archive).endswith(("|", ".gz")):
            for _ in entries:
                pass
