"""Between transcripts and token ids."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal, Self

import pydantic

from nnkit._core.scoring import words_of_pieces
from nnkit._core.settings import Settings

Unit = Literal["words", "characters", "pieces"]
BLANK = 0


class Vocabulary(Settings):
    """A model's output units. Id 0 is the blank, and `tokens[i]` has id `i + 1`.

    With characters, a space is the token between words. With pieces, transcripts are already split
    into word pieces, in which `_` or `▁` marks a word's boundary.

    Attributes:
        unit: What a token is: "words", "characters" or "pieces".
        tokens: The tokens in the order of their ids, without the blank.
    """

    unit: Unit
    tokens: tuple[str, ...] = pydantic.Field(min_length=1)

    @classmethod
    def build(cls, transcripts: Iterable[Sequence[str]], unit: Unit) -> Self:
        """Makes the vocabulary of all the tokens in some transcripts.

        Args:
            transcripts: Each is a sequence of words, or of pieces.
            unit: What a token is: "words", "characters" or "pieces".

        Returns:
            The vocabulary, with its tokens sorted.
        """
        tokens = {token for words in transcripts for token in _split(words, unit)}
        return cls(unit=unit, tokens=tuple(sorted(tokens)))

    @property
    def size(self) -> int:
        """The number of ids, the blank included."""
        return len(self.tokens) + 1

    def unknown(self, words: Sequence[str]) -> set[str]:
        """Finds the tokens of a transcript that have no id.

        Args:
            words: The transcript's words, or its pieces.

        Returns:
            Those tokens; an empty set if it can be encoded.
        """
        return {token for token in _split(words, self.unit) if token not in self._ids}

    def encode(self, words: Sequence[str]) -> list[int]:
        """Turns a transcript into token ids.

        Args:
            words: The transcript's words, or its pieces.

        Returns:
            An id for each token, none of which is the blank's.

        Raises:
            ValueError: A token is not in the vocabulary.
        """
        if unknown := self.unknown(words):
            raise ValueError(f"The vocabulary has no {sorted(unknown)}.")
        return [self._ids[token] for token in _split(words, self.unit)]

    def decode(self, ids: Iterable[int]) -> tuple[str, ...]:
        """Turns token ids into words.

        Args:
            ids: The ids. Blanks are passed over, and repeats are kept.

        Returns:
            The words, with their characters or pieces joined.
        """
        tokens = [self.tokens[index - 1] for index in ids if index != BLANK]
        return self.words("".join(tokens).split() if self.unit == "characters" else tokens)

    def words(self, transcript: Sequence[str]) -> tuple[str, ...]:
        """Gives the words that a transcript is scored as.

        Args:
            transcript: A line of a data directory's `text`, split at its spaces.

        Returns:
            Its words in Unicode's composed form, with any pieces joined.
        """
        words = words_of_pieces(transcript) if self.unit == "pieces" else transcript
        return tuple(map(composed, words))

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = {token: index for index, token in enumerate(self.tokens, start=1)}
        # A stored model's tokens may be decomposed, and transcripts are not.
        return {composed(token): index for token, index in ids.items()} | ids


def composed(text: str) -> str:
    """Unicode's NFC, so that é is one token however it was typed."""
    return unicodedata.normalize("NFC", text)


def _split(words: Sequence[str], unit: Unit) -> Sequence[str]:
    return " ".join(words) if unit == "characters" else words
