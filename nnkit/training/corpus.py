"""Loads and checks all the data, so that no fault in it appears after training has started."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError, raise_problems
from nnkit.data import Utterance, Vocabulary, cache_features, read_data_directory
from nnkit.data.batching import lengths_of
from nnkit.data.features import Features
from nnkit.training.config import RecogniserConfig
from nnkit.training.sampling import fingerprint_of
from nnkit.training.team import Team

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """A data directory, whose features are read from a cache as they are needed.

    Attributes:
        labels: Token ids; empty where a transcript has a token that the vocabulary lacks.
    """

    utterances: list[Utterance]
    features: Sequence[Features]
    labels: list[list[int]]
    vocabulary: Vocabulary

    def __post_init__(self) -> None:
        size = self.vocabulary.size
        raise_problems(
            [
                f"{utterance.key} has the token id {odd[0]}, expected a label: 1 to {size - 1}."
                for utterance, ids in zip(self.utterances, self.labels, strict=True)
                if (odd := [each for each in ids if not 0 < each < size])
            ]
        )

    @property
    def fingerprint(self) -> str:
        transcripts = (each.words for each in self.utterances)
        return fingerprint_of(
            self.features, chain([self.vocabulary.tokens], self.labels, transcripts)
        )

    def has_loss(self, indices: Iterable[int]) -> list[bool]:
        """For a batch's rows, whether the labels are the transcript's, even if it is empty."""
        return [
            index >= 0 and bool(self.labels[index] or not self.utterances[index].words)
            for index in indices
        ]

    def references(self, indices: Iterable[int]) -> list[tuple[str, ...]]:
        """The words of a batch's utterances; none for a row that only fills it."""
        transcripts = (self.utterances[index].words if index >= 0 else () for index in indices)
        return [self.vocabulary.words(transcript or ()) for transcript in transcripts]

    def __str__(self) -> str:
        speakers = {utterance.speaker for utterance in self.utterances} - {None}
        summary = f"{len(self.utterances):,} utterances, {lengths_of(self.features).sum():,} frames"
        if empty := sum(utterance.words == () for utterance in self.utterances):
            summary += f", {empty:,} empty transcripts"
        return f"{summary}, {len(speakers):,} speakers" if speakers else summary


def load_corpora(
    config: RecogniserConfig,
    train: str | Path,
    valid: str | Path | None = None,
    vocabulary: Vocabulary | None = None,
    *,
    allow_commands: bool = False,
    cache: str | Path | None = None,
    team: Team | None = None,
) -> tuple[Corpus, Corpus | None]:
    """Reads the training and validation directories. The tokens are the training transcripts'.

    Args:
        vocabulary: The tokens of a model that is to be trained further.
        allow_commands: Run the entries of wav.scp or feats.scp that are commands.
        cache: A folder that keeps the features for later runs; by default a temporary one.
        team: Its processes each compute a share of them.

    Raises:
        InputError: Names each table line, recording or utterance that cannot be used.
    """
    stored = config.features.kind == "table"
    if stored and config.augment.gain_db:
        raise InputError("augment.gain_db needs features computed from audio, not of kind table.")
    read = partial(
        read_data_directory, transcribed=True, stored_features=stored, allow_commands=allow_commands
    )
    training, validation = read(train), None if valid is None else read(valid)
    transcripts = [each.words or () for each in training]
    if not any(transcripts):
        raise InputError(
            f"{Path(train) / 'text'}: every transcript is empty; expected 'key words'."
        )
    if vocabulary is None:
        vocabulary = Vocabulary.build(transcripts, config.tokens)
    elif unknown := sorted(set().union(*map(vocabulary.unknown, transcripts))):
        raise InputError(f"{Path(train) / 'text'}: has tokens that the model lacks: {unknown[:5]}.")
    load = partial(
        cache_features, config=config.features, **cache_options(cache, team, allow_commands)
    )
    # The smaller set goes first, so that a fault in it is not reported last.
    valid_corpus = None
    if valid is not None and validation is not None:
        valid_corpus = _load(Path(valid), validation, vocabulary, config, load)
    return _load(Path(train), training, vocabulary, config, load), valid_corpus


def cache_options(
    cache: str | Path | None, team: Team | None, allow_commands: bool
) -> dict[str, Any]:
    options = {"folder": None if cache is None else Path(cache), "allow_commands": allow_commands}
    if team is None or cache is None:
        return options
    return options | {"share": (team.process, team.processes), "barrier": team.barrier}


def _load(
    directory: Path,
    utterances: list[Utterance],
    vocabulary: Vocabulary,
    config: RecogniserConfig,
    load: Callable[[list[Utterance]], Sequence[Features]],
) -> Corpus:
    transcripts = [utterance.words or () for utterance in utterances]
    labels = [
        [] if vocabulary.unknown(words) else vocabulary.encode(words) for words in transcripts
    ]
    if unknown := sorted(set().union(*map(vocabulary.unknown, transcripts))):
        cause = f"have tokens that no training transcript has, such as {unknown[:5]}"
        count = sum(bool(words and not ids) for words, ids in zip(transcripts, labels, strict=True))
        if not any(labels):
            raise InputError(f"{directory / 'text'}: all transcripts {cause}.")
        logger.warning(
            f"{directory / 'text'}: {count} transcripts {cause}. "
            "They count in the word error but not in the loss."
        )
    features = load(utterances)
    raise_problems(
        [
            f"{directory}: {utterance.key} has {count} frames, too few for its {len(ids)} "
            f"tokens at {config.model.stack_frames} frames a step. "
            "Remove it, or lower model.stack_frames."
            for utterance, count, ids in zip(utterances, lengths_of(features), labels, strict=True)
            if not config.has_room(count, ids)
        ]
    )
    return Corpus(utterances, features, labels, vocabulary)
