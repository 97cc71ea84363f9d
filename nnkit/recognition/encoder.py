"""The recognisers' built-in encoder, as a module and as a network's nodes."""

from collections.abc import Iterable
from typing import Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nnkit import layers
from nnkit._core.modules import copy_of
from nnkit._core.settings import Settings
from nnkit.functional.sequences import Lengths, lengths_or_full, zero_padding
from nnkit.graph import Builder
from nnkit.graph.build.builder import Ref
from nnkit.graph.edit.precomputing import Accumulator
from nnkit.layers import LSTM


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


class Normalisation(nnx.Variable):
    """A statistic of the training features. It is saved with the model, but not trained."""


class LSTMEncoder(nnx.Module):
    """Normalises features, stacks frames, and runs an LSTM."""

    def __init__(self, config: ModelConfig, in_features: int, *, rngs: nnx.Rngs):
        self.config = config
        self.feature_mean = Normalisation(jnp.zeros(in_features, jnp.float32))
        self.feature_scale = Normalisation(jnp.ones(in_features, jnp.float32))
        options = config.model_dump(exclude={"stack_frames"})
        self.lstm = LSTM(in_features * config.stack_frames, **options, rngs=rngs)

    def fit_normalisation(self, features: Iterable[Float[np.ndarray, "frames features"]]) -> None:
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
    ) -> tuple[Float[Array, "batch steps output"], Int[Array, " batch"]]:
        """Returns each step's output, and each sequence's number of steps."""
        mean, scale = self.feature_mean[None, None], self.feature_scale[None, None]
        if features.ndim != 3 or features.shape[2] != mean.size:
            raise ValueError(
                f"features has shape {features.shape}, expected (batch, time, {mean.size})."
            )
        (batch, time, width), stack = features.shape, self.config.stack_frames
        frames = lengths_or_full(lengths, batch, time)
        x = zero_padding((features - mean) * scale, frames)
        x = jnp.pad(x, ((0, 0), (0, -time % stack), (0, 0)))
        steps = (frames + stack - 1) // stack
        y, _ = self.lstm(x.reshape(batch, x.shape[1] // stack, stack * width), steps, key=key)
        return y, steps

    def wire(self, g: Builder, tags: tuple[str, ...] = ()) -> Ref:
        """Adds an input and a copy of this encoder. The network's subsampling is `stack_frames`."""
        stack = self.config.stack_frames
        x = g.input("input", self.feature_mean.size)
        x = g.layer(layers.FixedBias(-self.feature_mean[...]), x, name="centred")
        x = g.layer(layers.FixedScale(self.feature_scale[...]), x, name="normalised")
        if stack > 1:
            later = [g.future(x, delay, name=f"next{delay}") for delay in range(1, stack)]
            x = g.append(x, *later, name="stacked")
        return g.layer(copy_of(self.lstm), x, name="lstm", stride=stack, tags=tags)
