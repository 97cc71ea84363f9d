"""Creating LSTM weights, and the shapes that a stack of them must have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from nnkit._core.checks import check_range, check_size
from nnkit._core.host import filled
from nnkit.functional.lstm.cell import LSTMWeights

Merge = Literal["concat", "sum"]
LSTMStack = Sequence[Sequence[LSTMWeights]]
"""Weights by layer, then by direction: `[forward]` or `[forward, backward]`."""

Shapes = dict[str, tuple[int, ...]]
_FIXED_STARTS = {"norm_scales": 1, "norm_offset": 0}


@dataclass(frozen=True)
class LSTMSpec:
    """The sizes and features that fix which weights a stack of LSTM layers has.

    Attributes:
        in_features: The width of an input frame.
        hidden_features: The width of the cell.
        layers: How many layers are stacked.
        projection: The width that the output is projected to before it is fed back; by default
            there is no projection.
        bidirectional: Whether each layer has a backward direction too.
        merge: `"concat"` to put a layer's two directions side by side, or `"sum"` to add them.
        peepholes: Whether the three sigmoid gates see the cell.
        bias: Whether the gates have a bias.
        recurrent_bias: Whether they have PyTorch's and cuDNN's second bias.
        layer_norm: Whether each gate is normalised before its bias, and the cell before its tanh.
    """

    in_features: int
    hidden_features: int
    layers: int = 1
    projection: int | None = None
    bidirectional: bool = False
    merge: Merge = "concat"
    peepholes: bool = False
    bias: bool = True
    recurrent_bias: bool = False
    layer_norm: bool = False

    def __post_init__(self) -> None:
        for name in ("in_features", "hidden_features", "layers"):
            check_size(name, getattr(self, name))
        if self.projection is not None:
            check_size("projection", self.projection)
        if self.merge not in get_args(Merge):
            raise ValueError(f"merge is {self.merge!r}, expected 'concat' or 'sum'.")

    @classmethod
    def of(cls, stack: LSTMStack, merge: Merge = "concat", name: str = "weights") -> "LSTMSpec":
        """Works out the spec of existing weights.

        Args:
            stack: Weights by layer, then by direction.
            merge: How the directions are merged, which the first layer's weights do not show.
            name: What an error calls `stack`.

        Returns:
            The spec of the first layer's forward direction, which all the others are checked
            against.

        Raises:
            ValueError: The weights are not nested like that, or their shapes disagree.
        """
        _check_nesting(stack, name)
        first = stack[0][0]
        where = name if len(stack) * len(stack[0]) == 1 else f"{name}[0][0]"
        if jnp.ndim(first.input_kernel) != 2 or len(first.input_kernel) % 4:
            raise ValueError(
                f"{where}.input_kernel has shape {jnp.shape(first.input_kernel)}, "
                "expected (4 * hidden_features, in_features)."
            )
        spec = cls(
            first.in_features,
            first.hidden_features,
            layers=len(stack),
            projection=None if first.projection is None else len(first.projection),
            bidirectional=len(stack[0]) == 2,
            merge=merge,
            peepholes=first.peepholes is not None,
            bias=first.bias is not None,
            recurrent_bias=first.recurrent_bias is not None,
            layer_norm=first.norm_scales is not None,
        )
        spec.check(stack, name)
        return spec

    @property
    def directions(self) -> int:
        """The number of directions in a layer: 1 or 2."""
        return 2 if self.bidirectional else 1

    @property
    def cells(self) -> int:
        """The number of directions in all layers, and so of rows in the stack's state."""
        return self.layers * self.directions

    @property
    def state_features(self) -> int:
        """The width of `h`, which is one direction's output."""
        return self.projection or self.hidden_features

    @property
    def out_features(self) -> int:
        """The width of a layer's output, after its directions are merged."""
        return self.state_features * (self.directions if self.merge == "concat" else 1)

    @property
    def parameter_count(self) -> int:
        """The number of values in all the stack's weights."""
        shapes = (shape for layer in range(self.layers) for shape in self.shapes(layer).values())
        return self.directions * sum(map(math.prod, shapes))

    def shapes(self, layer: int) -> Shapes:
        """Lists the weights that one direction of a layer has.

        Args:
            layer: The layer's index, from 0.

        Returns:
            Each weight's shape, under the name of its field of `LSTMWeights`.
        """
        hidden, gates = self.hidden_features, 4 * self.hidden_features
        candidates = {
            "input_kernel": (True, (gates, self.out_features if layer else self.in_features)),
            "recurrent_kernel": (True, (gates, self.state_features)),
            "bias": (self.bias, (gates,)),
            "recurrent_bias": (self.recurrent_bias, (gates,)),
            "peepholes": (self.peepholes, (3, hidden)),
            "projection": (self.projection, (self.state_features, hidden)),
            "norm_scales": (self.layer_norm, (5, hidden)),
            "norm_offset": (self.layer_norm and self.bias, (hidden,)),
        }
        return {name: shape for name, (present, shape) in candidates.items() if present}

    def check(self, stack: LSTMStack, name: str) -> None:
        """Checks that each weight of a stack has the shape that this spec gives it.

        Args:
            stack: Weights by layer, then by direction.
            name: What an error calls `stack`.

        Raises:
            ValueError: One has not. The message names the first.
        """
        for layer, directions in enumerate(stack):
            expected = self.shapes(layer)
            for direction, weights in enumerate(directions):
                for field, weight in zip(weights._fields, weights, strict=True):
                    shape = None if weight is None else weight.shape
                    if shape != expected.get(field):
                        where = name if self.cells == 1 else f"{name}[{layer}][{direction}]"
                        found = "is None" if shape is None else f"has shape {shape}"
                        raise ValueError(
                            f"{where}.{field} {found}, expected {expected.get(field)}."
                        )


