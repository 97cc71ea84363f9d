"""What a node computes. An op is immutable, and names any component that it uses."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.checks import check_size
from nnkit.functional.intercept import Mask, sum_dtype
from nnkit.functional.windows import MAX_SHIFT, Window
from nnkit.graph.user_code import call_on_frames, call_on_sequences, traced_width
from nnkit.layers import GMMLogLikelihood
from nnkit.layers.component import Place, masked
from nnkit.layers.dropout import RandomComponent
from nnkit.layers.structure import overrides
from nnkit.layers.windows import WindowComponent

Widths = Sequence[Any]
"""The width of each input, or `None` where it is not known yet."""


class Site(NamedTuple):
    """Where an op runs: on `[batch, time, features]`, or on a loop step's `[features, batch]`.

    Attributes:
        axis: That of the features.
        mask: The frames that count. Like `defined` and `place`, it lacks that axis.
        defined: For each input that is not required, where it is defined.
    """

    axis: int = -1
    mask: Mask = None
    defined: Sequence[Mask] = ()
    place: Any = None
    component: Any = None
    key: PRNGKeyArray | None = None

    def where(self, condition: Any, if_true: Array, if_false: Array | float) -> Array:
        if condition is None:
            return if_true
        return jnp.where(jnp.expand_dims(condition, self.axis), if_true, if_false)

    def flip(self, array: Array) -> Array:
        """Moves the features to the last axis, or back."""
        return array if self.axis == -1 else array.T


@dataclass(frozen=True)
class Op:
    """By default a map of one input, frame by frame, that keeps its width.

    Attributes:
        arity: The fewest and the most inputs.
        timeless: The value is the same vector at all times, and reads no input.
        only_moves: It does no arithmetic, so is cheap to repeat.
    """

    arity: ClassVar[tuple[int, float]] = (1, 1)
    timeless: ClassVar[bool] = False
    only_moves: ClassVar[bool] = False
    # Not annotated, so that only `Input` has it as a field.
    per_sequence = False

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.type in (int, float):
                name = f"{type(self).__name__}'s {each.name}"
                number = _checked_number(name, each, getattr(self, each.name))
                object.__setattr__(self, each.name, number)

    @property
    def arguments(self) -> dict[str, Any]:
        """Its fields, but for those that the builder takes from its component."""
        return {f.name: getattr(self, f.name) for f in fields(self) if "derived" not in f.metadata}

    @property
    def takes_frames(self) -> bool:
        """Whether it is an input of frames, and not of one vector for each sequence."""
        return isinstance(self, Input) and not self.per_sequence

    def read(self, index: int) -> Window:
        return Window()

    def width(self, inputs: Widths, component: Any) -> int | None:
        """The output's width, or `None` if it needs one that is unknown. Raises on a mismatch."""
        return inputs[0]

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return inputs[0]


@dataclass(frozen=True)
class Identity(Op):
    """Another name for its input."""


@dataclass(frozen=True)
class Input(Op):
    """Frames that the caller gives or, if `per_sequence`, one vector for each sequence."""

    arity = (0, 0)
    features: int
    per_sequence: bool = False

    def width(self, inputs: Widths, component: Any) -> int:
        return self.features


@dataclass(frozen=True)
class Constant(Op):
    """`features` copies of a number."""

    arity, timeless = (0, 0), True
    value: float
    features: int = 1

    def width(self, inputs: Widths, component: Any) -> int:
        return self.features

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return jnp.full(self.features, self.value)


@dataclass(frozen=True)
class ComponentOp(Op):
    """Applies a component.

    Attributes:
        pools_padding: In training mode, the user's module counts padding in its statistics.
    """

    component: str
    pools_padding: bool = field(default=False, kw_only=True, metadata={"derived": True})


@dataclass(frozen=True)
class Parameter(ComponentOp):
    """A `layers.Vector`, trained or not."""

    arity, timeless = (0, 0), True

    def width(self, inputs: Widths, component: Any) -> int:
        return component.features

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return site.component()


