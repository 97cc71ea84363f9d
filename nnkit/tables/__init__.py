"""Kaldi's files and tables: tokens, matrices, archives and scripts. It needs only NumPy."""

from nnkit.tables.commands import open_command
from nnkit.tables.counts import read_counts
from nnkit.tables.lookup import Lookup, open_lookup
from nnkit.tables.options import parse_boolean
from nnkit.tables.reader import TokenReader, open_input
from nnkit.tables.sequential import read_table
from nnkit.tables.table_writer import TableWriter, open_table
from nnkit.tables.values import Kind
from nnkit.tables.writer import Blocks, TokenWriter, open_output

__all__ = [
    "Blocks",
    "Kind",
    "Lookup",
    "TableWriter",
    "TokenReader",
    "TokenWriter",
    "open_command",
    "open_input",
    "open_lookup",
    "open_output",
    "open_table",
    "parse_boolean",
    "read_counts",
    "read_table",
]
