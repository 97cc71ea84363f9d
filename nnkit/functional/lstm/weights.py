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
    """The sizes and features that fix which weights a stack has. See `nnkit.LSTM` for each."""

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
        """Reads the spec off the first cell of `stack`, and checks every cell against it."""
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
        return 2 if self.bidirectional else 1

    @property
    def cells(self) -> int:
        return self.layers * self.directions

    @property
    def state_features(self) -> int:
        """The width of `h`, which is one direction's output."""
        return self.projection or self.hidden_features

    @property
    def out_features(self) -> int:
        return self.state_features * (self.directions if self.merge == "concat" else 1)

    @property
    def parameter_count(self) -> int:
        shapes = (shape for layer in range(self.layers) for shape in self.shapes(layer).values())
        return self.directions * sum(map(math.prod, shapes))

    def shapes(self, layer: int) -> Shapes:
        """The shape of each weight that a direction of `layer` has."""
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
        """Raises a `ValueError` that names the first weight whose shape is not this spec's."""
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
    """Draws a stack's weights uniformly from `[-scale, scale]`; layer norm starts as the identity.

    Args:
        key: Seeds the weights.
        spec: The stack's sizes and features.
        scale: By default PyTorch's `hidden_features ** -0.5`. The 2015 Kaldi BLSTM's is 0.02.
        dtype: The weights' type.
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
