"""What the cache knows an utterance's features by: their inputs, found without reading them."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nnkit._core.errors import InputError
from nnkit.data.audio_files import split_entry
from nnkit.data.directory import Utterance
from nnkit.data.stored import FeatureTable
from nnkit.tables.commands import named_files
from nnkit.tables.scripts import file_of
from nnkit.tables.source import locate

# Enough for a rough size: 16-bit samples at 16 kHz.
_BYTES_PER_SECOND = 32000
_MAX_SECONDS = 1e9


class CacheKey(NamedTuple):
    """An utterance's part in the name of its shard.

    Attributes:
        utterance: Its key.
        identity: Changes when the features may have. `None` if the input is plainly bad.
        size: Roughly the bytes of audio, or 0 if unknown.
        command: What must run first, once for consecutive utterances that share it.
    """

    utterance: str
    identity: str | None
    size: int = 0
    command: str | None = None


class _Stamp(NamedTuple):
    """Its `repr` is part of a shard's name, so a change here makes every cache start afresh."""

    path: str
    size: int
    modified: int
    # Unlike the time of modification, this cannot be set back, as `cp -p` and `tar` do.
    changed: int


def audio_cache_key(utterance: Utterance, allow_commands: bool) -> CacheKey:
    key, command = utterance.key, utterance.command
    part = utterance.start, utterance.end, utterance.channel
    seconds = 0 if utterance.end is None else min(utterance.end - part[0], _MAX_SECONDS)
    size = int(seconds * _BYTES_PER_SECOND)
    if command is not None:
        identity = repr((_command_identity(command), part)) if allow_commands else None
        return CacheKey(key, identity, size, command)
    path, offset = split_entry(utterance.path)
    if (stamp := _stamp(str(path))) is None:
        return CacheKey(key, None)
    # An archive's size says nothing of one entry's.
    return CacheKey(key, repr((stamp, offset, part)), size or (stamp.size if offset is None else 0))


def table_cache_key(table: FeatureTable, key: str, allow_commands: bool) -> CacheKey:
    try:
        location, cmvn = table.entries[key].location, table.statistics
        statistics = None if cmvn is None else cmvn.statistics_for(key)
    except (KeyError, InputError):
        return CacheKey(key, None)
    name = file_of(location)
    if name.rstrip().endswith("|"):
        source = _command_identity(name) if allow_commands else None
    else:
        source = _stamp(name, table.search)
    moments = None if statistics is None else (statistics.shape, statistics.tobytes().hex())
    return CacheKey(key, None if source is None else repr((location, source, moments)))


def _command_identity(command: str) -> tuple[object, ...]:
    """The command, with the state of the files that it names, as in `--in=a.wav` or `ark:a`."""
    stamps = [stamp for name in named_files(command) if (stamp := _stamp(name))]
    return command, str(Path.cwd()), stamps


def _stamp(name: str, search: Sequence[Path] = ()) -> _Stamp | None:
    try:
        status = (path := locate(Path(name), search)).stat()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return _Stamp(os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
