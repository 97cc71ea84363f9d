"""Loads and checks all the data, so that no fault in it appears after training has started."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError, raise_problems
from nnkit.data import Utterance, Vocabulary, cache_features, read_data_directory
from nnkit.data.batching import lengths_of
from nnkit.data.features import Features
from nnkit.training.dataset import Dataset, cache_options
from nnkit.training.devices import Team
from nnkit.training.tasks.recogniser.config import RecogniserConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus(Dataset):
    """A transcribed data directory, whose features are read from a cache as they are needed.

    Attributes:
        utterances: Each one's key, recording and transcript.
        features: Each utterance's matrix, `[frames, features]`, not normalised.
        labels: Each utterance's token ids; empty where its transcript has a token that the
            vocabulary lacks.
        vocabulary: The tokens that those ids stand for.

    Raises:
        InputError: A label is the blank, or beyond the vocabulary.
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
    def keys(self) -> list[str]:
        return [each.key for each in self.utterances]

    def _targets(self) -> Iterable[Any]:
        transcripts = (each.words for each in self.utterances)
        return chain([self.vocabulary.tokens], self.labels, transcripts)

    def has_loss(self, indices: Iterable[int]) -> list[bool]:
        """Says which of a batch's rows count in the validation loss.

        Args:
            indices: Each row's utterance, or -1 for a row that only fills the batch.

        Returns:
            For each row, whether its labels are its transcript's, even if that is empty.
        """
        return [
            index >= 0 and bool(self.labels[index] or not self.utterances[index].words)
            for index in indices
        ]

    def references(self, indices: Iterable[int]) -> list[tuple[str, ...]]:
        """Gives the words that a batch's hypotheses are scored against.

        Args:
            indices: Each row's utterance, or -1 for a row that only fills the batch.

        Returns:
            Each row's words; none for such a row.
        """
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
    """Reads and checks the data directories of CTC or transducer training, and caches features.

    Args:
        config: The run's settings, which say what the features and the tokens are.
        train: The Kaldi data directory to train on.
        valid: The one to validate on, if any.
        vocabulary: The tokens of a model that is to be trained further. By default they are
            collected from the training transcripts.
        allow_commands: Whether to run the entries of wav.scp or feats.scp that are commands.
        cache: A folder that keeps the features for later runs; by default a temporary one.
        team: With `cache`, its processes each compute a share of the features.

    Returns:
        The training set, and the validation set or None.

    Raises:
        InputError: Names each table line, recording or utterance that cannot be used.
    """
    stored = config.features.kind == "table"
    if stored and config.augment.gain_db:
        raise InputError("augment.gain_db needs features computed from audio, not of kind table.")
    read = partial(
        read_data_directory, transcribed=True, stored_features=stored, allow_commands=allow_commands
    )
    training, validation = read(train), [] if valid is None else read(valid)
    transcripts = [each.words or () for each in training]
    if not any(transcripts):
        raise InputError(
            f"{Path(train) / 'text'}: every transcript is empty; expected 'key words'."
        )
    if vocabulary is None:
        vocabulary = Vocabulary.build(transcripts, config.tokens)
    elif unknown := sorted(set().union(*map(vocabulary.unknown, transcripts))):
        raise InputError(f"{Path(train) / 'text'}: has tokens that the model lacks: {unknown[:5]}.")
    options = cache_options(cache, team, allow_commands)

    def load(directory: str | Path, utterances: list[Utterance]) -> Corpus:
        labels = _labels(Path(directory) / "text", utterances, vocabulary)
        features = cache_features(utterances, config.features, **options)
        raise_problems(
            [
                f"{Path(directory)}: {each.key} has {count} frames, too few for its {len(ids)} "
                f"tokens at {config.model.stack_frames} frames a step. "
                "Remove it, or lower model.stack_frames."
                for each, count, ids in zip(utterances, lengths_of(features), labels, strict=True)
                if not config.has_room(count, ids)
            ]
        )
        return Corpus(utterances, features, labels, vocabulary)

    # The smaller set goes first, so that a fault in it is not reported last.
    valid_corpus = None if valid is None else load(valid, validation)
    return load(train, training), valid_corpus


def _labels(text: Path, utterances: list[Utterance], vocabulary: Vocabulary) -> list[list[int]]:
    transcripts = [utterance.words or () for utterance in utterances]
    labels = [
        [] if vocabulary.unknown(words) else vocabulary.encode(words) for words in transcripts
    ]
    if unknown := sorted(set().union(*map(vocabulary.unknown, transcripts))):
        cause = f"have tokens that no training transcript has, such as {unknown[:5]}"
        count = sum(bool(words and not ids) for words, ids in zip(transcripts, labels, strict=True))
        if not any(labels):
            raise InputError(f"{text}: all transcripts {cause}.")
        logger.warning(
            f"{text}: {count} transcripts {cause}. "
            "They count in the word error but not in the loss."
        )
    return labels
