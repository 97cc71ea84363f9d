"""The features and alignments that a Kaldi recipe has stored in a data directory."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnkit._core.errors import InputError, raise_problems
from nnkit.data.cmvn import NO_CMVN, CmvnConfig, CmvnTable
from nnkit.data.text_tables import Entry, read_text_table
from nnkit.tables import Kind, read_table
from nnkit.tables.scripts import EntryLoader, ScriptEntry

_TABLE_FORMS = "scp", "ark", "ark.gz"


class FeatureTable:
    """A directory's feats.scp, read an utterance at a time.

    Attributes:
        search: Where relative paths are tried, after the working directory.
    """

    def __init__(self, directory: str | Path, cmvn: CmvnConfig, allow_commands: bool):
        self.path, self.cmvn = Path(directory) / "feats.scp", cmvn
        self.search, self._allow_commands = folders_above(self.path), allow_commands
        self.entries = _read_script(self.path)
        self._loader = EntryLoader("matrix", False, allow_commands, self.search)

    @property
    def dimension(self) -> int:
        return self.first[1]

    def read(self, key: str) -> np.ndarray:
        return self.normalise(key, self.read_raw(key))

    def read_raw(self, key: str) -> np.ndarray:
        if key not in self.entries:
            raise InputError(f"{self.path}: has no entry for {key}.")
        frames, (first, dimension) = self._loader.load(self.entries[key]), self.first
        if frames.size and frames.shape[1] != dimension:
            raise InputError(
                f"{self.path}: {key} has dimension {frames.shape[1]}, but {first} has {dimension}."
            )
        with np.errstate(over="ignore"):
            frames = frames.astype(np.float32, copy=False).reshape(-1, dimension)
        if not np.isfinite(frames).all():
            raise InputError(f"{self.path}: {key} has values that are NaN or infinite.")
        return frames

    def normalise(self, key: str, frames: np.ndarray) -> np.ndarray:
        return frames if self.statistics is None else self.statistics.normalise(key, frames)

    def check_shared(self) -> None:
        """Raises a fault that every utterance would otherwise report as its own."""
        _ = self.first, self.statistics

    @cached_property
    def statistics(self) -> CmvnTable | None:
        """What the utterances are normalised with, if they are."""
        if not self.cmvn.means:
            return None
        return read_cmvn(self.path.parent, self.cmvn, self._allow_commands)

    @cached_property
    def first(self) -> tuple[str, int]:
        """The first utterance with frames, and their dimension."""
        faults = []
        for key, entry in self.entries.items():
            try:
                if (frames := self._loader.load(entry)).size:
                    return key, frames.shape[1]
            except InputError as error:
                # Its own turn reports it, and a caller may then skip it.
                faults = faults or [error]
        raise faults[0] if faults else InputError(f"{self.path}: has no frames.")


def read_cmvn(directory: Path, config: CmvnConfig, allow_commands: bool) -> CmvnTable:
    """A data directory's statistics, with its speakers if it has an utt2spk."""
    path, utt2spk = _find_table(directory, "cmvn", "compute-cmvn-stats"), directory / "utt2spk"
    statistics = _read_whole(path, "matrix", allow_commands)
    by_speaker = config.per_speaker and utt2spk.exists()
    speakers = _read_values(utt2spk, "key speaker") if by_speaker else None
    return CmvnTable(config, statistics, path, speakers, utt2spk)


def read_feature_table(
    directory: str | Path, cmvn: CmvnConfig = NO_CMVN, *, allow_commands: bool = False
) -> dict[str, np.ndarray]:
    """Reads all of a data directory's stored features into memory.

    Args:
        directory: It has a feats.scp, and statistics if `cmvn` needs them.
        cmvn: How the features are normalised; by default they are not.
        allow_commands: Whether a script's entries may be shell commands.

    Returns:
        Each utterance's float32 `[frames, features]` matrix, in the order of feats.scp.

    Raises:
        InputError: Names the utterances that cannot be read, differ in dimension or are not finite.
    """
    table, features = FeatureTable(directory, cmvn, allow_commands), {}

    def read_each(keys: Iterable[str], read: Callable[[str], np.ndarray]) -> None:
        problems = []
        for key in keys:
            try:
                features[key] = read(key)
            except InputError as error:
                problems.append(str(error))
        raise_problems(problems)

    _ = table.dimension
    read_each(table.entries, table.read_raw)
    table.check_shared()
    read_each(table.entries, lambda key: table.normalise(key, features[key]))
    return features


