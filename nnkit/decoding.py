"""Transcribing any number of recordings, of any length, in bounded memory."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from nnkit._core.errors import InputError, NaNOutputError, raise_problems
from nnkit._core.files import OutputIsInputError
from nnkit.data import FeatureConfig, Utterance
from nnkit.data.features import Features
from nnkit.data.loading import FeatureReader
from nnkit.recognition import Recogniser
from nnkit.transducer import Hypothesis

__all__ = ["Transcript", "decode"]

logger = logging.getLogger(__name__)

# A window is sorted by length and decoded in batches. It ends at either limit.
WINDOW_UTTERANCES = 1024
WINDOW_FRAMES = 1 << 18
# A wider frame counts as several.
USUAL_DIMENSION = 128
# Shorter utterances are faster in batches.
STREAMED_FRAMES = 1 << 13
WARNED_FRAMES = 1 << 16


class Transcript(NamedTuple):
    """An utterance's recognised words.

    Attributes:
        utterance: The recording, with its key.
        words: The words that were chosen.
        hypotheses: The n-best list that they were chosen from. A greedy search gives one entry.
    """

    utterance: Utterance
    words: tuple[str, ...]
    hypotheses: Sequence[Hypothesis] = ()


def decode(
    recogniser: Recogniser,
    recordings: Iterable[Utterance | str | Path],
    beam: int | None = None,
    *,
    length_normalise: bool = False,
    minimum_risk: bool = False,
    channel: int | None = None,
    resample: bool = False,
    allow_commands: bool = False,
    on_error: Callable[[Utterance, InputError], object] | None = None,
) -> Iterator[Transcript]:
    """Transcribes each recording, in order, as `nnkit decode` prints them.

    Args:
        recogniser: The model, with its features and tokens.
        recordings: Audio files, or the utterances of a data directory.
        beam: How many hypotheses a beam search keeps. By default the search is greedy.
        length_normalise: Rank the n-best list by score per token.
        minimum_risk: Choose from that list by expected word error.
        channel: Which of a recording's channels to take, from 0, instead of the model's setting.
        resample: Convert audio at another rate than the model's.
        allow_commands: Run the entries of wav.scp or feats.scp that are commands.
        on_error: Is called with each recording that cannot be used, and the reason. That recording
            is then skipped.

    Returns:
        An iterator that reads and decodes the recordings as it goes.

    Raises:
        InputError: Without `on_error`, at the first bad recording, once all before it have been
            yielded. It names that one, and the bad ones after it.

    Example:
        >>> import numpy as np, soundfile
        >>> from flax import nnx
        >>> from nnkit import data, recognition
        >>> from nnkit.decoding import decode
        >>> vocabulary = data.Vocabulary(unit="words", tokens=("yes", "no"))
        >>> config = recognition.ModelConfig(hidden_features=4, layers=1)
        >>> model = recognition.CTCModel(config, 8, vocabulary.size, rngs=nnx.Rngs(0))
        >>> recogniser = recognition.Recogniser(data.FeatureConfig(mel_bins=8), vocabulary, model)
        >>> soundfile.write("a.wav", np.sin(np.arange(4000)) / 2, 16000)
        >>> [transcript] = decode(recogniser, ["a.wav"], beam=2)
        >>> transcript.utterance.key, len(transcript.hypotheses)
        ('a.wav', 2)
    """
    if isinstance(recordings, str | Path):
        raise ValueError(f"recordings is one path, expected a list: [{str(recordings)!r}].")
    config = _with_conversions(recogniser.features, channel, resample)
    utterances = (_utterance(each, config) for each in recordings)
    reader = FeatureReader(config, allow_commands=allow_commands)
    decoder = _Decoder(recogniser, beam, length_normalise, minimum_risk, on_error)
    return decoder.run(utterances, reader)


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
    recogniser: Recogniser
    beam: int | None
    length_normalise: bool
    minimum_risk: bool
    on_error: Callable[[Utterance, InputError], object] | None
    _window: list[tuple[Utterance, Features]] = field(default_factory=list)
    _held: int = 0

    def run(self, utterances: Iterator[Utterance], reader: FeatureReader) -> Iterator[Transcript]:
        with reader:
            for utterance in utterances:
                # A fault of a whole table is not one recording's, to be skipped.
                if reader.config.kind == "table":
                    reader.table(utterance)
                try:
                    yield from self._add(utterance, reader.blocks(utterance))
                except OutputIsInputError:
                    raise
                except InputError as error:
                    if self.on_error is None:
                        yield from self._flush()
                        raise_problems([str(error), *reader.problems(utterances)])
                    else:
                        self.on_error(utterance, error)
            yield from self._flush()

    @cached_property
    def _streams(self) -> bool:
        return self.recogniser.can_stream

    def _add(self, utterance: Utterance, blocks: Iterator[Features]) -> Iterator[Transcript]:
        """Yields the transcripts that this utterance completes."""
        start, is_long = _take(blocks, STREAMED_FRAMES)
        if is_long and self._streams:
            yield from self._flush()
            yield self._streamed(utterance, chain(start, blocks))
            return
        frames = _whole(utterance, chain(start, blocks))
        self._window.append((utterance, frames))
        self._held += max(len(frames), frames.size // USUAL_DIMENSION)
        if len(self._window) >= WINDOW_UTTERANCES or self._held >= WINDOW_FRAMES:
            yield from self._flush()

    def _flush(self) -> Iterator[Transcript]:
        window, self._window, self._held = self._window, [], 0
        failure = None
        # Those before an utterance that gives NaN are still good.
        while window:
            try:
                yield from self._batched(window)
                break
            except NaNOutputError as error:
                index = int(error.utterance)
                failure, window = NaNOutputError(window[index][0].key), window[:index]
        if failure is not None:
            raise failure

    def _batched(self, window: Sequence[tuple[Utterance, Features]]) -> Iterable[Transcript]:
        utterances, features = zip(*window, strict=True)
        lists = self.recogniser.search(features, self.beam, length_normalise=self.length_normalise)
        return map(self._transcript, utterances, lists)

    def _streamed(self, utterance: Utterance, blocks: Iterable[Features]) -> Transcript:
        stream = self.recogniser.stream(self.beam, length_normalise=self.length_normalise)
        try:
            for block in blocks:
                stream.feed(block)
            stream.finish()
        except NaNOutputError:
            raise NaNOutputError(utterance.key) from None
        return self._transcript(utterance, stream.hypotheses)

    def _transcript(self, utterance: Utterance, entries: Sequence[Hypothesis]) -> Transcript:
        return Transcript(utterance, self.recogniser.choose(entries, self.minimum_risk), entries)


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
