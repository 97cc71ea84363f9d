"""The built-in encoder: a network that normalises features, stacks frames and runs an LSTM."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jax.typing import ArrayLike

from nnkit import layers
from nnkit._core.settings import Settings
from nnkit.graph import Builder, Network


class ModelConfig(Settings):
    """The built-in encoder's architecture, which is the `model` section of a training config.

    All but `stack_frames` are arguments of `nnkit.LSTM`.

    Attributes:
        stack_frames: Joins this many frames into each step, dividing the work by as much.
        hidden_features: The number of cells in each direction of each layer.
        layers: The number of stacked layers.
        projection: The width to which each direction's output is projected, if any.
        bidirectional: Whether each layer also runs backwards. Such a model cannot stream.
        merge: How a layer joins its two directions.
        peepholes: Whether the gates also see the cell's state.
        cell_clip: The bound on the cell's state, if any.
        dropout: The share of values that are dropped between layers, in training.
        layer_norm: Whether to apply layer normalisation inside the cell.
        zoneout: The probability that a unit keeps its old state at a step.
        remat: Whether to recompute the forward pass in the backward one, to save memory.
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


def new_lstm(config: ModelConfig, in_features: int, rngs: nnx.Rngs) -> layers.LSTM:
    options = config.model_dump(exclude={"stack_frames"})
    return layers.LSTM(in_features * config.stack_frames, **options, rngs=rngs)


def encoder_network(lstm: layers.LSTM, stack: int, output: nnx.Linear | None = None) -> Network:
    """With an `output` layer, it ends in a log-softmax. It starts with no normalisation."""
    g, width = Builder(), lstm.spec.in_features // stack
    x = g.layer(layers.FixedBias(np.zeros(width)), g.input("input", width), name="centred")
    x = g.layer(layers.FixedScale(np.ones(width)), x, name="normalised")
    if stack > 1:
        later = [g.future(x, delay, name=f"next{delay}") for delay in range(1, stack)]
        x = g.append(x, *later, name="stacked")
    x = g.layer(lstm, x, name="lstm", stride=stack, tags="output" if output is None else ())
    if output is not None:
        assert output.bias is not None
        matrix = np.column_stack([np.asarray(output.kernel[...]).T, output.bias[...]])
        x = g.layer(layers.Affine.from_matrix(matrix), x, name="logits")
        g.layer(layers.LogSoftmax, x, name="output", tags="output")
    return g.build(subsampling=stack)


def set_normalisation(encoder: Network, mean: ArrayLike, scale: ArrayLike) -> None:
    encoder.layer("centred").bias.set_value(jnp.asarray(np.negative(mean), jnp.float32))
    encoder.layer("normalised").scales.set_value(jnp.asarray(scale, jnp.float32))


def encoder_width(network: Network, in_features: int, tokens: int | None = None) -> int:
    """The width of its one output, or a `ValueError` if a recogniser cannot use the network."""
    name, ivector, outputs = network.signature(network.tagged("output"))
    inputs = {each: network.width(each) for each in (name, ivector) if each}
    widths = {each: network.width(each) for each in outputs}
    width = widths[outputs[0]]
    if inputs != {name: in_features} or len(outputs) > 1 or tokens not in (None, width):
        scores = f" for {tokens} tokens, the blank included" if tokens else ""
        advice = " It is a Kaldi model: to train it on alignments, use 'task: hybrid'."
        raise ValueError(
            f"The network does not fit: it has inputs {inputs} and outputs {widths}. A recogniser "
            f"needs one input of {in_features} features, and one output{scores}."
            + (advice if network.kaldi.format else "")
        )
    return width
