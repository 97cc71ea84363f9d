"""The text tables of a data directory: lines of a key and a value."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from nnkit._core.errors import InputError
from nnkit._core.files import read_text

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b\x7f]")


class Entry(NamedTuple):
    place: str
    value: str

    @property
    def file_name(self) -> str:
        """The value as the system should get it: the table's own bytes, whatever the locale."""
        return os.fsdecode(self.value.encode())


def read_text_table(path: Path, problems: list[str]) -> dict[str, Entry]:
    """The entries by key, in order. A repeated key is added to `problems`."""
    table: dict[str, Entry] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        # Tables that are joined with `cat` keep each part's byte-order mark.
        fields = line.removeprefix("\ufeff").split(maxsplit=1)
        if not fields:
            continue
        key, place = fields[0], f"{path}:{number}"
        if "\0" in line:
            raise InputError(f"{place}: has a NUL byte; save the file as UTF-8 text.")
        if control := _CONTROL.search(line):
            raise InputError(f"{place}: has the control character {control[0]!r}; remove it.")
        if key in table:
            problems.append(f"{place}: {key} is repeated; it is first at {table[key].place}.")
        else:
            table[key] = Entry(place, "".join(fields[1:]).strip())
    return table