@dataclass(frozen=True)
class Precomputed(Parameter):
    """A statistic of its input over a data set, which `Network.precompute` makes `ready`."""

    arity = (1, 1)
    ready: bool = False

    def width(self, inputs: Widths, component: Any) -> int:
        _check_takes(component.features, inputs[0])
        return component.features


@dataclass(frozen=True)
class Mean(Precomputed):
    pass


@dataclass(frozen=True)
class InverseDeviation(Precomputed):
    pass


@dataclass(frozen=True)
class Layer(ComponentOp):
    """An nnkit component. A GMM may take its three parameters as more inputs."""

    arity = (1, 4)

    def width(self, inputs: Widths, component: Any) -> int:
        expected = [component.in_features]
        if isinstance(component, GMMLogLikelihood) and len(inputs) > 1:
            expected += [getattr(component, name).size for name in _GMM_PARAMETERS]
        if len(inputs) != len(expected):
            raise ValueError(f"has {len(inputs)} inputs, expected {len(expected)}; append them.")
        for takes, gets in zip(expected, inputs, strict=True):
            _check_takes(takes, gets)
        return component.out_features

    def apply(self, inputs: list[Array], site: Site) -> Array:
        layer, (x, *others) = site.component, inputs
        place: Place = site.place
        if site.axis == 0 and not others and not isinstance(layer, RandomComponent):
            return layer.on_columns(x, site.mask, place)
        options: dict[str, Any] = dict(zip(_GMM_PARAMETERS, map(site.flip, others), strict=False))
        if isinstance(layer, RandomComponent):
            options["key"] = site.key
        if layer.placed:
            options["place"] = place
        return site.flip(layer(site.flip(x), site.mask, **options))


_GMM_PARAMETERS = "prior_logits", "means", "log_stddevs"


@dataclass(frozen=True)
class Windowed(ComponentOp):
    """An nnkit component that reads several frames. The builder copies its `window`."""

    window: Window = field(default=Window((0, 1)), metadata={"derived": True})

    def read(self, index: int) -> Window:
        return self.window

    def width(self, inputs: Widths, component: Any) -> int:
        if overrides(component, WindowComponent, "forward", "__call__"):
            raise ValueError(
                f"is a {type(component).__name__} with its own forward or __call__, which a "
                "network does not run. Override on_frames instead."
            )
        _check_takes(component.in_features, inputs[0])
        return component.out_features

    def apply(self, inputs: list[Any], site: Site) -> Array:
        """Its one input is a `Frames`."""
        return masked(site.component.on_frames(inputs[0], site.mask), site.mask)


@dataclass(frozen=True)
class Custom(ComponentOp):
    """A user's module or function of frames."""

    arity = (1, math.inf)
    out_features: int | None = None

    def width(self, inputs: Widths, component: Any) -> int | None:
        if None in inputs:
            return self.out_features or getattr(component, "out_features", None)
        site = Site(mask=jnp.ones((2, 3), bool))
        return traced_width(
            lambda module, *xs: self.apply(list(xs), site._replace(component=module)),
            component,
            inputs,
            self.out_features,
        )

    def apply(self, inputs: list[Array], site: Site) -> Array:
        y = call_on_frames(site.component, [*map(site.flip, inputs)], site.mask)
        rows = site.flip(inputs[0]).shape[:-1]
        if not isinstance(y, jax.Array) or y.shape[:-1] != rows:
            found = f"shape {y.shape}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            raise ValueError(f"it gives {found}, expected an array of shape {(*rows, 'features')}.")
        return site.flip(masked(y, site.mask))


