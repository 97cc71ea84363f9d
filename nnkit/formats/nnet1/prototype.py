"""Prototypes: a line for each component, from which a new model is drawn."""

import math
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import numpy as np

from nnkit._core.budget import is_dry_run, reserve, with_dry_run
from nnkit._core.errors import InputError
from nnkit._core.files import read_text
from nnkit.formats.nnet1.building import build_network
from nnkit.formats.nnet1.checks import check_data, check_header, check_settings
from nnkit.formats.nnet1.fields import MAX_NESTING, ComponentType, Record
from nnkit.formats.nnet1.reading import read_records
from nnkit.formats.nnet1.table import TYPES, setting_tokens, store_setting, type_named, type_of_2015
from nnkit.formats.reading import find_file
from nnkit.graph import Network
from nnkit.tables import open_input

_DATA_TOKENS = {
    "LinearTransform": ["<ReadMatrix>"],
    "Splice": ["<ReadVector>", "<BuildVector>"],
    "Copy": ["<ReadVector>", "<BuildVector>"],
    "BlockSoftmax": ["<BlockDims>"],
    "ParallelComponent": ["<NestedNnet>", "<NestedNnetFilename>", "<NestedNnetProto>"],
}


def read_prototype(path: str | Path, seed: int = 0) -> Network:
    """Builds a network from a prototype, as nnet-initialize does, though with other random numbers.

    Args:
        path: The prototype, with a line for each component. A file that it names is sought in the
            working directory, and then beside the prototype.
        seed: The seed of the weights.

    Returns:
        The new network, in inference mode, with its nodes named as by `read_nnet1`.

    Raises:
        InputError: The file is missing or has a fault, whose line the message names, or the model
            would be too large.
    """
    return build_network(
        with_dry_run(lambda: _read_lines(Path(path), np.random.default_rng(seed), 0))
    )


