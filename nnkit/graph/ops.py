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
from nnkit.functional.rows import Mask, sum_dtype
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
    """What an op is given besides its inputs, when it is applied.

    Attributes:
        axis: That of the features: -1 on `[batch, time, features]`, and 0 on a loop step's
            `[features, batch]`.
        mask: The frames that count, or `None` for all. Like `defined` and `place`, it lacks the
            feature axis.
        defined: For each input that is not required, where it is defined.
        place: Each frame's time and row.
        component: The module that the op names, if any.
        key: For this node's random draws, if the call makes any.
    """

    axis: int = -1
    mask: Mask = None
    defined: Sequence[Mask] = ()
    place: Any = None
    component: Any = None
    key: PRNGKeyArray | None = None

    def where(self, condition: Any, if_true: Array, if_false: Array | float) -> Array:
        """Chooses between two values, frame by frame.

        Args:
            condition: A mask of frames, or `None` for all.
            if_true: The frames where it holds.
            if_false: The frames, or the number, elsewhere.

        Returns:
            The chosen frames.
        """
        if condition is None:
            return if_true
        return jnp.where(jnp.expand_dims(condition, self.axis), if_true, if_false)

    def flip(self, array: Array) -> Array:
        """Moves the features to the last axis, or back.

        Args:
            array: Frames with their features on `axis`, or last.

        Returns:
            The array, transposed if this is a loop's step.
        """
        return array if self.axis == -1 else array.T


