"""Transcribing any number of recordings, of any length, in bounded memory."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from nnkit.ctc import Recogniser
from nnkit.data import FeatureConfig, Utterance
from nnkit.data.features import Features
from nnkit.data.loading import FeatureReader
from nnkit.errors import InputError, NaNOutputError, raise_problems
from nnkit.streaming import Stream
from nnkit.transducer import Hypothesis
from nnkit.transducer.recogniser import TransducerRecogniser

__all__ = ["Transcript", "decode"]

logger = logging.getLogger(__name__)

# A window is sorted by length and decoded in batches. It ends at either limit.
WINDOW_UTTERANCES = 1024
WINDOW_FRAMES = 1 << 18
# Shorter utterances are faster in batches.
STREAMED_FRAMES = 1 << 13
WARNED_FRAMES = 1 << 16


class Transcript(NamedTuple):
    """An utterance's recognised words.

    Attributes:
        hypotheses: A transducer's n-best list; empty for CTC.
    """

    utterance: Utterance
    words: tuple[str, ...]
    hypotheses: Sequence[Hypothesis] = ()


def decode(
    recogniser: Recogniser | TransducerRecogniser,
    recordings: Iterable[Utterance | str | Path],
    beam: int | None = None,
    *,
    length_normalise: bool = False,
    minimum_risk: bool = False,
    channel: int | None = None,
    resample: bool = False,
    allow_commands: bool = False,
) -> Iterator[Transcript]:
    """Yields a transcript of each recording, in order, as `nnkit decode` prints them.

    Args:
        recordings: Audio files, or the utterances of a data directory.
        beam: Use beam search, not greedy.
        length_normalise: Rank a transducer's n-best list by score per token.
        minimum_risk: Choose from that list by expected word error.
        channel: Which of a recording's channels to take, from 0, instead of the model's setting.
        resample: Convert audio at another rate than the model's.

    Raises:
        InputError: While iterating. It names the first bad recording, and those after it.
    """
    if isinstance(recordings, str | Path):
        raise ValueError(f"recordings is one path, expected a list: [{str(recordings)!r}].")
    if (length_normalise or minimum_risk) and not isinstance(recogniser, TransducerRecogniser):
        raise ValueError("length_normalise and minimum_risk need a transducer.")
    config = _with_conversions(recogniser.features, channel, resample)
    utterances = (_utterance(each, config) for each in recordings)
    reader = FeatureReader(config, allow_commands=allow_commands)
    return _Decoder(recogniser, beam, length_normalise, minimum_risk).run(utterances, reader)


def _with_conversions(config: FeatureConfig, channel: int | None, resample: bool) -> FeatureConfig:
    changes = ({} if channel is None else {"channel": channel}) | (
        {"resample": True} if resample else {}
    )
    if changes and config.kind == "table":
        raise ValueError(f"It reads stored features, so {' and '.join(changes)} cannot apply.")
    return config.model_copy(update=changes)


def _utterance(recording: Utterance | str | Path, config: FeatureConfig) -> Utterance:
    if isinstance(recording, Utterance):
        return recording
    if config.kind == "table":
        raise InputError(
            f"{recording}: the model reads stored features, not audio; give it a data directory "
            "with feats.scp."
        )
    # A key is one word.
    return Utterance(re.sub(r"\s", lambda space: quote(space[0]), str(recording)), Path(recording))


@dataclass
class _Decoder:
    recogniser: Recogniser | TransducerRecogniser
    beam: int | None
    length_normalise: bool
    minimum_risk: bool

    def run(self, utterances: Iterator[Utterance], reader: FeatureReader) -> Iterator[Transcript]:
        with reader:
            try:
                yield from self._transcripts(utterances, reader)
            except InputError as error:
                raise_problems([str(error), *reader.problems(utterances)])

    @cached_property
    def _streams(self) -> bool:
        return self.recogniser.can_stream

    def _transcripts(
        self, utterances: Iterator[Utterance], reader: FeatureReader
    ) -> Iterator[Transcript]:
        window: list[tuple[Utterance, Features]] = []
        held = 0
        for utterance in utterances:
            blocks = reader.blocks(utterance)
            start, is_long = _take(blocks, STREAMED_FRAMES)
            streamed = is_long and self._streams
            if not streamed:
                window.append((utterance, _whole(utterance, chain(start, blocks))))
                held += len(window[-1][1])
            if streamed or len(window) >= WINDOW_UTTERANCES or held >= WINDOW_FRAMES:
                yield from self._batched(window)
                window, held = [], 0
            if streamed:
                yield self._streamed(utterance, chain(start, blocks))
        yield from self._batched(window)

    def _batched(self, window: Sequence[tuple[Utterance, Features]]) -> Iterable[Transcript]:
        if not window:
            return ()
        recogniser, (utterances, features) = self.recogniser, zip(*window, strict=True)
        try:
            if isinstance(recogniser, Recogniser):
                return map(Transcript, utterances, recogniser.transcribe(features, self.beam))
            lists = recogniser.search(features, self.beam, length_normalise=self.length_normalise)
        except NaNOutputError as error:
            raise NaNOutputError(utterances[int(error.utterance)].key) from None
        words = [recogniser.choose(entries, self.minimum_risk) for entries in lists]
        return map(Transcript, utterances, words, lists)

    def _streamed(self, utterance: Utterance, blocks: Iterable[Features]) -> Transcript:
        recogniser = self.recogniser
        try:
            if isinstance(recogniser, Recogniser):
                return Transcript(utterance, _fed(recogniser.stream(self.beam), blocks))
            stream = recogniser.stream(self.beam, length_normalise=self.length_normalise)
            _fed(stream, blocks)
        except NaNOutputError:
            raise NaNOutputError(utterance.key) from None
        entries = stream.hypotheses
        return Transcript(utterance, recogniser.choose(entries, self.minimum_risk), entries)


def _take(blocks: Iterator[Features], most_frames: int) -> tuple[list[Features], bool]:
    """The first blocks, and whether they go past `most_frames`."""
    taken, frames = [], 0
    for block in blocks:
        taken.append(block)
        if (frames := frames + len(block)) > most_frames:
            return taken, True
    return taken, False


def _whole(utterance: Utterance, blocks: Iterable[Features]) -> Features:
    frames = np.concatenate(list(blocks))
    if len(frames) > WARNED_FRAMES:
        logger.warning(
            f"{utterance.key}: this model cannot stream, so all {len(frames):,} frames are decoded "
            "at once. If memory runs out, cut the recording with a segments file."
        )
    return frames


def _fed(stream: Stream, blocks: Iterable[Features]) -> tuple[str, ...]:
    for block in blocks:
        stream.feed(block)
    return stream.finish()
