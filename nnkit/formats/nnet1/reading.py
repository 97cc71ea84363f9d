"""From a model file's tokens to records."""

import re

from nnkit._core.errors import InputError, errors_at
from nnkit.formats.nnet1.building import build_network
from nnkit.formats.nnet1.checks import check_data, check_header, check_settings
from nnkit.formats.nnet1.fields import MAX_NESTING, Record
from nnkit.formats.nnet1.table import (
    SETTINGS_OF_2015,
    TYPES,
    new_record,
    setting_tokens,
    store_setting,
    type_named,
)
from nnkit.graph import Network
from nnkit.tables import TokenReader

# Only a component's marker is followed by two integers, whether as text or as bytes.
_HEADER = re.compile(rb"(<\w{1,64}>)(?:\s+\d+\s+\d+\s| \x04.{4}\x04)", re.DOTALL)
_NOTHING = re.compile(rb"(?!)")


def read_nnet1(reader: TokenReader) -> Network:
    """Reads an nnet1 model or feature transform, whether binary or text.

    Args:
        reader: The file, as `nnkit.tables.open_input` gives it.

    Returns:
        The network, in inference mode. Its input is `input`, its last node is `output`, and the
        others are named by type and position, such as `affine3`.

    Raises:
        InputError: The file has a fault, whose place the message names, or has unsupported
            components, all of which it names.
    """
    return build_network(read_records(reader))


def read_records(reader: TokenReader, depth: int = 0) -> list[Record]:
    # Scripts write transforms as bare components, which end where the file does.
    bare = not reader.accept("<Nnet>")
    if bare and not type_named(reader.peek()):
        raise reader.error("<Nnet>")
    records: list[Record] = []
    while not (records and (reader.accept("</Nnet>") or (bare and reader.at_end()))):
        records.append(_read_record(reader, records, depth))
    return records


def _read_record(reader: TokenReader, earlier: list[Record], depth: int) -> Record:
    marker = reader.peek()
    if not re.fullmatch(r"<\w+>", marker):
        raise reader.error("a component or </Nnet>" if earlier else "a component")
    reader.token()
    start = reader.offset - len(marker) - 1
    out_features, in_features = reader.integer(), reader.integer()
    if (kind := type_named(marker)) is None:
        raise _unsupported(reader, marker, start)
    record, fields = new_record(kind, in_features, out_features), TYPES[kind]
    with errors_at(f"{reader.name}: at byte {start}, in {marker}"):
        check_header(record, earlier)
        stated = _read_settings(reader, record)
        check_settings(record)
        for weight in fields.weights:
            if weight.labelled:
                reader.expect(f"<{weight.name}>")
            record.weights[weight.name] = reader.matrix() if weight.is_matrix else reader.vector()
        # Only its shapes tell the 2015 BLSTM from today's.
        record.summed = len(record.weights.get("backward.projection", ())) == out_features
        if record.summed and "DiffClip" not in stated:
            record.settings["DiffClip"] = SETTINGS_OF_2015["DiffClip"]
        if fields.has_integers:
            record.integers = tuple(reader.integers())
        if fields.has_branches:
            record.branches = _read_branches(reader, depth + 1)
        check_data(record)
    reader.accept("<!EndOfComponent>")
    return record


def _read_settings(reader: TokenReader, record: Record) -> list[str]:
    """Returns the names of those that the file has."""
    tokens, names = setting_tokens(record.kind), []
    while tokens and reader.peek() in tokens:
        name = reader.token()[1:-1]
        is_size = name in TYPES[record.kind].sizes
        store_setting(record, name, reader.integer() if is_size else reader.number())
        names.append(name)
    return names


def _read_branches(reader: TokenReader, depth: int) -> list[list[Record]]:
    if depth > MAX_NESTING:
        raise ValueError(f"expected networks nested at most {MAX_NESTING} deep.")
    reader.expect("<NestedNnetCount>")
    branches = []
    for _ in range(reader.integer()):
        reader.expect("<NestedNnet>")
        reader.integer()
        branches.append(read_records(reader, depth))
    reader.expect("</ParallelComponent>")
    return branches


def _unsupported(reader: TokenReader, first: str, start: int) -> InputError:
    """Its data cannot be parsed, so any others are found by the look of their headers."""
    rest = reader.source.until(_NOTHING)
    markers = [first, *(match[1].decode() for match in _HEADER.finditer(rest))]
    unknown = dict.fromkeys(marker for marker in markers if not type_named(marker))
    return reader.error("only supported components", ", ".join(unknown), start)
