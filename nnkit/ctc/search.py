"""From one utterance's CTC log-probabilities to token ids, on the host."""

import heapq
import math

import numpy as np
from jaxtyping import Float

from nnkit.data.tokens import BLANK

MAX_BEAM = 1024
_EMPTY = 0


def greedy_search(log_probs: Float[np.ndarray, "steps tokens"]) -> list[int]:
    """The tokens of the likeliest alignment."""
    best = log_probs.argmax(axis=1)
    return best[(best != BLANK) & (np.diff(best, prepend=BLANK) != 0)].tolist()


def beam_search(
    log_probs: Float[np.ndarray, "steps tokens"], beam: int
) -> list[tuple[list[int], float]]:
    """Prefix search, which sums over each transcript's alignments.

    Args:
        log_probs: One utterance's.
        beam: How many prefixes survive a step, and how many tokens extend each.

    Returns:
        Up to `beam` transcripts with their log-probabilities, the likeliest first.
    """
    if not 1 <= beam <= MAX_BEAM:
        raise ValueError(f"beam is {beam}, expected 1 to {MAX_BEAM}.")
    # Prefixes are nodes of a tree, so that a step's cost does not grow with their length.
    nodes: list[tuple[int, int]] = [(_EMPTY, BLANK)]
    node_of: dict[tuple[int, int], int] = {nodes[_EMPTY]: _EMPTY}
    # Each prefix's log-probability of ending in a blank, and of ending in its last token.
    scores = {_EMPTY: (0.0, -math.inf)}
    for row in log_probs:
        best_tokens = (np.argsort(-row[1:], kind="stable")[:beam] + 1).tolist()
        frame = row.tolist()
        candidates = {
            nodes[node]: (_log_add(*score) + frame[BLANK], score[1] + frame[nodes[node][1]])
            for node, score in scores.items()
        }
        for node, (after_blank, after_token) in scores.items():
            total = _log_add(after_blank, after_token)
            for token in best_tokens:
                score = (after_blank if token == nodes[node][1] else total) + frame[token]
                blank_score, token_score = candidates.get((node, token), (-math.inf, -math.inf))
                candidates[node, token] = (blank_score, _log_add(token_score, score))
        scores = {}
        for edge, score in heapq.nlargest(
            beam, candidates.items(), lambda item: _log_add(*item[1])
        ):
            if edge not in node_of:
                node_of[edge] = len(nodes)
                nodes.append(edge)
            scores[node_of[edge]] = score

    def spell(node: int) -> list[int]:
        tokens = []
        while node != _EMPTY:
            node, token = nodes[node]
            tokens.append(token)
        return tokens[::-1]

    return [
        (spell(node), _log_add(*score)) for node, score in scores.items() if max(score) > -math.inf
    ]


def _log_add(left: float, right: float) -> float:
    high, low = max(left, right), min(left, right)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))
