"""Word error rate and frame accuracy."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein


class WordErrors(NamedTuple):
    """The word errors of some transcripts, pooled. It prints as a rate and its counts.

    Attributes:
        substitutions: The reference words that were recognised as other words.
        insertions: The recognised words that stand for no reference word.
        deletions: The reference words that were not recognised.
        words: The length of the references.
    """

    substitutions: int
    insertions: int
    deletions: int
    words: int

    @property
    def errors(self) -> int:
        """The number of errors of all three kinds."""
        return self.substitutions + self.insertions + self.deletions

    @property
    def rate(self) -> float:
        """The errors for each reference word, as a fraction."""
        return self.errors / max(self.words, 1)

    def __str__(self) -> str:
        return (
            f"WER {self.rate:.2%} [ {self.errors} / {self.words}, "
            f"{self.insertions} ins, {self.deletions} del, {self.substitutions} sub ]"
        )


class FrameScore(NamedTuple):
    """How well a model classifies the labelled frames of a data set.

    Attributes:
        loss: The cross-entropy for each labelled frame, in nats.
        accuracy: The share of those frames whose likeliest class is the label.
    """

    loss: float
    accuracy: float


def word_errors(
    references: Iterable[Sequence[str]], hypotheses: Iterable[Sequence[str]]
) -> WordErrors:
    """Aligns each hypothesis with its reference, and counts the word errors.

    Args:
        references: The words that were said, for each utterance.
        hypotheses: The words that were recognised, in the same order.

    Returns:
        The counts over all of the utterances.
    """
    edits: Counter[str] = Counter()
    words = 0
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        if isinstance(reference, str) or isinstance(hypothesis, str):
            raise ValueError("A transcript is one string, expected a sequence of words; split it.")
        edits.update(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
        words += len(reference)
    return WordErrors(edits["replace"], edits["insert"], edits["delete"], words)


def words_of_pieces(pieces: Iterable[str]) -> tuple[str, ...]:
    """Joins word pieces into words.

    Args:
        pieces: The pieces, in which `_` or `▁` marks a word's boundary.

    Returns:
        The words, without those marks.
    """
    return tuple(word for word in re.split("[_▁]", "".join(pieces)) if word)
