"""The network from features to token log-probabilities, and its loss."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pydantic
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit.data.tokens import BLANK
from nnkit.functional import frame_mask
from nnkit.functional.sequences import Lengths, checked_lengths
from nnkit.graph.precomputing import Accumulator
from nnkit.layers import LSTM
from nnkit.settings import Settings


class ModelConfig(Settings):
    """The architecture. All but `stack_frames` are arguments of `nnkit.LSTM`.

    Attributes:
        stack_frames: Joins this many frames into each step, dividing the work by as much.
    """

    stack_frames: int = pydantic.Field(default=2, ge=1, le=64)
    hidden_features: int = pydantic.Field(default=256, ge=1, le=1 << 14)
    layers: int = pydantic.Field(default=2, ge=1, le=64)
    projection: int | None = pydantic.Field(default=None, ge=1, le=1 << 14)
    bidirectional: bool = True
    merge: Literal["concat", "sum"] = "concat"
    peepholes: bool = False
    cell_clip: float | None = pydantic.Field(default=None, gt=0)
    dropout: float = pydantic.Field(default=0.0, ge=0, lt=1)
    layer_norm: bool = False
    zoneout: float = pydantic.Field(default=0.0, ge=0, lt=1)
    remat: bool = False

    def has_room(self, frames: int, labels: Sequence[int]) -> bool:
        """Whether CTC can align `labels`: it needs a step for each, and a blank between repeats."""
        repeats = sum(left == right for left, right in pairwise(labels))
        return -(-frames // self.stack_frames) >= len(labels) + repeats


class Normalisation(nnx.Variable):
    """A statistic of the training features. It is saved with the model, but not trained."""


class CTCModel(nnx.Module):
    """Normalises features, stacks frames, and runs an LSTM and a softmax layer."""

    def __init__(self, config: ModelConfig, in_features: int, tokens: int, *, rngs: nnx.Rngs):
        self.config = config
        self.feature_mean = Normalisation(jnp.zeros(in_features, jnp.float32))
        self.feature_scale = Normalisation(jnp.ones(in_features, jnp.float32))
        options = config.model_dump(exclude={"stack_frames"})
        self.lstm = LSTM(in_features * config.stack_frames, **options, rngs=rngs)
        self.output = nnx.Linear(self.lstm.out_features, tokens, rngs=rngs)

    def fit_normalisation(self, features: Sequence[Float[np.ndarray, "frames features"]]) -> None:
        """Stores what gives `features` zero mean and unit variance."""
        seen = Accumulator.of(features)
        self.feature_mean.set_value(jnp.asarray(seen.mean, jnp.float32))
        self.feature_scale.set_value(jnp.asarray(seen.inverse_deviation, jnp.float32))

    def __call__(
        self,
        features: Float[Array | np.ndarray, "batch time features"],
        lengths: Lengths,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch steps tokens"], Int[Array, " batch"]]:
        """Returns each step's log-probabilities, and each sequence's number of steps."""
        mean, scale = self.feature_mean[None, None], self.feature_scale[None, None]
        if features.ndim != 3 or features.shape[2] != mean.size:
            raise ValueError(
                f"features has shape {features.shape}, expected (batch, time, {mean.size})."
            )
        (batch, time, width), stack = features.shape, self.config.stack_frames
        frames = checked_lengths(lengths, batch, time)
        frames = jnp.full(batch, time) if frames is None else frames
        x = jnp.where(frame_mask(frames, time)[..., None], (features - mean) * scale, 0)
        x = jnp.pad(x, ((0, 0), (0, -time % stack), (0, 0)))
        steps = (frames + stack - 1) // stack
        y, _ = self.lstm(x.reshape(batch, x.shape[1] // stack, stack * width), steps, key=key)
        return jax.nn.log_softmax(self.output(y)), steps


def ctc_loss(
    log_probs: Float[Array, "batch steps tokens"],
    steps: Int[Array, " batch"],
    labels: Int[Array | np.ndarray, "batch labels"],
    label_lengths: Int[Array | np.ndarray, " batch"],
) -> Float[Array, " batch"]:
    """Optax's CTC loss of each sequence, from lengths rather than masks."""
    padding = jnp.where(frame_mask(steps, log_probs.shape[1]), 0.0, 1.0)
    label_padding = jnp.where(frame_mask(label_lengths, labels.shape[1]), 0.0, 1.0)
    return optax.ctc_loss(log_probs, padding, labels, label_padding, blank_id=BLANK)
