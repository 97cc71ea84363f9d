"""The feature cache: shards that are named by what they were made from, so none is ever stale."""

import hashlib
import logging
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nnkit._core.errors import InputError, raise_problems
from nnkit._core.files import writing
from nnkit.data.cache_keys import CacheKey, audio_cache_key, table_cache_key
from nnkit.data.cmvn import CmvnConfig
from nnkit.data.directory import Utterance
from nnkit.data.features import FeatureConfig, Features
from nnkit.data.loading import FeatureReader
from nnkit.data.shards import Shard, read_shard, write_shard
from nnkit.data.store import FeatureStore
from nnkit.data.stored import FeatureTable

logger = logging.getLogger(__name__)

# Raise it when the same input would give other features or another layout.
VERSION = 2
USUAL_SHARD_UTTERANCES = 256
MAX_SHARD_UTTERANCES = 1024
MAX_SHARD_AUDIO_BYTES = 1 << 25
MAX_THREADS = 4


def cache_features(
    utterances: Iterable[Utterance],
    config: FeatureConfig,
    folder: Path | None,
    *,
    allow_commands: bool = False,
    share: tuple[int, int] = (0, 1),
    barrier: Callable[[], object] | None = None,
) -> FeatureStore:
    """Puts the features that `load_features` gives on disk, unless they are there already.

    Args:
        utterances: As `read_data_directory` lists them.
        config: Which features to compute, or how to normalise stored ones.
        folder: The cache, which may hold other corpora and configs. `None` is a temporary one that
            lasts as long as the store.
        allow_commands: Whether an utterance's audio or features may come from a shell command.
        share: This process's index, and how many there are. It makes its own shards, calls
            `barrier`, and then makes any that are still missing.
        barrier: Waits for the other processes, if there are any.

    Returns:
        The features on disk, in the order of `utterances`.

    Raises:
        InputError: Names the utterances that cannot be used, or the file that cannot be written.
    """
    index, count = share
    if not 0 <= index < count:
        raise ValueError(f"share is {share}, expected (index, count) with 0 <= index < count.")
    temporary = None
    if folder is None:
        folder = (temporary := _TemporaryFolder()).path
    try:
        with FeatureReader(config, allow_commands=allow_commands) as reader:
            writer = _Writer(Path(folder), reader)
            shards = list(_plan(list(utterances), reader, writer.folder))
            try:
                writer.complete(shards[index::count])
            except InputError:
                # The others wait at the barrier. After it, each meets this fault for itself.
                if count == 1:
                    raise
            if barrier is not None:
                barrier()
            writer.complete(shards)
            return FeatureStore.of_shards(writer.collect(shards), config.dimension, temporary)
    except BaseException:
        if temporary is not None:
            temporary.remove()
        raise


def cache_feature_table(
    directory: str | Path,
    cmvn: CmvnConfig,
    folder: Path | None,
    *,
    allow_commands: bool = False,
    share: tuple[int, int] = (0, 1),
    barrier: Callable[[], object] | None = None,
) -> tuple[list[str], FeatureStore]:
    """Puts a data directory's stored features in the cache, normalised and uncompressed.

    Args:
        directory: It has a feats.scp, and statistics if `cmvn` needs them.
        cmvn: How the features are normalised.
        folder: The cache. `None` is a temporary one that lasts as long as the store.
        allow_commands: Whether a script's entries may be shell commands.
        share: This process's index, and how many there are, as for `cache_features`.
        barrier: Waits for the other processes, if there are any.

    Returns:
        The keys of feats.scp, in order, and their features on disk.

    Raises:
        InputError: Names the utterances that cannot be used, or the file that cannot be written.
    """
    table = FeatureTable(directory, cmvn, allow_commands)
    config = FeatureConfig(kind="table", dimension=table.dimension, cmvn=cmvn)
    utterances = [Utterance(key, table.path) for key in table.entries]
    options = {"allow_commands": allow_commands, "share": share, "barrier": barrier}
    del table
    return [each.key for each in utterances], cache_features(utterances, config, folder, **options)


class _PlannedShard(NamedTuple):
    """What a shard will hold. `inputs_found` is false if a member is already known to be bad."""

    path: Path
    members: Sequence[Utterance]
    inputs_found: bool