@dataclass(frozen=True)
class Op:
    """The base of all ops: by default a map of one input, frame by frame, that keeps its width.

    Attributes:
        arity: The fewest and the most inputs.
        timeless: The value is the same vector at all times, and reads no input.
        only_moves: It does no arithmetic, so is cheap to repeat.
        per_sequence: It is an input with one vector for each sequence, such as an i-vector.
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
        """Says which frames of an input each output frame reads.

        Args:
            index: The input's position among the node's inputs.

        Returns:
            The window of frames. Context, subsampling and streaming all follow from it.
        """
        return Window()

    def width(self, inputs: Widths, component: Any) -> int | None:
        """Infers the width of the output.

        Args:
            inputs: The width of each input, or `None` where it is not known yet.
            component: The module that the op names, if any.

        Returns:
            The width, or `None` if it needs one that is not known yet.

        Raises:
            ValueError: The widths do not suit the op.
        """
        return inputs[0]

    def apply(self, inputs: list[Array], site: Site) -> Array:
        """Computes the node's frames.

        Args:
            inputs: Each input's frames, already moved in time as `read` says.
            site: Their layout and mask, and the node's component and key.

        Returns:
            The frames, laid out as the inputs are. A timeless op gives one vector.
        """
        return inputs[0]


@dataclass(frozen=True)
class Identity(Op):
    """Gives its input another name."""


@dataclass(frozen=True)
class Input(Op):
    """Takes an array from the caller.

    Attributes:
        features: Its width, or the number of classes if it is given as integer ids.
        per_sequence: It has one vector for each sequence, like an i-vector, and not frames.
    """

    arity = (0, 0)
    features: int
    per_sequence: bool = False

    def width(self, inputs: Widths, component: Any) -> int:
        return self.features


@dataclass(frozen=True)
class Constant(Op):
    """Gives the same number in every feature, at all times.

    Attributes:
        value: The number.
        features: The width.
    """

    arity, timeless = (0, 0), True
    value: float
    features: int = 1

    def width(self, inputs: Widths, component: Any) -> int:
        return self.features

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return jnp.full(self.features, self.value)


@dataclass(frozen=True)
class ComponentOp(Op):
    """The base of the ops that apply a component.

    Attributes:
        component: The component's name in the network.
        pools_padding: In training mode, the user's module counts padding in its statistics. The
            builder finds this out.
    """

    component: str
    pools_padding: bool = field(default=False, kw_only=True, metadata={"derived": True})


@dataclass(frozen=True)
class Parameter(ComponentOp):
    """Gives the values of a `layers.Vector`, trained or not, at all times."""

    arity, timeless = (0, 0), True

    def width(self, inputs: Widths, component: Any) -> int:
        return component.features

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return site.component()


@dataclass(frozen=True)
class Precomputed(Parameter):
    """The base of the ops that give a statistic of their input over a data set.

    Attributes:
        ready: `Network.precompute` has set it. Until then the node cannot run.
    """

    arity = (1, 1)
    ready: bool = False

    def width(self, inputs: Widths, component: Any) -> int:
        _check_takes(component.features, inputs[0])
        return component.features


@dataclass(frozen=True)
class Mean(Precomputed):
    """Gives the mean of its input over a data set."""


@dataclass(frozen=True)
class InverseDeviation(Precomputed):
    """Gives one over the standard deviation of its input over a data set."""


@dataclass(frozen=True)
class Layer(ComponentOp):
    """Applies an nnkit component to each frame. A GMM may take its parameters as more inputs."""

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
    """Applies an nnkit component that reads several frames, such as a `Tdnn`.

    Attributes:
        window: The frames that it reads. The builder copies this from the component.
    """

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
        # Its one input is a `Frames`.
        return masked(site.component.on_frames(inputs[0], site.mask), site.mask)


@dataclass(frozen=True)
class Custom(ComponentOp):
    """Applies a user's module or function to each frame.

    Attributes:
        out_features: Its width, for a loop in which that cannot be inferred.
    """

    arity = (1, math.inf)
    out_features: int | None = None

    def width(self, inputs: Widths, component: Any) -> int | None:
        if None in inputs:
            return self.out_features or getattr(component, "out_features", None)

        def call(module: Any, *xs: Array) -> Array:
            return self.apply(list(xs), Site(mask=jnp.ones((2, 3), bool), component=module))

        return traced_width(call, component, inputs, self.out_features)

    def apply(self, inputs: list[Array], site: Site) -> Array:
        y = call_on_frames(site.component, [*map(site.flip, inputs)], site.mask)
        rows = site.flip(inputs[0]).shape[:-1]
        if not isinstance(y, jax.Array) or y.shape[:-1] != rows:
            found = f"shape {y.shape}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            raise ValueError(f"it gives {found}, expected an array of shape {(*rows, 'features')}.")
        return site.flip(masked(y, site.mask))


@dataclass(frozen=True)
class Recurrent(ComponentOp):
    """Applies an `nnkit.LSTM`, or a user's `module(x, lengths)`, to whole sequences.

    It sees nothing outside a sequence, and is zero there.

    Attributes:
        stride: Frames this far apart form the sequences that the module sees.
        causal: It is a forward-only LSTM, whose state can be carried. The builder sets this.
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
    """The base of the ops that combine inputs of one width. A width of 1 stands for a whole row."""

    arity = (1, math.inf)

    def width(self, inputs: Widths, component: Any) -> int | None:
        wide = set(inputs) - {None, 1}
        if len(wide) > 1:
            raise ValueError("needs inputs of the same width.")
        return wide.pop() if wide else None if None in inputs else 1


@dataclass(frozen=True)
class Sum(Elementwise):
    """Adds up its inputs, element by element."""

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return functools.reduce(operator.add, inputs)


@dataclass(frozen=True)
class Product(Elementwise):
    """Multiplies its inputs, element by element."""

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return functools.reduce(operator.mul, inputs)


@dataclass(frozen=True)
class Scale(Op):
    """Multiplies its input by a fixed number.

    Attributes:
        factor: The number.
    """

    factor: float

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return self.factor * inputs[0]


@dataclass(frozen=True)
class Append(Op):
    """Joins the features of its inputs, frame by frame."""

    arity = (1, math.inf)

    def width(self, inputs: Widths, component: Any) -> int | None:
        return None if None in inputs else sum(inputs)

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return jnp.concatenate(inputs, site.axis)


@dataclass(frozen=True)
class Slice(Op):
    """Takes a range of its input's features, counted as in Python.

    Attributes:
        start: The first feature.
        stop: One past the last, or `None` for the end.
    """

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
    """Gives CNTK's past or future value, which sees only the sequence's own frames.

    Attributes:
        shift: At time `t` it gives frame `t + shift`.
        fill: The value of every feature where that frame is outside the sequence.
        out_features: The input's width, for a loop in which it cannot be inferred.
    """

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
    """Makes the op of CNTK's past value.

    Args:
        delay: How many frames earlier it reads, at least 1.
        fill: The value of every feature outside the sequence.
        out_features: The input's width, for a loop in which it cannot be inferred.

    Returns:
        The op.
    """
    check_size("delay", delay)
    return Delay(-delay, fill, out_features)