@dataclass(frozen=True)
class Recurrent(ComponentOp):
    """An `nnkit.LSTM`, or a user's `module(x, lengths)`, over every `stride`th frame.

    It sees whole sequences and nothing outside them, where it is zero.

    Attributes:
        causal: It is a forward-only LSTM, whose state can be carried.
        by_name: The module was found to mix frames, so it gets only the arguments that it names.
    """

    stride: int = 1
    causal: bool = False
    by_name: bool = False

    def read(self, index: int) -> Window:
        return Window(required=None, inside=True)

    def width(self, inputs: Widths, component: Any) -> int | None:
        if spec := getattr(component, "spec", None):
            _check_takes(spec.in_features, inputs[0])
            return spec.out_features
        if inputs[0] is None:
            return getattr(component, "out_features", None)

        def call(module: Any, x: Array) -> Array:
            return call_on_sequences(module, x, jnp.array([3, 2]), self.by_name)

        return traced_width(call, component, inputs, None)


@dataclass(frozen=True)
class Elementwise(Op):
    """Combines inputs of one width. An input of width 1 stands for a whole row."""

    arity = (1, math.inf)

    def width(self, inputs: Widths, component: Any) -> int | None:
        wide = set(inputs) - {None, 1}
        if len(wide) > 1:
            raise ValueError("needs inputs of the same width.")
        return wide.pop() if wide else None if None in inputs else 1


@dataclass(frozen=True)
class Sum(Elementwise):
    def apply(self, inputs: list[Array], site: Site) -> Array:
        return functools.reduce(operator.add, inputs)


@dataclass(frozen=True)
class Product(Elementwise):
    def apply(self, inputs: list[Array], site: Site) -> Array:
        return functools.reduce(operator.mul, inputs)


@dataclass(frozen=True)
class Scale(Op):
    factor: float

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return self.factor * inputs[0]


@dataclass(frozen=True)
class Append(Op):
    arity = (1, math.inf)

    def width(self, inputs: Widths, component: Any) -> int | None:
        return None if None in inputs else sum(inputs)

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return jnp.concatenate(inputs, site.axis)


@dataclass(frozen=True)
class Slice(Op):
    """Features `start` up to `stop`, counted as in Python."""

    only_moves = True
    start: int = 0
    stop: int | None = None

    def width(self, inputs: Widths, component: Any) -> int | None:
        (whole,), stop = inputs, self.stop
        if whole is None:
            return None if stop is None or (stop < 0) != (self.start < 0) else stop - self.start
        width = len(range(whole)[self.start : stop])
        if not width or max(abs(self.start), abs(stop or 0)) > whole:
            raise ValueError(f"cannot take features {self.start}:{'' if stop is None else stop}.")
        return width

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return lax.slice_in_dim(inputs[0], self.start, self.stop, axis=site.axis)


@dataclass(frozen=True)
class Delay(Op):
    """CNTK's past and future values: frame `t + shift`, or `fill` outside the sequence."""

    shift: int
    fill: float = 0.0
    out_features: int | None = None

    def read(self, index: int) -> Window:
        return Window((self.shift,), None, inside=True)

    def width(self, inputs: Widths, component: Any) -> int | None:
        _check_takes(self.out_features, inputs[0])
        return self.out_features or inputs[0]

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return site.where(site.defined[0], inputs[0], self.fill)


def past(delay: int = 1, fill: float = 0.0, out_features: int | None = None) -> Delay:
    check_size("delay", delay)
    return Delay(-delay, fill, out_features)


def future(delay: int = 1, fill: float = 0.0, out_features: int | None = None) -> Delay:
    check_size("delay", delay)
    return Delay(delay, fill, out_features)


@dataclass(frozen=True)
class Offset(Op):
    """Kaldi's: frame `t + shift`. The network's inputs repeat their edge frames to provide it."""

    only_moves = True
    shift: int

    def read(self, index: int) -> Window:
        return Window.whole([self.shift])


@dataclass(frozen=True)
class IfDefined(Op):
    """Its input where that can be computed without more padding, and zero elsewhere."""

    def read(self, index: int) -> Window:
        return Window(required=None)

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return site.where(site.defined[0], inputs[0], 0.0)


@dataclass(frozen=True)
class Choice(Op):
    """Takes each frame from one of its inputs."""

    arity = (1, math.inf)

    def width(self, inputs: Widths, component: Any) -> int | None:
        known = set(inputs) - {None}
        if len(known) > 1:
            raise ValueError("needs inputs of the same width.")
        return known.pop() if known else None


