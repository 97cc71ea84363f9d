"""From records to a model file's tokens, in the layout of today's Kaldi."""

import numpy as np

from nnkit.formats.nnet1.fields import Record
from nnkit.formats.nnet1.flattening import flatten
from nnkit.formats.nnet1.table import TYPES
from nnkit.graph import Network
from nnkit.tables import TokenWriter


def write_nnet1(network: Network, writer: TokenWriter) -> None:
    """Writes a network as an nnet1 model, with only the nodes that its output needs.

    `nnkit.formats.save_kaldi` also opens the file, and writes those that belong beside it.

    Args:
        network: The network to write. It needs exactly one node that is tagged `output`.
        writer: The file, as `nnkit.tables.open_output` gives it.

    Raises:
        NotNnet1: nnet1 cannot express some nodes, which the message names. Nothing is written.
    """
    _write_records(flatten(network), writer)


def _write_records(records: list[Record], writer: TokenWriter) -> None:
    _write_line(writer, "Nnet")
    for record in records:
        _write_line(writer, record.kind, record.out_features, record.in_features)
        _write_fields(record, writer)
        _write_line(writer, "!EndOfComponent")
    _write_line(writer, "/Nnet")


def _write_fields(record: Record, writer: TokenWriter) -> None:
    fields = TYPES[record.kind]
    for name in fields.sizes:
        _write_line(writer, name, record.settings[name])
    for name in fields.settings:
        writer.token(f"<{name}>")
        writer.number(float(record.settings[name]))
    for weight in fields.weights:
        if weight.labelled:
            _write_line(writer, weight.name)
        write = writer.matrix if weight.is_matrix else writer.vector
        write(np.asarray(record.weights[weight.name], np.float32))
    if fields.has_integers:
        writer.integers(record.integers)
    if fields.has_branches:
        _write_line(writer, "NestedNnetCount", len(record.branches))
        for number, branch in enumerate(record.branches, start=1):
            _write_line(writer, "NestedNnet", number)
            _write_records(branch, writer)
        _write_line(writer, "/ParallelComponent")


def _write_line(writer: TokenWriter, name: str, *integers: int) -> None:
    writer.token(f"<{name}>")
    for integer in integers:
        writer.integer(integer)
    writer.newline()
