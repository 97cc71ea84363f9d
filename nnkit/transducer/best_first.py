"""CNTK's best-first search, on the host: slow, and the reference for `beam_search`."""

import heapq
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkit._core.checks import check_size
from nnkit._core.errors import NaNOutputError
from nnkit._core.lengths import Lengths
from nnkit.transducer.hypotheses import Hypotheses, SearchState, ranked
from nnkit.transducer.model import Transducer
from nnkit.transducer.predictors import Stepper
from nnkit.transducer.scorer import Prediction, Scorer
from nnkit.transducer.search import MAX_SYMBOLS, Encoded, check_beam, checked_frames

EXPANSIONS_PER_HYPOTHESIS = 50
_predict, _scores = jax.jit(Scorer.predict), jax.jit(Scorer.scores)


class _Path(NamedTuple):
    """`prediction` is the parent's until `fresh` is cleared: most paths are never expanded."""

    score: float
    tokens: tuple[int, ...]
    frames: tuple[int, ...]
    prediction: Prediction
    fresh: bool = False
    symbols: int = 0


class _Limits(NamedTuple):
    beam: int
    symbols: int
    expansions: int


def best_first_search(
    model: Transducer,
    encoded: Encoded,
    lengths: Lengths | None = None,
    *,
    beam: int = 4,
    max_symbols: int = MAX_SYMBOLS,
    max_expansions: int | None = None,
    length_normalise: bool = False,
    language_model: Stepper | None = None,
    lm_weight: float = 1.0,
) -> Hypotheses:
    """Finds each utterance's likeliest transcripts by CNTK's best-first search, on the host.

    It expands the likeliest waiting hypothesis by its `beam` likeliest tokens, one hypothesis at a
    time. A frame is over once more than `beam` have ended it, and the best of those leads the best
    that waits. It is much slower than `beam_search`, and cannot be jitted or streamed.

    Args:
        model: The transducer. Its predictor and joint run with dropout off, whatever their mode.
        encoded: The encoder's output, `[batch, time, width]`, as `model.encode` gives it.
        lengths: The number of valid frames in each utterance, `[batch]`; by default all.
        beam: How many hypotheses are kept after each frame, and returned.
        max_symbols: The most labels that one frame may emit.
        max_expansions: The most hypotheses that are expanded in one frame; by default 50 times the
            beam.
        length_normalise: Whether to rank the final list by each score over its number of labels
            plus one.
        language_model: A module for shallow fusion, as `beam_search` takes it.
        lm_weight: Multiplies the language model's scores.

    Returns:
        Each utterance's n-best list, with no state.

    Raises:
        ValueError: The model gave NaN.
    """
    check_beam(beam)
    expansions = EXPANSIONS_PER_HYPOTHESIS * beam if max_expansions is None else max_expansions
    check_size("max_symbols", max_symbols)
    check_size("max_expansions", expansions)
    scorer = Scorer.of(model, language_model, lm_weight).for_inference()
    encoded, lengths = checked_frames(encoded, lengths)
    projected, start = np.asarray(scorer.frames(encoded)), scorer.start(1)
    limits, lists = _Limits(beam, max_symbols, expansions), []
    for row, length in enumerate(lengths.tolist()):
        paths = [_Path(0.0, (), (), start)]
        for time in range(length):
            paths = _cross_frame(scorer, projected[row, time, None], time, paths, limits)
            if any(math.isnan(path.score) for path in paths):
                raise NaNOutputError(row)
        lists.append(paths)
    return ranked(_as_arrays(lists, beam), length_normalise)._replace(state=None)


def _cross_frame(
    scorer: Scorer, frame: np.ndarray, time: int, paths: list[_Path], limits: _Limits
) -> list[_Path]:
    order = itertools.count()
    waiting = sorted((-path.score, next(order), path._replace(symbols=0)) for path in paths)
    ended: dict[tuple[int, ...], _Path] = {}
    for _ in range(limits.expansions):
        path = heapq.heappop(waiting)[2]
        if path.fresh:
            prediction = _predict(scorer, np.int32(path.tokens[-1:]), path.prediction.states)
            path = path._replace(prediction=prediction, fresh=False)
        blank, labels = (np.array(each[0]) for each in _scores(scorer, frame, path.prediction))
        if np.isnan(blank):
            return [path._replace(score=math.nan)]
        ended[path.tokens] = _merged(path._replace(score=path.score + float(blank)), ended)

        # The blank takes one of the places, if it is likely enough.
        labels[scorer.blank] = blank
        likeliest = np.argsort(-labels, kind="stable")[: limits.beam].tolist()
        for token in likeliest if path.symbols < limits.symbols else ():
            if token != scorer.blank and (score := path.score + float(labels[token])) > -math.inf:
                history = (*path.tokens, token), (*path.frames, time)
                child = _Path(score, *history, path.prediction, True, path.symbols + 1)
                heapq.heappush(waiting, (-score, next(order), child))
        best = max(each.score for each in ended.values())
        if not waiting or (len(ended) > limits.beam and best > -waiting[0][0]):
            break
    return heapq.nlargest(limits.beam, ended.values(), key=lambda path: path.score)


def _merged(path: _Path, ended: dict[tuple[int, ...], _Path]) -> _Path:
    if (twin := ended.get(path.tokens)) is None:
        return path
    likelier = path if path.score > twin.score else twin
    return likelier._replace(score=float(np.logaddexp(path.score, twin.score)))


def _as_arrays(lists: list[list[_Path]], beam: int) -> SearchState:
    longest = max(len(path.tokens) for paths in lists for path in paths)
    tokens, frames = np.full((2, len(lists), beam, longest), -1, np.int32)
    lengths, scores = np.zeros((len(lists), beam), np.int32), np.full((len(lists), beam), -np.inf)
    for row, paths in enumerate(lists):
        for column, path in enumerate(paths):
            place = row, column, slice(len(path.tokens))
            tokens[place], frames[place] = path.tokens, path.frames
            lengths[row, column], scores[row, column] = len(path.tokens), path.score
    arrays = tokens, frames, lengths, scores, lengths[:, 0]
    return SearchState._make([*map(jnp.asarray, arrays), None])