def _read_lines(path: Path, rng: np.random.Generator, depth: int) -> list[Record]:
    uncommented = re.sub(r"(?m)(^|[ \t])#.*|</?NnetProto>", "", read_text(path))
    lines = [
        (number, words)
        for number, line in enumerate(uncommented.split("\n"), start=1)
        if (words := line.split())
    ]
    if not lines:
        raise InputError(f"{path}: expected a line for each component, but there is none.")
    markers = (words[0] for _, words in lines if words[1:2] == ["<InputDim>"])
    if unknown := dict.fromkeys(marker for marker in markers if not type_named(marker)):
        raise InputError(f"{path}: these components are not supported: {', '.join(unknown)}.")
    records: list[Record] = []
    for number, words in lines:
        try:
            records.append(_Line(words, path.parent, rng, depth).read(records))
        except (OSError, ValueError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return records


class _Line:
    def __init__(self, words: list[str], folder: Path, rng: np.random.Generator, depth: int):
        self.words, self.folder, self.rng, self.depth = iter(words), folder, rng, depth
        self.old_type = type_of_2015(words[0], words)

    def read(self, earlier: list[Record]) -> Record:
        marker = next(self.words)
        if (kind := type_named(marker)) is None:
            raise ValueError(f"expected a component and <InputDim>, found {marker[:40]!r}.")
        fields = self.old_type or TYPES[kind]
        widths = self.width("<InputDim>"), self.width("<OutputDim>")
        record = Record(kind, *widths, dict(fields.settings))
        record.summed = self.old_type is not None and kind == "BlstmProjected"
        check_header(record, earlier)
        options = self.read_fields(record, fields)
        check_settings(record)
        shapes = [(weight, weight.shape(record)) for weight in fields.weights]
        # A line with no weights may still have statistics, and a Python integer for each output.
        reserve(16 * record.out_features, *(math.prod(shape) for _, shape in shapes))
        if is_dry_run():
            return record
        for weight, shape in shapes:
            if weight.name not in record.weights:
                record.weights[weight.name] = weight.initialise(self.rng, options, shape)
        check_data(record)
        return record

    def read_fields(self, record: Record, fields: ComponentType) -> dict[str, float]:
        """Fills in the settings and any data, and returns the options for drawing weights."""
        settings = setting_tokens(record.kind)
        options, data = dict(fields.options), _DATA_TOKENS.get(record.kind, [])
        known = [*settings, *(f"<{name}>" for name in options), *data]
        models, prototypes = [], []
        for token in self.words:
            name = token[1:-1]
            if token not in known:
                expected = " or ".join([*known, "the end of the line"])
                raise ValueError(f"expected {expected}, found {token[:40]!r}.")
            if token in settings:
                value = self.integer(token) if name in fields.sizes else self.number(token)
                store_setting(record, name, value)
            elif name in options:
                options[name] = self.number(token)
            elif name == "ReadMatrix":
                with open_input(find_file(self.word(token), self.folder)) as reader:
                    record.weights["kernel"] = reader.matrix()
            elif name == "NestedNnetProto":
                prototypes += self.until("</NestedNnetProto>")
            elif fields.has_branches:
                models += self.until("</NestedNnet>", "</NestedNnetFilename>")
            else:
                record.integers = self.integers(token, record.out_features)
        record.branches = self.branches(models, prototypes)
        return options

    def branches(self, models: list[str], prototypes: list[str]) -> list[list[Record]]:
        """As in Kaldi, the models come first, whatever the order on the line."""
        if prototypes and self.depth >= MAX_NESTING:
            raise ValueError(f"expected prototypes nested at most {MAX_NESTING} deep.")
        branches, depth = [], self.depth + 1
        for name in models:
            with open_input(find_file(name, self.folder)) as reader:
                branches.append(read_records(reader, depth))
        paths = (find_file(name, self.folder) for name in prototypes)
        return branches + [_read_lines(path, self.rng, depth) for path in paths]

    def integers(self, token: str, most: int) -> tuple[int, ...]:
        if token == "<BlockDims>":
            return tuple(_integer(each, token) for each in re.split("[,:]", self.word(token)))
        if token == "<ReadVector>":
            self.expect("[")
            return tuple(_integer(each, token) for each in self.until("]"))
        values: list[int] = []
        for word in self.until("</BuildVector>"):
            # One too many is enough for the width to be found wrong.
            values += _range(word, token)[: most + 1 - len(values)]
        return tuple(values)

    def width(self, token: str) -> int:
        self.expect(token)
        return self.integer(token)

    def expect(self, token: str) -> None:
        if (found := next(self.words, "")) != token:
            raise ValueError(f"expected {token}, found {found[:40]!r}.")

    def word(self, token: str) -> str:
        if (word := next(self.words, None)) is None:
            raise ValueError(f"expected a value after {token}.")
        return word

    def integer(self, token: str) -> int:
        return _integer(self.word(token), token)

    def number(self, token: str) -> float:
        word = self.word(token)
        try:
            return float(word)
        except ValueError:
            raise ValueError(f"expected a number after {token}, found {word[:40]!r}.") from None

    def until(self, *ends: str) -> Iterator[str]:
        return takewhile(lambda word: word not in ends, self.words)


def _integer(word: str, token: str) -> int:
    if not re.fullmatch(r"[-+]?\d{1,10}", word):
        raise ValueError(f"expected an integer after {token}, found {word[:40]!r}.")
    return int(word)


def _range(word: str, token: str) -> range:
    """`value`, `first:last` or `first:step:last`, with both ends included."""
    parts = [_integer(part, token) for part in word.split(":")]
    step = parts[1] if len(parts) == 3 else 1
    if len(parts) > 3 or step < 1 or parts[0] > parts[-1]:
        raise ValueError(f"expected a rising range after {token}, found {word[:40]!r}.")
    return range(parts[0], parts[-1] + 1, step)
