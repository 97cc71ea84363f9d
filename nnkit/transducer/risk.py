"""Minimum Bayes risk: word errors of an n-best list, their expectation, and the safest choice."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from nnkit._core.scoring import word_errors
from nnkit.transducer.hypotheses import Hypotheses, Hypothesis

Words = Sequence[str]
Spell = Callable[[Sequence[int]], Words]
"""From token ids to words."""

MIN_LABEL_AXIS = 8


class Candidates(NamedTuple):
    """Each utterance's n-best list with its risks, as `Transducer.risk_loss` takes it.

    Attributes:
        labels: Each candidate's token ids, `[batch, n, labels]`.
        lengths: The number of them, `[batch, n]`.
        risks: The cost of choosing each candidate, such as its word error rate, `[batch, n]`.
        valid: False where a list has fewer than `n` candidates, `[batch, n]`.
    """

    labels: Int[Array | np.ndarray, "batch n labels"]
    lengths: Int[Array | np.ndarray, "batch n"]
    risks: Float[Array | np.ndarray, "batch n"]
    valid: Bool[Array | np.ndarray, "batch n"]


class RiskLoss(NamedTuple):
    """The minimum Bayes risk loss and its two terms, each `[batch]`.

    Attributes:
        total: What to minimise: `risk + rnnt_weight * rnnt`.
        risk: The expected risk over the n-best list.
        rnnt: The RNN-T loss of the transcript.
    """

    total: Float[Array, " batch"]
    risk: Float[Array, " batch"]
    rnnt: Float[Array, " batch"]


def word_risk(reference: Words, hypothesis: Words) -> float:
    """Computes one hypothesis's word error rate, which is the default risk.

    Args:
        reference: The right words.
        hypothesis: The recognised words.

    Returns:
        The word errors over the reference's length, or over one if it is empty.
    """
    return word_errors([reference], [hypothesis]).rate


def score_candidates(
    hypotheses: Hypotheses,
    references: Sequence[Words],
    spell: Spell,
    risk: Callable[[Words, Words], float] = word_risk,
) -> Candidates:
    """Gives each hypothesis of a search its risk, on the host.

    Args:
        hypotheses: The result of a search.
        references: Each utterance's right words.
        spell: A function from a sequence of token ids to its words.
        risk: Called as `risk(reference, words)` for the cost of a hypothesis.

    Returns:
        The lists and their risks, as NumPy arrays. The label axis is a power of two, so that a
        jitted step compiles for only a few sizes.

    Raises:
        ValueError: There is not one reference for each utterance.
    """
    lists = hypotheses.lists()
    if len(references) != len(lists):
        raise ValueError(f"There are {len(references)} references for {len(lists)} utterances.")
    shape = hypotheses.scores.shape
    longest = max((len(each.tokens) for entries in lists for each in entries), default=0)
    width = 1 << (max(longest, MIN_LABEL_AXIS) - 1).bit_length()
    candidates = Candidates(
        np.zeros((*shape, width), np.int32),
        np.zeros(shape, np.int32),
        np.zeros(shape, np.float32),
        np.zeros(shape, bool),
    )
    for row, (reference, entries) in enumerate(zip(references, lists, strict=True)):
        for column, (tokens, *_) in enumerate(entries):
            candidates.labels[row, column, : len(tokens)] = tokens
            candidates.lengths[row, column] = len(tokens)
            candidates.risks[row, column] = risk(reference, spell(tokens))
            candidates.valid[row, column] = True
    return candidates


def expected_risk(
    scores: Float[ArrayLike, "batch n"],
    risks: Float[ArrayLike, "batch n"],
    valid: Bool[ArrayLike, "batch n"] | None = None,
) -> Float[Array, " batch"]:
    """Averages the risks of each n-best list under the softmax of its scores.

    Args:
        scores: Each candidate's log-probability, `[batch, n]`. One of -inf leaves it out.
        risks: Each candidate's cost, `[batch, n]`.
        valid: False for the candidates to leave out, `[batch, n]`; by default all are counted.

    Returns:
        The expected risks, `[batch]`; zero for an empty list.
    """
    scores, risks = jnp.asarray(scores), jnp.asarray(risks)
    if scores.shape != risks.shape:
        raise ValueError(f"scores has shape {scores.shape}, and risks {risks.shape}.")
    counted = ~jnp.isneginf(scores) & (True if valid is None else jnp.asarray(valid))
    # Finite, so that an empty list has no NaN in its gradient.
    posteriors = jax.nn.softmax(jnp.where(counted, scores, jnp.finfo(scores.dtype).min))
    return (posteriors * jnp.where(counted, risks, 0)).sum(axis=-1)


def select_minimum_risk(entries: Sequence[Hypothesis], spell: Spell) -> Hypothesis:
    """Chooses from an n-best list by minimum Bayes risk decoding.

    Args:
        entries: One utterance's list, from `Hypotheses.lists`.
        spell: A function from a sequence of token ids to its words.

    Returns:
        The entry with the fewest word errors, in expectation over the list's posteriors.
    """
    texts = [(spell(each.tokens), each.posterior) for each in entries]
    expected = [
        sum(posterior * word_errors([other], [words]).errors for other, posterior in texts)
        for words, _ in texts
    ]
    return entries[int(np.argmin(expected))]