@dataclass(frozen=True)
class Failover(Choice):
    """Its first input where that can be computed, and its second elsewhere."""

    arity = (2, 2)

    def read(self, index: int) -> Window:
        return Window(required=None)

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return site.where(site.defined[0], *inputs)


@dataclass(frozen=True)
class Switch(Choice):
    """Input number `t % len(inputs)`."""

    def apply(self, inputs: list[Array], site: Site) -> Array:
        result = inputs[0]
        for index, each in enumerate(inputs[1:], start=1):
            result = site.where(site.place.times % len(inputs) == index, each, result)
        return result


@dataclass(frozen=True)
class Round(Op):
    """The frame at `t` rounded down to a multiple of `period`."""

    period: int

    def read(self, index: int) -> Window:
        return Window(period=self.period)


@dataclass(frozen=True)
class At(Op):
    """The frame at one `time`, at all times; zero for a sequence that has no such frame."""

    time: int = 0

    def read(self, index: int) -> Window:
        return Window((self.time,), None, fixed=True)


@dataclass(frozen=True)
class Criterion(Op):
    """A loss for each frame, from labels and a prediction."""

    arity = (2, 2)

    def width(self, inputs: Widths, component: Any) -> int:
        if None not in inputs and inputs[0] != inputs[1]:
            raise ValueError("needs labels and a prediction of the same width.")
        return 1

    def apply(self, inputs: list[Array], site: Site) -> Array:
        dtype = sum_dtype(jnp.result_type(*inputs))
        labels, prediction = (masked(site.flip(x).astype(dtype), site.mask) for x in inputs)
        return site.flip(self.loss(labels, prediction)[..., None])

    def loss(self, labels: Array, prediction: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class CrossEntropy(Criterion):
    """With a softmax, so the prediction is logits or log-probabilities."""

    def loss(self, labels: Array, prediction: Array) -> Array:
        log_probs = jax.nn.log_softmax(prediction)
        impossible = (labels == 0) & jnp.isneginf(log_probs)
        return -(labels * jnp.where(impossible, 0, log_probs)).sum(axis=-1)


@dataclass(frozen=True)
class SquaredError(Criterion):
    def loss(self, labels: Array, prediction: Array) -> Array:
        return jnp.square(labels - prediction).sum(axis=-1)


@dataclass(frozen=True)
class ClassificationError(Criterion):
    """1 where the largest prediction is not at the largest label, or either has a NaN."""

    def loss(self, labels: Array, prediction: Array) -> Array:
        wrong = labels.argmax(axis=-1) != prediction.argmax(axis=-1)
        return (wrong | jnp.isnan(labels + prediction).any(axis=-1)).astype(labels.dtype)


def _checked_number(name: str, field: Field, value: Any) -> Any:
    """As a plain number, so that equal ops hash and save alike."""
    whole = field.type is int
    fits = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not fits or math.isnan(value):
        raise ValueError(f"{name} is {value!r}, expected {'an integer' if whole else 'a number'}.")
    number: Any = int(cast(int, value)) if whole else float(value)
    if field.name in ("features", "period", "stride"):
        check_size(name, number)
    if field.name in ("shift", "period", "stride", "time") and abs(number) > MAX_SHIFT:
        raise ValueError(f"{name} is {value}, expected at most {MAX_SHIFT} frames.")
    return number


def _check_takes(takes: int | None, gets: int | None) -> None:
    if None not in (takes, gets) and takes != gets:
        raise ValueError(f"takes {takes} features.")


OPS: dict[str, type[Op]] = {
    op.__name__: op
    for op in (
        *(Input, Constant, Parameter, Mean, InverseDeviation, Layer, Windowed, Custom, Recurrent),
        *(Identity, Sum, Product, Scale, Append, Slice, Delay),
        *(Offset, IfDefined, Failover, Switch, Round, At),
        *(CrossEntropy, SquaredError, ClassificationError),
    )
}