def future(delay: int = 1, fill: float = 0.0, out_features: int | None = None) -> Delay:
    """Makes the op of CNTK's future value.

    Args:
        delay: How many frames later it reads, at least 1.
        fill: The value of every feature outside the sequence.
        out_features: The input's width, for a loop in which it cannot be inferred.

    Returns:
        The op.
    """
    check_size("delay", delay)
    return Delay(delay, fill, out_features)


@dataclass(frozen=True)
class Offset(Op):
    """Gives Kaldi's `Offset`, for which the network's inputs repeat their edge frames.

    Attributes:
        shift: At time `t` it gives frame `t + shift`.
    """

    only_moves = True
    shift: int

    def read(self, index: int) -> Window:
        return Window.whole([self.shift])


@dataclass(frozen=True)
class IfDefined(Op):
    """Gives its input where that can be computed without more padding, and zero elsewhere."""

    def read(self, index: int) -> Window:
        return Window(required=None)

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return site.where(site.defined[0], inputs[0], 0.0)


@dataclass(frozen=True)
class Choice(Op):
    """The base of the ops that take each frame from one of their inputs."""

    arity = (1, math.inf)

    def width(self, inputs: Widths, component: Any) -> int | None:
        known = set(inputs) - {None}
        if len(known) > 1:
            raise ValueError("needs inputs of the same width.")
        return known.pop() if known else None


@dataclass(frozen=True)
class Failover(Choice):
    """Gives its first input where that can be computed, and its second elsewhere."""

    arity = (2, 2)

    def read(self, index: int) -> Window:
        return Window(required=None)

    def apply(self, inputs: list[Array], site: Site) -> Array:
        return site.where(site.defined[0], *inputs)


@dataclass(frozen=True)
class Switch(Choice):
    """Gives input number `t % len(inputs)` at time `t`."""

    def apply(self, inputs: list[Array], site: Site) -> Array:
        result = inputs[0]
        for index, each in enumerate(inputs[1:], start=1):
            result = site.where(site.place.times % len(inputs) == index, each, result)
        return result


@dataclass(frozen=True)
class Round(Op):
    """Gives the frame whose time is `t` rounded down, as Kaldi's `Round` does.

    Attributes:
        period: Times are rounded to a multiple of this many frames.
    """

    period: int

    def read(self, index: int) -> Window:
        return Window(period=self.period)


@dataclass(frozen=True)
class At(Op):
    """Gives one frame at all times, or zero for a sequence that has no such frame.

    Attributes:
        time: The frame's time, from the start of the sequence.
    """

    time: int = 0

    def read(self, index: int) -> Window:
        return Window((self.time,), None, fixed=True)


@dataclass(frozen=True)
class Criterion(Op):
    """The base of the ops that give a loss for each frame, from labels and a prediction."""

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
        """Computes each frame's loss.

        Args:
            labels: `[..., features]`, at least float32, and zero on padding.
            prediction: Of the same shape and type.

        Returns:
            The losses, without the feature axis.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class CrossEntropy(Criterion):
    """Gives the cross-entropy after a softmax, so the prediction is logits or log-probabilities."""

    def loss(self, labels: Array, prediction: Array) -> Array:
        log_probs = jax.nn.log_softmax(prediction)
        impossible = (labels == 0) & jnp.isneginf(log_probs)
        return -(labels * jnp.where(impossible, 0, log_probs)).sum(axis=-1)


@dataclass(frozen=True)
class SquaredError(Criterion):
    """Gives the sum of squared differences between the labels and the prediction."""

    def loss(self, labels: Array, prediction: Array) -> Array:
        return jnp.square(labels - prediction).sum(axis=-1)


@dataclass(frozen=True)
class ClassificationError(Criterion):
    """Gives 1 where the largest prediction is not at the largest label, or either has a NaN."""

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