class _TemporaryFolder:
    def __init__(self) -> None:
        with writing("a temporary folder for features"):
            self.path = Path(tempfile.mkdtemp(prefix="nnkit-features-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class _AbandonedError(Exception):
    """A shard was given up, because its input is bad or the work was stopped."""


def _plan(
    utterances: Sequence[Utterance], reader: FeatureReader, folder: Path
) -> Iterator[_PlannedShard]:
    recipe = f"{VERSION} {reader.config.model_dump_json()}"
    start = 0
    for group in _groups(_cache_key(utterance, reader) for utterance in utterances):
        identities = [key.identity for key in group]
        name = hashlib.sha256(ascii((recipe, identities)).encode()).hexdigest()[:32]
        members = utterances[start : start + len(group)]
        yield _PlannedShard(folder / f"{name}.features", members, None not in identities)
        start += len(group)


def _cache_key(utterance: Utterance, reader: FeatureReader) -> CacheKey:
    if reader.config.kind == "table":
        return table_cache_key(reader.table(utterance), utterance.key, reader.allow_commands)
    return audio_cache_key(utterance, reader.allow_commands)


def _groups(keys: Iterable[CacheKey]) -> Iterator[list[CacheKey]]:
    group, size = list[CacheKey](), 0
    for key in keys:
        # Most cuts depend on a name alone, so that a new utterance leaves other shards as they are.
        cut = zlib.crc32(ascii(key.utterance).encode()) % USUAL_SHARD_UTTERANCES == 0
        cut = cut or len(group) >= MAX_SHARD_UTTERANCES or size >= MAX_SHARD_AUDIO_BYTES
        if cut and group and (key.command is None or key.command != group[-1].command):
            yield group
            group, size = [], 0
        group.append(key)
        size += key.size
    if group:
        yield group


@dataclass
class _Writer:
    folder: Path
    reader: FeatureReader
    _checked: dict[Path, Shard] = field(default_factory=dict)

    def complete(self, shards: Sequence[_PlannedShard]) -> None:
        """Writes those that are missing or damaged."""
        if not (missing := self._missing(shards)):
            return
        if damaged := [each.path for each in missing if each.inputs_found and each.path.exists()]:
            more = f", as are {len(damaged) - 1} more shards" if damaged[1:] else ""
            logger.warning(f"{damaged[0]}: is damaged{more}; the features are made again.")
        try:
            self._raise_faults(shard for shard in missing if not shard.inputs_found)
            with _folder_kept_if_used(self.folder):
                self._write_all(missing)
        except _AbandonedError as error:
            self._raise_faults(self._missing(missing))
            raise InputError(str(error)) from error

    def collect(self, shards: Sequence[_PlannedShard]) -> list[Shard]:
        """It also removes the partial files that a killed process left of these shards."""
        names = {shard.path.name for shard in shards}
        for partial in self.folder.glob(".*.partial"):
            if partial.name[1:].rsplit(".", 2)[0] in names:
                with suppress(OSError):
                    partial.unlink()
        if missing := [shard.path for shard in shards if self._read(shard) is None]:
            raise InputError(f"{missing[0]}: was changed while features were being cached.")
        return [self._checked[shard.path] for shard in shards]

    def _read(self, shard: _PlannedShard) -> Shard | None:
        """An intact one is read through only once."""
        path, dimension = shard.path, self.reader.config.dimension
        if path not in self._checked and (
            intact := read_shard(path, len(shard.members), dimension)
        ):
            self._checked[path] = intact
        return self._checked.get(path)

    def _missing(self, shards: Sequence[_PlannedShard]) -> list[_PlannedShard]:
        return [shard for shard in shards if not shard.inputs_found or self._read(shard) is None]

    def _raise_faults(self, shards: Iterable[_PlannedShard]) -> None:
        raise_problems(self.reader.problems(each for shard in shards for each in shard.members))

    def _write_all(self, shards: Sequence[_PlannedShard]) -> None:
        stop = threading.Event()
        threads = 1 if self.reader.config.kind == "table" else os.cpu_count() or 1
        with ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
            try:
                list(pool.map(lambda shard: self._write(shard, stop), shards))
            finally:
                stop.set()

    def _write(self, shard: _PlannedShard, stop: threading.Event) -> None:
        def blocks(utterance: Utterance) -> Iterator[Features]:
            try:
                for block in self.reader.blocks(utterance):
                    if stop.is_set():
                        raise _AbandonedError
                    yield block
            except InputError as error:
                raise _AbandonedError(str(error)) from error

        try:
            write_shard(shard.path, map(blocks, shard.members))
        except InputError:
            # Another run may have finished this shard first, and removed our partial file.
            if self._read(shard) is None:
                raise


@contextmanager
def _folder_kept_if_used(folder: Path) -> Iterator[None]:
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in new:
            with suppress(OSError):
                each.rmdir()
