"""One chunk of greedy search. Every utterance has its own frame."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from nnkit.transducer.hypotheses import SearchState
from nnkit.transducer.scorer import Scorer, where_rows


class _Round(NamedTuple):
    frame: Int[Array, " batch"]
    symbols: Int[Array, " batch"]
    state: SearchState


def greedy_chunk(
    scorer: Scorer,
    encoded: Float[Array, "batch time features"],
    lengths: Int[Array, " batch"],
    state: SearchState,
    max_symbols: int,
) -> SearchState:
    batch, _, capacity = state.tokens.shape
    rows = jnp.arange(batch)

    def run_round(now: _Round) -> _Round:
        frame, symbols, state = now
        running, counts = frame < lengths, state.lengths[:, 0]
        blank, labels = scorer.scores(encoded[rows, frame], state.memory)
        label, tokens = labels.max(axis=1), labels.argmax(axis=1).astype(jnp.int32)
        emits = running & (label > blank) & (symbols < max_symbols) & (counts < capacity)
        memory = lax.cond(
            emits.any(),
            lambda old: where_rows(emits, scorer.predict(tokens, old.states), old),
            lambda old: old,
            state.memory,
        )
        place = rows, 0, jnp.where(emits, counts, capacity)
        state = state._replace(
            tokens=state.tokens.at[place].set(tokens, mode="drop"),
            frames=state.frames.at[place].set(state.elapsed + frame, mode="drop"),
            lengths=state.lengths + emits[:, None],
            scores=state.scores + jnp.where(running, jnp.where(emits, label, blank), 0)[:, None],
            memory=memory,
        )
        return _Round(frame + (running & ~emits), jnp.where(emits, symbols + 1, 0), state)

    first = _Round(jnp.zeros_like(lengths), jnp.zeros_like(lengths), state)
    state = lax.while_loop(lambda now: (now.frame < lengths).any(), run_round, first).state
    return state._replace(elapsed=state.elapsed + lengths)
