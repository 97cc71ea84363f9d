"""Greedy and beam search: jitted, batched, with fixed shapes, on whole utterances or chunks."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from nnkit._core.checks import check_range, check_same_shapes, check_size, is_traced
from nnkit._core.lengths import Lengths, lengths_or_full
from nnkit._core.sizes import MAX_BEAM
from nnkit.transducer.beam import beam_chunk, beam_memory
from nnkit.transducer.greedy import greedy_chunk
from nnkit.transducer.hypotheses import Hypotheses, SearchState, ranked
from nnkit.transducer.model import Transducer
from nnkit.transducer.predictors import Stepper
from nnkit.transducer.scorer import Prediction, Scorer, where_rows

MAX_SYMBOLS = 10
Encoded = Float[ArrayLike, "batch time features"]


class _Plan(NamedTuple):
    """`beam` is `None` for greedy search."""

    beam: int | None
    max_symbols: int
    capacity: int
    length_normalise: bool


def beam_search(
    model: Transducer,
    encoded: Encoded,
    lengths: Lengths | None = None,
    state: SearchState | None = None,
    *,
    beam: int = 4,
    max_symbols: int = MAX_SYMBOLS,
    length_normalise: bool = False,
    language_model: Stepper | None = None,
    lm_weight: float = 1.0,
    max_tokens: int | None = None,
    reset: Bool[ArrayLike, " batch"] | None = None,
) -> Hypotheses:
    """Finds each utterance's likeliest transcripts, by a beam search that is jitted and batched.

    Args:
        model: The transducer. Its predictor and joint run with dropout off, whatever their mode.
        encoded: The encoder's output, `[batch, time, width]`, as `model.encode` gives it.
        lengths: The number of valid frames in each utterance, `[batch]`; by default all.
        state: The last result's `state`, if this is the next chunk of the same streams.
        beam: How many hypotheses are kept, and returned; at most 1024.
        max_symbols: The most labels that one frame may emit.
        length_normalise: Whether to rank the final list by each score over its number of labels
            plus one.
        language_model: An NNX module with `initial_state(batch)` and `step(tokens, state)`, for
            shallow fusion. `step` returns a score for each next token, `[batch, tokens]`, and the
            new state. The blank's score is not used.
        lm_weight: Multiplies the language model's scores.
        max_tokens: The size of the token axis; a hypothesis that fills it stops growing. By default
            the axis keeps the size that it has in `state`, and at least doubles when that could be
            too small. A traced `state` needs it.
        reset: True for the streams of `state` that start afresh with this chunk, `[batch]`.

    Returns:
        Each utterance's n-best list, and the state for a next chunk.

    Raises:
        ValueError: The model gave NaN; under `jit`, that utterance's scores are NaN instead. Or
            `state` is of another search.

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from nnkit import transducer
        >>> rngs = nnx.Rngs(0)
        >>> predictor = transducer.StatelessPredictor(5, 8, rngs=rngs)
        >>> joint = transducer.Joint(8, 5, rngs=rngs)
        >>> model = transducer.Transducer(nnx.Linear(8, 8, rngs=rngs), predictor, joint)
        >>> encoded, lengths = model.encode(np.ones((2, 6, 8), np.float32), [6, 4])
        >>> lists = transducer.beam_search(model, encoded, lengths, beam=3).lists()
        >>> [len(each) for each in lists]
        [3, 3]
        >>> lists[0][0]
        Hypothesis(tokens=(...), frames=(...), score=-..., posterior=...)
    """
    check_beam(beam)
    scorer = Scorer.of(model, language_model, lm_weight)
    plan = _Plan(beam, max_symbols, 0, length_normalise)
    return _search(scorer, encoded, lengths, state, reset, plan, max_tokens)


def greedy_search(
    model: Transducer,
    encoded: Encoded,
    lengths: Lengths | None = None,
    state: SearchState | None = None,
    *,
    max_symbols: int = MAX_SYMBOLS,
    language_model: Stepper | None = None,
    lm_weight: float = 1.0,
    max_tokens: int | None = None,
    reset: Bool[ArrayLike, " batch"] | None = None,
) -> Hypotheses:
    """Decodes each utterance by taking the likeliest token at every step, jitted and batched.

    Args:
        model: The transducer. Its predictor and joint run with dropout off, whatever their mode.
        encoded: The encoder's output, `[batch, time, width]`, as `model.encode` gives it.
        lengths: The number of valid frames in each utterance, `[batch]`; by default all.
        state: The last result's `state`, if this is the next chunk of the same streams.
        max_symbols: The most labels that one frame may emit.
        language_model: An NNX module with `initial_state(batch)` and `step(tokens, state)`, for
            shallow fusion. `step` returns a score for each next token, `[batch, tokens]`, and the
            new state. The blank's score is not used.
        lm_weight: Multiplies the language model's scores.
        max_tokens: The size of the token axis; a hypothesis that fills it stops growing. By default
            the axis keeps the size that it has in `state`, and at least doubles when that could be
            too small. A traced `state` needs it.
        reset: True for the streams of `state` that start afresh with this chunk, `[batch]`.

    Returns:
        A list of one hypothesis for each utterance, and the state for a next chunk.

    Raises:
        ValueError: The model gave NaN; under `jit`, that utterance's score is NaN instead. Or
            `state` is of another search.
    """
    scorer = Scorer.of(model, language_model, lm_weight)
    plan = _Plan(None, max_symbols, 0, False)
    return _search(scorer, encoded, lengths, state, reset, plan, max_tokens)


def check_beam(beam: int) -> None:
    check_size("beam", beam)
    check_range("beam", beam, 1, MAX_BEAM)


def checked_frames(encoded: Encoded, lengths: Lengths | None) -> tuple[Array, Array]:
    encoded = jnp.asarray(encoded)
    if encoded.ndim != 3 or not len(encoded):
        raise ValueError(f"encoded has shape {encoded.shape}, expected (batch, time, features).")
    return encoded, lengths_or_full(lengths, len(encoded), encoded.shape[1])


def _search(
    scorer: Scorer,
    encoded: Encoded,
    lengths: Lengths | None,
    state: SearchState | None,
    reset: ArrayLike | None,
    plan: _Plan,
    max_tokens: int | None,
) -> Hypotheses:
    check_size("max_symbols", plan.max_symbols)
    encoded, lengths = checked_frames(encoded, lengths)
    if state is not None:
        _check_state(state, len(encoded), plan.beam)
    if reset is not None:
        reset = jnp.asarray(reset).astype(bool)
        if reset.shape != lengths.shape:
            raise ValueError(f"reset has shape {reset.shape}, expected {lengths.shape}.")
    capacity = _capacity(state, encoded.shape[1] * plan.max_symbols, max_tokens)
    result = _run(scorer, encoded, lengths, state, reset, plan._replace(capacity=capacity))
    if not is_traced(result.scores):
        result.check()
    return result


def _check_state(state: SearchState, batch: int, beam: int | None) -> None:
    if not isinstance(state, SearchState):
        raise ValueError(f"state is a {type(state).__name__}, expected the last result's state.")
    greedy = isinstance(state.memory, Prediction)
    found, expected = (
        f"{streams} streams with " + ("greedy search" if width is None else f"a beam of {width}")
        for streams, width in [
            (len(state.scores), None if greedy else state.scores.shape[1]),
            (batch, beam),
        ]
    )
    if found != expected:
        raise ValueError(f"state is of {found}, and this call has {expected}.")


def _capacity(state: SearchState | None, most_new: int, max_tokens: int | None) -> int:
    old = 0 if state is None else state.tokens.shape[2]
    if max_tokens is not None:
        check_size("max_tokens", max_tokens)
        check_range("max_tokens", max_tokens, old)
        return max_tokens
    if state is None:
        return max(most_new, 1)
    if is_traced(state.lengths):
        raise ValueError("Under jit or scan, a stream's token axis cannot grow; pass max_tokens.")
    needed = int(np.asarray(state.lengths).max()) + most_new
    # Doubling, so that a long stream compiles only a few times.
    return old if needed <= old else max(needed, 2 * old)


@partial(jax.jit, static_argnames="plan")
def _run(
    scorer: Scorer,
    encoded: Array,
    lengths: Array,
    state: SearchState | None,
    reset: Array | None,
    plan: _Plan,
) -> Hypotheses:
    scorer = scorer.for_inference()
    encoded = scorer.frames(encoded)
    if not encoded.shape[1]:
        encoded = jnp.pad(encoded, ((0, 0), (0, 1), (0, 0)))
    fresh = _fresh_state(scorer, encoded, plan)
    if state is None:
        state = fresh
    else:
        room = (0, 0), (0, 0), (0, plan.capacity - state.tokens.shape[2])
        tokens, frames = (jnp.pad(each, room, constant_values=-1) for each in state[:2])
        state = state._replace(tokens=tokens, frames=frames)
        message = "state is of a search with another predictor or language model."
        check_same_shapes(state, fresh, message)
        state = state if reset is None else where_rows(reset, fresh, state)
    assert state is not None
    run_chunk = greedy_chunk if plan.beam is None else beam_chunk
    state = run_chunk(scorer, encoded, lengths, state, plan.max_symbols)
    return ranked(state, plan.length_normalise)


def _fresh_state(scorer: Scorer, encoded: Array, plan: _Plan) -> SearchState:
    shape = len(encoded), plan.beam or 1
    start = jax.tree.map(lambda leaf: jnp.repeat(leaf, shape[0], axis=0), scorer.start(1))
    dtype = jax.eval_shape(scorer.scores, encoded[:, 0], start)[0].dtype
    nothing = jnp.full((*shape, plan.capacity), -1, jnp.int32)
    return SearchState(
        nothing,
        nothing,
        jnp.zeros(shape, jnp.int32),
        jnp.full(shape, -jnp.inf, dtype).at[:, 0].set(0),
        jnp.zeros(shape[0], jnp.int32),
        start if plan.beam is None else beam_memory(start, plan.beam),
    )