@partial(jax.jit, static_argnames=("spec", "scale", "dtype"))
def init_lstm(
    key: PRNGKeyArray, spec: LSTMSpec, *, scale: float | None = None, dtype: DTypeLike = jnp.float32
) -> LSTMStack:
    """Draws random weights for a stack of LSTM layers.

    Args:
        key: Seeds the weights.
        spec: The stack's sizes and features.
        scale: Weights are uniform in `[-scale, scale]`, but layer norm starts as the identity. The
            default is PyTorch's, `hidden_features ** -0.5`. The 2015 Kaldi BLSTM's is 0.02.
        dtype: The weights' type.

    Returns:
        A list for each layer, with an `LSTMWeights` for each direction, the forward one first.
    """
    bound = 1 / math.sqrt(spec.hidden_features) if scale is None else scale
    check_range("The initial scale", bound, 0)
    keys = iter(jax.random.split(key, spec.cells))

    def draw(shapes: Shapes) -> LSTMWeights:
        sizes = [math.prod(shape) for shape in shapes.values()]
        values = jax.random.uniform(next(keys), (sum(sizes),), dtype, -bound, bound)
        parts = jnp.split(values, list(accumulate(sizes[:-1])))
        weights = {
            name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)
        }
        for name, start in _FIXED_STARTS.items():
            if name in weights:
                weights[name] = jnp.full_like(weights[name], start)
        return LSTMWeights(**weights)

    return [
        [draw(spec.shapes(layer)) for _ in range(spec.directions)] for layer in range(spec.layers)
    ]


def blank_lstm(spec: LSTMSpec, dtype: DTypeLike) -> LSTMStack:
    """What `init_lstm` gives at a scale of 0, with nothing to compile."""

    def cell(layer: int) -> LSTMWeights:
        shapes = spec.shapes(layer).items()
        return LSTMWeights(**{n: filled(s, _FIXED_STARTS.get(n, 0), dtype) for n, s in shapes})

    return [[cell(layer) for _ in range(spec.directions)] for layer in range(spec.layers)]


def _check_nesting(stack: LSTMStack, name: str) -> None:
    def is_layer(layer: object) -> bool:
        return (
            isinstance(layer, Sequence)
            and len(layer) in (1, 2)
            and len(layer) == len(stack[0])
            and all(isinstance(weights, LSTMWeights) for weights in layer)
        )

    if not isinstance(stack, Sequence) or not stack or not all(map(is_layer, stack)):
        raise ValueError(
            f"{name} must be a list of layers, each [forward] or each [forward, backward], "
            "of LSTMWeights."
        )
