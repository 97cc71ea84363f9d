"""Word error rate and frame accuracy."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein


class WordErrors(NamedTuple):
    """Counts pooled over a corpus. `words` is the length of the references."""

    substitutions: int
    insertions: int
    deletions: int
    words: int

    @property
    def errors(self) -> int:
        return self.substitutions + self.insertions + self.deletions

    @property
    def rate(self) -> float:
        return self.errors / max(self.words, 1)

    def __str__(self) -> str:
        return (
            f"WER {self.rate:.2%} [ {self.errors} / {self.words}, "
            f"{self.insertions} ins, {self.deletions} del, {self.substitutions} sub ]"
        )


class FrameScore(NamedTuple):
    """The cross-entropy per labelled frame, and the share of those whose best class is right."""

    loss: float
    accuracy: float


def word_errors(
    references: Iterable[Sequence[str]], hypotheses: Iterable[Sequence[str]]
) -> WordErrors:
    """Aligns each hypothesis, a sequence of words, with its reference."""
    edits: Counter[str] = Counter()
    words = 0
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        if isinstance(reference, str) or isinstance(hypothesis, str):
            raise ValueError("A transcript is one string, expected a sequence of words; split it.")
        edits.update(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
        words += len(reference)
    return WordErrors(edits["replace"], edits["insert"], edits["delete"], words)


def words_of_pieces(pieces: Iterable[str]) -> tuple[str, ...]:
    """Joins word pieces, in which `_` or `▁` marks a word's boundary."""
    return tuple(word for word in re.split("[_▁]", "".join(pieces)) if word)