def read_alignments(
    directory: str | Path, *, allow_commands: bool = False
) -> dict[str, np.ndarray]:
    """Reads a directory's alignments, with their ids as they are stored.

    Args:
        directory: It has pdf ids in ali.scp, ali.ark or ali.ark.gz, or else the transition ids
            that Kaldi's aligners write to ali.1.gz, ali.2.gz and so on.
        allow_commands: Whether ali.scp may name shell commands.

    Returns:
        Each utterance's ids, one for each frame.

    Raises:
        InputError: There is no such table, it cannot be read, or it has a negative id or a
            repeated key.
    """
    directory, alignments = Path(directory), {}
    paths = aligner_archives(directory) or [_find_table(directory, "ali", "aligner", "ali.1.gz")]
    for path in paths:
        table = _read_whole(path, "integers", allow_commands)
        raise_problems(
            [f"{path}: {key} has a negative id." for key, ids in table.items() if (ids < 0).any()]
            + [f"{path}: {key} is in an earlier archive too." for key in table if key in alignments]
        )
        alignments |= table
    return alignments


def aligner_archives(directory: Path) -> list[Path]:
    """The files that an aligner's jobs wrote, unless the directory has one table instead."""
    jobs = [path for path in directory.glob("ali.*.gz") if path.name.split(".")[1].isdecimal()]
    return [] if _tables_of(directory, "ali") else sorted(jobs)


def read_originals(directory: Path) -> dict[str, str]:
    """The utterance that each perturbed one was made from, if there is an utt2uniq."""
    path = directory / "utt2uniq"
    return _read_values(path, "key original") if os.path.lexists(path) else {}


def _tables_of(directory: Path, stem: str) -> list[Path]:
    # A broken link is a table that is meant to be there.
    return [*filter(os.path.lexists, (directory / f"{stem}.{form}" for form in _TABLE_FORMS))]


def _find_table(directory: Path, stem: str, maker: str, *others: str) -> Path:
    if found := _tables_of(directory, stem):
        return found[0]
    names = ", ".join([*(f"{stem}.{form}" for form in _TABLE_FORMS), *others])
    raise InputError(f"{directory}: has none of {names}; Kaldi's {maker} makes one.")


def _read_whole(path: Path, kind: Kind, allow_commands: bool) -> dict[str, Any]:
    if path.suffix == ".scp":
        loader = EntryLoader(kind, False, allow_commands, folders_above(path))
        return {key: loader.load(entry) for key, entry in _read_script(path).items()}
    table = {}
    for key, value in read_table(f"ark:{path}", kind, allow_commands=allow_commands):
        if key in table:
            raise InputError(f"{path}: {key} is repeated.")
        table[key] = value
    return table


def _read_script(path: Path) -> dict[str, ScriptEntry]:
    entries = _read_pairs(path, "key file").items()
    return {key: ScriptEntry(key, entry.file_name, entry.place) for key, entry in entries}


def _read_values(path: Path, form: str) -> dict[str, str]:
    return {key: entry.value for key, entry in _read_pairs(path, form).items()}


def _read_pairs(path: Path, form: str) -> dict[str, Entry]:
    problems: list[str] = []
    entries = read_text_table(path, problems)
    for key, (place, value) in entries.items():
        if not value:
            problems.append(f"{place}: expected '{form}', found only {key[:40]!r}.")
    raise_problems(problems)
    return entries


def folders_above(path: Path) -> list[Path]:
    # A recipe's paths are relative to its own folder, which is somewhere above the data.
    return [*path.absolute().parents, *path.resolve().parents]
