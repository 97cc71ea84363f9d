"""From an utterance to its features, whether they are computed or stored."""

import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Self

import numpy as np

from nnkit._core.errors import InputError, raise_problems
from nnkit._core.files import OutputIsInputError, writing
from nnkit.data.audio import Samples, audio_blocks
from nnkit.data.directory import Utterance
from nnkit.data.features import FeatureConfig, Features, feature_blocks
from nnkit.data.stored import FeatureTable
from nnkit.tables import open_command


class FeatureReader:
    """Reads utterances a block at a time. Use it in a `with` block."""

    def __init__(self, config: FeatureConfig, *, allow_commands: bool = False):
        self.config, self.allow_commands = config, allow_commands
        self._tables: dict[Path, FeatureTable] = {}
        # Each thread's last command: a recording's segments are consecutive, so it runs once.
        self._outputs: dict[int, tuple[str, IO[bytes]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _command, output in self._outputs.values():
            output.close()
        self._outputs.clear()

    def blocks(self, utterance: Utterance) -> Iterator[Features]:
        """Yields the utterance's frames in one block or more. Stored ones come whole."""
        if self.config.kind != "table":
            for block in feature_blocks(self._samples(utterance), self.config):
                if not np.isfinite(block).all():
                    raise InputError(f"{utterance.key}: is so loud that its features overflow.")
                yield block
            return
        yield self.table(utterance).read(utterance.key)

    def problems(self, utterances: Iterable[Utterance]) -> list[str]:
        """What `blocks` would raise, without computing features. A shared fault is listed once."""
        found, stored = dict[str, None](), self.config.kind == "table"
        for utterance in utterances:
            if stored:
                self.table(utterance)
            try:
                deque(self.blocks(utterance) if stored else self._samples(utterance), maxlen=0)
            except InputError as error:
                found[str(error)] = None
        return list(found)

    def table(self, utterance: Utterance) -> FeatureTable:
        """The table that holds an utterance's stored features."""
        if utterance.path not in self._tables:
            table = FeatureTable(utterance.path.parent, self.config.cmvn, self.allow_commands)
            table.check_shared()
            if table.dimension != self.config.dimension:
                raise InputError(
                    f"{utterance.path}: {table.first[0]} has dimension {table.dimension}, but "
                    f"features.dimension is {self.config.dimension}."
                )
            self._tables[utterance.path] = table
        return self._tables[utterance.path]

    def _samples(self, utterance: Utterance) -> Iterator[Samples]:
        config, command = self.config, utterance.command
        channel = config.channel if utterance.channel is None else utterance.channel
        try:
            yield from audio_blocks(
                utterance.path if command is None else self._output(command),
                utterance.path if command is None else repr(command),
                config.sample_rate,
                utterance.start,
                utterance.end,
                channel,
                config.resample,
            )
        except InputError as error:
            if utterance.key == str(utterance.path) or isinstance(error, OutputIsInputError):
                raise
            raise InputError(f"{utterance.key}: {error}") from error

    def _output(self, command: str) -> IO[bytes]:
        """What the command writes, kept on disk, since it may be hours of audio."""
        thread = threading.get_ident()
        if thread in self._outputs and self._outputs[thread][0] != command:
            self._outputs.pop(thread)[1].close()
        if thread not in self._outputs:
            with writing(tempfile.gettempdir()):
                output = tempfile.TemporaryFile()  # noqa: SIM115
                try:
                    with open_command(command, allowed=self.allow_commands) as pipe:
                        shutil.copyfileobj(pipe, output)
                    output.flush()
                except BaseException:
                    output.close()
                    raise
            self._outputs[thread] = command, output
        return self._outputs[thread][1]


def load_features(
    utterances: Iterable[Utterance], config: FeatureConfig, *, allow_commands: bool = False
) -> list[Features]:
    """Reads each utterance and computes its features, or reads its stored ones, into memory.

    Args:
        utterances: As `read_data_directory` lists them.
        config: Which features to compute, or how to normalise stored ones.
        allow_commands: Whether an utterance's audio or features may come from a shell command.

    Returns:
        A float32 `[frames, config.dimension]` matrix for each utterance, in order.

    Raises:
        InputError: Names the utterances that cannot be used, once all have been tried.
    """
    features, remaining = [], iter(utterances)
    with FeatureReader(config, allow_commands=allow_commands) as reader:
        for utterance in remaining:
            try:
                features.append(np.concatenate(list(reader.blocks(utterance))))
            except InputError as error:
                raise_problems([str(error), *reader.problems(remaining)])
    return features
