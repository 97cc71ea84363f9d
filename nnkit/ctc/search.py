"""From one utterance's CTC log-probabilities to token ids, on the host, whole or in chunks."""

import heapq
import math

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from nnkit._core.checks import check_size
from nnkit._core.sizes import MAX_BEAM

BLANK = 0
LogProbs = Float[ArrayLike, "steps tokens"]
Entry = tuple[tuple[int, ...], tuple[int, ...], float]
"""Of an n-best list: tokens, the step at which each was emitted, and their log-probability."""

# A prefix is known by the hash of all but its last token, and that token. It is spelt by a linked
# list of tokens and their steps. So a step's cost does not grow with its length, and a prefix that
# is dropped is freed.
_Prefix = tuple[int, int]
_Spelling = tuple["_Spelling", int, int] | None
_EMPTY: _Prefix = (0, BLANK)
_LOG_2 = math.log(2)
_HASH_MODULUS = (1 << 127) - 1
_HASH_BASE = 0x2360ED051FC65DA44385DF649FCCF645


def greedy_search(log_probs: LogProbs) -> list[int]:
    """Takes the likeliest token at each step, and removes repeats and blanks.

    Args:
        log_probs: One utterance's scores, without its padding. Logits serve too. The blank is 0.

    Returns:
        The tokens of the likeliest alignment.
    """
    search = GreedySearch()
    search.advance(log_probs)
    return list(search.transcripts()[0][0])


def beam_search(log_probs: LogProbs, beam: int) -> list[tuple[list[int], float]]:
    """Runs prefix beam search, which sums over each transcript's alignments.

    Args:
        log_probs: One utterance's scores, without its padding. Logits serve too. The blank is 0.
        beam: How many prefixes survive a step, and how many tokens extend each.

    Returns:
        Up to `beam` transcripts with their log-probabilities, the likeliest first.
    """
    search = PrefixSearch(beam)
    search.advance(log_probs)
    return [(list(tokens), score) for tokens, _, score in search.transcripts()]


class GreedySearch:
    """`greedy_search` over an utterance that comes in chunks."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._steps: list[int] = []
        self._last, self._time, self._score = BLANK, 0, 0.0

    def advance(self, log_probs: LogProbs) -> None:
        best = (scores := _checked(log_probs)).argmax(axis=1)
        emitted = np.flatnonzero((best != BLANK) & (np.diff(best, prepend=self._last) != 0))
        self._tokens += best[emitted].tolist()
        self._steps += (self._time + emitted).tolist()
        self._score += float(scores[np.arange(len(best)), best].sum(dtype=np.float64))
        self._last, self._time = best[-1] if len(best) else self._last, self._time + len(best)

    def transcripts(self) -> list[Entry]:
        return [(tuple(self._tokens), tuple(self._steps), self._score)]


class PrefixSearch:
    """`beam_search` over an utterance that comes in chunks."""

    def __init__(self, beam: int):
        if not 1 <= beam <= MAX_BEAM:
            raise ValueError(f"beam is {beam}, expected 1 to {MAX_BEAM}.")
        check_size("beam", beam)
        self._beam = beam
        # Each prefix's log-probability of ending in a blank, and of ending in its last token.
        self._scores = {_EMPTY: (0.0, -math.inf)}
        self._spellings: dict[_Prefix, _Spelling] = {_EMPTY: None}
        self._time = 0

    def advance(self, log_probs: LogProbs) -> None:
        for row in _normalised(_checked(log_probs)):
            best_tokens = np.argsort(-row[1:], kind="stable")[: self._beam] + 1
            self._step(row.tolist(), best_tokens.tolist())

    def transcripts(self) -> list[Entry]:
        return [
            (*_spell(self._spellings[prefix]), _log_add(*score))
            for prefix, score in self._scores.items()
            if max(score) > -math.inf
        ]

    def _step(self, frame: list[float], best_tokens: list[int]) -> None:
        candidates = {
            prefix: (_log_add(*score) + frame[BLANK], score[1] + frame[prefix[1]])
            for prefix, score in self._scores.items()
        }
        parents, carried = {}, dict(candidates)
        for (start, last), (after_blank, after_token) in self._scores.items():
            parent = (start * _HASH_BASE + last) % _HASH_MODULUS
            parents[parent] = self._spellings[start, last]
            total = _log_add(after_blank, after_token)
            for token in best_tokens:
                score = (after_blank if token == last else total) + frame[token]
                blank_score, token_score = candidates.get((parent, token), (-math.inf, -math.inf))
                candidates[parent, token] = (blank_score, _log_add(token_score, score))
        self._scores = dict(
            heapq.nlargest(self._beam, candidates.items(), lambda item: _log_add(*item[1]))
        )
        old, self._spellings = self._spellings, {}
        for prefix, score in self._scores.items():
            # Its last token is dated now if that is when most of its probability emits it.
            is_old = prefix in old and _log_add(*score) <= _log_add(*carried[prefix]) + _LOG_2
            link = old[prefix] if is_old else (parents[prefix[0]], prefix[1], self._time)
            self._spellings[prefix] = link
        self._time += 1


def _checked(log_probs: LogProbs) -> np.ndarray:
    scores = np.asarray(log_probs)
    if scores.ndim != 2 or not scores.shape[1]:
        raise ValueError(
            f"log_probs has shape {scores.shape}, expected one utterance's (steps, tokens). "
            "For row i of a batch, pass log_probs[i, : steps[i]]."
        )
    for step in np.flatnonzero(~np.isfinite(scores.max(axis=1)))[:1]:
        raise ValueError(
            f"log_probs[{step}] has NaN, +inf, or no possible token. If that step is padding, "
            "pass only the valid ones."
        )
    return scores


def _normalised(scores: np.ndarray) -> np.ndarray:
    scores = scores.astype(np.float64)
    if (scores >= 0).all() and (scores % 1).any() and np.allclose(scores.sum(axis=1), 1):
        raise ValueError("log_probs holds probabilities; pass their logarithms.")
    scores -= scores.max(axis=1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))


def _spell(spelling: _Spelling) -> tuple[tuple[int, ...], tuple[int, ...]]:
    tokens, steps = [], []
    while spelling is not None:
        spelling, token, step = spelling
        tokens.append(token)
        steps.append(step)
    return tuple(tokens[::-1]), tuple(steps[::-1])


def _log_add(left: float, right: float) -> float:
    high, low = max(left, right), min(left, right)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))
