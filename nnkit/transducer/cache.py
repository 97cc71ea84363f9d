"""Keeps each utterance's recent predictions, so that no hypothesis runs the predictor twice."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from nnkit._core.xla import on_accelerator
from nnkit.transducer.scorer import Prediction, Scorer
from nnkit.transducer.sparse import visit

Keys = UInt32[Array, "*shape 2"]
"""64-bit hashes of label sequences."""

# Room for the ended, the waiting and the new hypotheses, and as many again that were dropped.
SLOTS_PER_HYPOTHESIS = 4
# Few hypotheses are new in a round. A CPU predicts this many at a time, at nearly its full rate.
CPU_GROUP = 16


def extended(keys: Keys, tokens: Int[Array, "*shape"]) -> Keys:
    """A nonlinear mix, since polynomial hashes collide on some regular sequences."""
    low, high = keys[..., 0], keys[..., 1]
    high ^= _mix(low + (tokens.astype(jnp.uint32) + 1) * jnp.uint32(0x9E3779B1))
    return jnp.stack([low ^ _mix(high), high], axis=-1)


def matches(left: Keys, right: Keys) -> Bool[Array, "batch left right"]:
    low, high = (left[:, :, None, half] == right[:, None, :, half] for half in range(2))
    return low & high


class Cache(NamedTuple):
    """`ages` counts the rounds since a slot was last used. An empty slot has the start's entry."""

    keys: UInt32[Array, "batch slots 2"]
    ages: Int[Array, "batch slots"]
    entries: Prediction

    @classmethod
    def of(cls, start: Prediction, beam: int) -> "Cache":
        shape = len(start.predicted), SLOTS_PER_HYPOTHESIS * beam
        entries = jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], shape[1], axis=1), start)
        return cls(jnp.zeros((*shape, 2), jnp.uint32), jnp.zeros(shape, jnp.int32), entries)

    def read(self, slots: Int[Array, "batch n"]) -> Prediction:
        """Without the states, which only the predictor needs."""
        rows = jnp.arange(len(slots))[:, None]
        return jax.tree.map(lambda leaf: leaf[rows, slots], self.entries._replace(states=None))

    def fetch(
        self,
        scorer: Scorer,
        keys: Keys,
        parents: Int[Array, "batch beam"],
        tokens: Int[Array, "batch beam"],
        wanted: Bool[Array, "batch beam"],
        in_use: Int[Array, "batch used"],
    ) -> tuple["Cache", Int[Array, "batch beam"]]:
        """Finds or makes a slot for each wanted extension of the slots `parents` by `tokens`."""
        batch, beam = wanted.shape
        every = jnp.arange(self.ages.shape[1], dtype=jnp.int32)[None, None]
        found = matches(keys, self.keys)
        slots = jnp.where(found, every, -1).max(axis=2)
        missing = wanted & (slots < 0)

        def among(slots: Array) -> Array:
            return (slots[:, :, None] == every).any(axis=1)

        ages = jnp.where(among(jnp.hstack([in_use, slots])), 0, self.ages + 1)
        _, oldest = lax.top_k(ages.astype(jnp.float32), beam)
        slots = jnp.where(missing, oldest, slots)
        written = jnp.where(missing, slots, every.size)

        def predict(group: Array, entries: Prediction) -> Prediction:
            rows, columns = group // beam, group % beam
            states = jax.tree.map(lambda leaf: leaf[rows, parents[rows, columns]], entries.states)
            return jax.tree.map(
                lambda leaf, new: leaf.at[rows, written[rows, columns]].set(new, mode="drop"),
                entries,
                scorer.predict(tokens[rows, columns], states),
            )

        if on_accelerator():
            # Asking the host whether any is missing would take longer than predicting them all.
            entries = predict(jnp.arange(missing.size), self.entries)
        else:
            entries = visit(missing.ravel(), min(CPU_GROUP, missing.size), predict, self.entries)
        places = jnp.arange(batch)[:, None], written
        cache = Cache(
            self.keys.at[places].set(keys, mode="drop"),
            ages.at[places].set(0, mode="drop"),
            entries,
        )
        return cache, jnp.maximum(slots, 0)


def _mix(bits: Array) -> Array:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
