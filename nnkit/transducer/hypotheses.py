"""What a search returns, and what it carries from chunk to chunk."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nnkit._core.errors import NaNOutputError


class Hypothesis(NamedTuple):
    """One entry of an n-best list, as Python values.

    Attributes:
        tokens: The token ids, with no blanks.
        frames: The encoder's frame at which each token was emitted.
        score: The log-probability of the paths found, plus any language model's share.
        posterior: Its share of the list: the softmax of the scores, after any length normalisation.
    """

    tokens: tuple[int, ...]
    frames: tuple[int, ...]
    score: float
    posterior: float


class SearchState(NamedTuple):
    """What a search carries from one chunk of its streams to the next.

    Every array has the batch first.

    Attributes:
        tokens: Each hypothesis's token ids, `[batch, n, capacity]`; -1 on padding.
        frames: The encoder's frame at which each token was emitted; -1 on padding.
        lengths: The number of tokens in each hypothesis, `[batch, n]`.
        scores: Each hypothesis's score so far, `[batch, n]`.
        elapsed: The frames that each stream has had.
        memory: The search's own cache of the predictor's and language model's outputs and states.
    """

    tokens: Int[Array, "batch n capacity"]
    frames: Int[Array, "batch n capacity"]
    lengths: Int[Array, "batch n"]
    scores: Float[Array, "batch n"]
    elapsed: Int[Array, " batch"]
    memory: Any


class Hypotheses(NamedTuple):
    """Each utterance's n-best list as padded arrays, with the best first.

    Attributes:
        tokens: Each hypothesis's token ids, `[batch, n, capacity]`; -1 on padding.
        frames: The encoder's frame at which each token was emitted; -1 on padding.
        lengths: The number of tokens in each hypothesis, `[batch, n]`.
        scores: The log-probability of the paths found, plus any language model's share,
            `[batch, n]`. It is -inf where a list is short, and NaN for an utterance on which the
            model gave NaN.
        posteriors: The softmax of the scores, after any length normalisation.
        state: For the call with the next chunk; `None` from `best_first_search`.
    """

    tokens: Int[Array, "batch n capacity"]
    frames: Int[Array, "batch n capacity"]
    lengths: Int[Array, "batch n"]
    scores: Float[Array, "batch n"]
    posteriors: Float[Array, "batch n"]
    state: SearchState | None

    def lists(self) -> list[list[Hypothesis]]:
        """Copies the hypotheses to the host, without their padding.

        Returns:
            A list for each utterance, with the best hypothesis first.

        Raises:
            ValueError: The model gave NaN for an utterance.
        """
        self.check()
        return [
            [
                Hypothesis(
                    tuple(tokens[:length].tolist()),
                    tuple(frames[:length].tolist()),
                    float(score),
                    float(posterior),
                )
                for tokens, frames, length, score, posterior in zip(*row, strict=True)
                if score > -np.inf
            ]
            for row in zip(*jax.device_get(self[:5]), strict=True)
        ]

    def check(self) -> None:
        """Checks that no score is NaN, which a search under `jit` cannot do for itself.

        Raises:
            ValueError: The model gave NaN. The message has the utterance's index.
        """
        for row in np.flatnonzero(np.isnan(np.asarray(self.scores)).any(axis=1))[:1]:
            raise NaNOutputError(int(row))


def ranked(state: SearchState, length_normalise: bool) -> Hypotheses:
    """The start counts in the length, so that the empty hypothesis has one."""
    merit = state.scores / (state.lengths + 1 if length_normalise else 1)
    arrays = [state.tokens, state.frames, state.lengths, state.scores, jax.nn.softmax(merit)]
    order = jnp.arange(len(merit))[:, None], jnp.argsort(-merit, axis=1, stable=True)
    return Hypotheses._make([*(each[order] for each in arrays), state])
