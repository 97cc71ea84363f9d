"""The network from features to token log-probabilities."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit.functional.sequences import Lengths
from nnkit.recognition.encoder import LSTMEncoder, ModelConfig


class CTCModel(LSTMEncoder):
    """The built-in encoder and a softmax layer."""

    def __init__(self, config: ModelConfig, in_features: int, tokens: int, *, rngs: nnx.Rngs):
        super().__init__(config, in_features, rngs=rngs)
        self.output = nnx.Linear(self.lstm.out_features, tokens, rngs=rngs)

    def __call__(
        self,
        features: Float[Array | np.ndarray, "batch time features"],
        lengths: Lengths,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch steps tokens"], Int[Array, " batch"]]:
        """Returns each step's log-probabilities, and each sequence's number of steps."""
        y, steps = super().__call__(features, lengths, key=key)
        return jax.nn.log_softmax(self.output(y)), steps


def steps_needed(labels: Sequence[int]) -> int:
    """CTC needs a step for each label, and a blank between repeats."""
    return len(labels) + sum(left == right for left, right in pairwise(labels))
