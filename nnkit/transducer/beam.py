"""One chunk of beam search.

A frame takes rounds. In each, the waiting hypotheses either end the frame with a blank or grow by
a label and wait again. Every utterance has its own frame, so none waits for another's rounds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from nnkit.transducer.cache import Cache, Keys, extended, matches
from nnkit.transducer.hypotheses import SearchState
from nnkit.transducer.scorer import Prediction, Scorer, where_rows


class _Memory(NamedTuple):
    keys: Keys
    slots: Int[Array, "batch beam"]
    cache: Cache


class _Beam(NamedTuple):
    """A score of -inf marks an empty place.

    Attributes:
        slots: In the cache.
        nodes: In the tree of this chunk's labels. The first `beam` are those that it began with.
    """

    scores: Float[Array, "batch beam"]
    keys: Keys
    lengths: Int[Array, "batch beam"]
    slots: Int[Array, "batch beam"]
    nodes: Int[Array, "batch beam"]

    def take(self, places: Int[Array, "batch beam"]) -> "_Beam":
        return jax.tree.map(lambda leaf: leaf[jnp.arange(len(places))[:, None], places], self)

    def emptied(self) -> "_Beam":
        return self._replace(scores=jnp.full_like(self.scores, -jnp.inf))


class _Round(NamedTuple):
    """`tree` has each round's new nodes: their parent, token and frame."""

    number: Int[Array, ""]
    frame: Int[Array, " batch"]
    symbols: Int[Array, " batch"]
    has_nan: Array
    waiting: _Beam
    ended: _Beam
    cache: Cache
    tree: Int[Array, "rounds batch beam 3"]


def beam_memory(start: Prediction, beam: int) -> _Memory:
    cache = Cache.of(start, beam)
    return _Memory(cache.keys[:, :beam], cache.ages[:, :beam], cache)


def beam_chunk(
    scorer: Scorer,
    encoded: Float[Array, "batch time features"],
    lengths: Int[Array, " batch"],
    state: SearchState,
    max_symbols: int,
) -> SearchState:
    batch, beam, capacity = state.tokens.shape
    places = jnp.broadcast_to(jnp.arange(beam, dtype=jnp.int32), (batch, beam))

    def run_round(now: _Round) -> _Round:
        waiting, running = now.waiting, now.frame < lengths
        frames = encoded[jnp.arange(batch), now.frame]
        blank, labels = scorer.scores(frames[:, None], now.cache.read(waiting.slots))
        blank = jnp.where(running[:, None] & (waiting.scores > -jnp.inf), blank, 0)
        has_nan = now.has_nan | jnp.isnan(blank).any(axis=1)
        ended = _merged(now.ended, waiting._replace(scores=waiting.scores + jnp.nan_to_num(blank)))

        may_grow = (running & (now.symbols < max_symbols))[:, None] & (waiting.lengths < capacity)
        totals = jnp.where(may_grow, waiting.scores, -jnp.inf)[..., None] + labels
        scores, choices = lax.top_k(totals.reshape(batch, -1), beam)
        # A hypothesis only loses by going on, so one below the worst that ended is out already.
        wanted = scores > ended.scores[:, -1:]
        parents, tokens = waiting.take(choices // labels.shape[-1]), choices % labels.shape[-1]
        keys, in_use = extended(parents.keys, tokens), jnp.hstack([ended.slots, parents.slots])
        cache, slots = now.cache.fetch(scorer, keys, parents.slots, tokens, wanted, in_use)
        number = now.number + 1
        scores = jnp.where(wanted, scores, -jnp.inf)
        grown = _Beam(scores, keys, parents.lengths + 1, slots, number * beam + places)
        times = jnp.broadcast_to((state.elapsed + now.frame)[:, None], tokens.shape)
        nodes = jnp.stack([parents.nodes, tokens, times], axis=-1)

        stays = wanted.any(axis=1)
        return _Round(
            number,
            now.frame + (running & ~stays),
            jnp.where(stays, now.symbols + 1, 0),
            has_nan,
            where_rows(stays, grown, ended),
            where_rows(stays, ended, ended.emptied()),
            cache,
            lax.dynamic_update_index_in_dim(now.tree, nodes, number, 0),
        )

    keys, slots, cache = state.memory
    has_nan, zeros = jnp.isnan(state.scores).any(axis=1), jnp.zeros_like(lengths)
    waiting = _Beam(state.scores, keys, state.lengths, slots, places)
    tree = jnp.zeros((1 + encoded.shape[1] * (max_symbols + 1), batch, beam, 3), jnp.int32)
    first = _Round(jnp.int32(0), zeros, zeros, has_nan, waiting, waiting.emptied(), cache, tree)
    last = lax.while_loop(lambda now: (now.frame < lengths).any(), run_round, first)
    best = last.waiting
    counts = jnp.where(best.scores > -jnp.inf, best.lengths, 0)
    tokens, frames = _backtrace(last.tree, best.nodes, counts, state)
    scores = jnp.where(last.has_nan[:, None], jnp.nan, best.scores)
    memory = _Memory(best.keys, best.slots, last.cache)
    return SearchState(tokens, frames, counts, scores, state.elapsed + lengths, memory)


def _merged(old: _Beam, new: _Beam) -> _Beam:
    """The best of both. Equal ones add up, and keep the token times of the likelier."""
    old_live, new_live = old.scores > -jnp.inf, new.scores > -jnp.inf
    equal = matches(old.keys, new.keys) & old_live[:, :, None] & new_live[:, None]
    gain = jnp.where(equal, new.scores[:, None], -jnp.inf).max(axis=2)
    nodes = jnp.where(equal, new.nodes[:, None], 0).max(axis=2)
    old = old._replace(
        scores=jnp.logaddexp(old.scores, gain), nodes=jnp.where(gain > old.scores, nodes, old.nodes)
    )
    new = new._replace(scores=jnp.where(equal.any(axis=1), -jnp.inf, new.scores))
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), old, new)
    return both.take(lax.top_k(both.scores, old.scores.shape[1])[1])


def _backtrace(
    tree: Array, nodes: Array, lengths: Array, before: SearchState
) -> tuple[Array, Array]:
    """Each hypothesis's tokens and frames: this chunk's from the tree, the rest from `before`."""
    batch, beam, capacity = before.tokens.shape
    rows, columns = jnp.arange(batch)[:, None], jnp.arange(beam)[None]

    def step_back(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        nodes, ends, traced = carry
        inside, entries = nodes >= beam, tree[nodes // beam, rows, nodes % beam]
        place = rows, columns, jnp.where(inside, ends - 1, capacity)
        traced = traced.at[place].set(entries[..., 1:], mode="drop")
        return jnp.where(inside, entries[..., 0], nodes), ends - inside, traced

    empty = jnp.full((batch, beam, capacity, 2), -1, jnp.int32)
    first = jnp.where(lengths > 0, nodes, 0), lengths, empty
    roots, ends, traced = lax.while_loop(lambda carry: (carry[0] >= beam).any(), step_back, first)
    earlier = jnp.arange(capacity)[None, None] < ends[..., None]
    tokens = jnp.where(earlier, before.tokens[rows, roots], traced[..., 0])
    return tokens, jnp.where(earlier, before.frames[rows, roots], traced[..., 1])
