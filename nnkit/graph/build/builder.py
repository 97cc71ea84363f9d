"""Wiring a network with Python expressions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict, Unpack

import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from nnkit.graph import ops
from nnkit.graph.build.draft import Draft, check_name
from nnkit.graph.network import Network
from nnkit.graph.topology import checked_tags
from nnkit.layers import Linear, Vector


class Labels(TypedDict, total=False):
    """What every node takes: a `name`, which is otherwise made up, and `tags`."""

    name: str | None
    tags: str | Iterable[str]


@dataclass(frozen=True, eq=False)
class Ref:
    """A node, to use in expressions: `+`, `-`, `*`, `/` by a number, and slices of features."""

    builder: "Builder"
    name: str
    # So that NumPy leaves `array * node` to this class.
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"Ref({self.builder.name_of(self)!r})"

    def __str__(self) -> str:
        return self.builder.name_of(self)

    def __add__(self, other: "Operand") -> "Ref":
        return self.builder.sum(self, other)

    def __mul__(self, other: "Operand") -> "Ref":
        if isinstance(other, Real):
            return self.builder.scale(self, float(other))
        return self.builder.product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Ref":
        return self * -1

    def __sub__(self, other: "Operand") -> "Ref":
        return self + -Ref(self.builder, self.builder.name_of(other))

    def __rsub__(self, other: "Operand") -> "Ref":
        return -self + other

    def __truediv__(self, divisor: float) -> "Ref":
        if not isinstance(divisor, Real):
            raise TypeError("A node divides only by a number; use layer(jnp.divide, a, b).")
        return self * (1 / divisor)

    def __getitem__(self, features: slice) -> "Ref":
        if not isinstance(features, slice) or features.step not in (None, 1):
            raise TypeError(f"A node takes a slice of features, such as [0:8], not {features!r}.")
        return self.builder.slice(self, features.start or 0, features.stop)


Operand = Ref | str | float | ArrayLike
"""A node, its name even if it is defined later, or a constant."""


@dataclass(frozen=True, eq=False)
class Shared:
    """A component that any number of nodes apply, as `shared(x)` or `shared @ x`."""

    builder: "Builder"
    name: str

    def __call__(self, *inputs: Operand, **options: Any) -> Ref:
        return self.builder.layer(self.name, *inputs, **options)

    __matmul__ = __call__


class Builder:
    """Collects nodes, in any order, and then `build`s a `Network`.

        g = nnkit.Builder(rngs=nnx.Rngs(0))
        x = g.input("input", 40)
        g["h"] = g.layer(Tanh, g.layer(Affine, g.append(x, g.past("h")), out_features=64))
        g.layer(Affine, "h", out_features=10, name="output", tags="output")
        net = g.build()

    Args:
        start: A network to add to. It is copied.
        rngs: For the weights of layers that the builder makes, and the network's random draws.
    """

    def __init__(self, start: Network | None = None, *, rngs: nnx.Rngs | None = None):
        self._start = start
        self.draft = Draft(rngs=rngs) if start is None else start.draft(rngs)
        self._renamed: dict[str, str] = {}
        self._unnamed: set[str] = set()
        self._count, self._built = 0, False

    def __getitem__(self, name: str) -> Ref:
        """The node of this name, which may be defined later."""
        return Ref(self, name)

    def __setitem__(self, name: str, value: Operand) -> None:
        """Names an expression, and any component that it made."""
        old, draft = self.name_of(value), self.draft
        if old not in self._unnamed:
            draft.add(name, ops.Identity(), [old])
            return
        node = draft.nodes[old]
        draft.add(name, node.op, node.inputs, node.tags)
        del draft.nodes[old]
        self._unnamed.remove(old)
        self._renamed[old] = name

    def build(
        self,
        *,
        subsampling: int | None = None,
        custom_vjp: bool | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Network:
        """Infers the widths and checks the graph. See `Network` for the options.

        Raises:
            ValueError: Names the nodes at fault.
        """
        draft = self.draft
        if self._built:
            draft.detach()
        draft.redirect(self._renamed)
        draft.rename_components(self._renamed)
        options = {"subsampling": subsampling, "custom_vjp": custom_vjp, "metadata": metadata}
        options = {name: value for name, value in options.items() if value is not None}
        self._built = True
        if self._start is not None:
            return self._start.finished(draft, **options)
        return Network(*draft.finish(), rngs=draft.rngs.dropout.fork(), **options)

    def add(self, op: ops.Op, *inputs: Operand, **labels: Unpack[Labels]) -> Ref:
        """A node with any op of `nnkit.graph.ops`."""
        return self._add(type(op).__name__, op, inputs, **labels)

    def tag(self, node: Operand, *tags: str) -> Ref:
        name, nodes = self.name_of(node), self.draft.nodes
        if name not in nodes:
            raise ValueError(f"There is no node {name!r} to tag yet.")
        nodes[name] = nodes[name]._replace(tags=nodes[name].tags | checked_tags(tags))
        return Ref(self, name)

    def input(self, name: str, features: int, *, per_sequence: bool = False) -> Ref:
        """A feature: frames or, like an i-vector, one vector `per_sequence`."""
        return self.add(ops.Input(features, per_sequence), name=name, tags="feature")

    def label(self, name: str, features: int, *, per_sequence: bool = False) -> Ref:
        return self.add(ops.Input(features, per_sequence), name=name, tags="label")

    def parameter(self, name: str, values: int | ArrayLike, **arguments: Any) -> Any:
        """A trained vector, from its size and `layers.Vector`'s arguments, or from its values.

        A matrix, `[out, in]`, gives a `Shared` component instead, for `matrix @ x`.
        """
        if np.ndim(values) == 2:
            layer = Linear.from_matrix(values, **{"natural_gradient": False, **arguments})
            return self.component(name, layer)
        if isinstance(values, tuple):
            raise ValueError(f"Parameter {name!r} is given {values}: pass a size, or an array.")
        if isinstance(values, Integral):
            return self.layer(Vector, name=name, features=int(values), **arguments)
        return self.layer(Vector.from_values(values, **arguments), name=name)

    def constant(self, values: ArrayLike, **labels: Unpack[Labels]) -> Ref:
        """A number, which has width 1, or a vector."""
        if np.ndim(values) == 0:
            return self.add(ops.Constant(float(np.asarray(values))), **labels)
        return self.layer(Vector.from_values(values, updatable=False), **labels)

    def component(self, name: str, what: Any, /, **arguments: Any) -> Shared:
        """Stores what `layer` takes under a name, to share it between nodes."""
        return Shared(self, self.draft.add_component(name, what, **arguments))

    def layer(
        self,
        what: Any,
        /,
        *inputs: Operand,
        name: str | None = None,
        tags: str | Iterable[str] = (),
        **arguments: Any,
    ) -> Ref:
        """Applies a layer, or a user's own module or function.

        Args:
            what: A module or function, which is shared if it has been used before; or a module's
                class, which is made from `arguments` and the width of its input. `build` tries
                a user's own, and gives it whole sequences if it mixes frames.
            inputs: An nnkit layer takes one. A user's own gets each as an argument.
            arguments: Also `sequence=True`, for a user's `module(x, lengths)`; `stride`, for that
                or an LSTM; and `out_features`, for a user's own in a loop that hides its width.
        """
        kind = what if isinstance(what, str) else getattr(what, "__name__", type(what).__name__)
        return self._add(kind, what, inputs, name, tags, **arguments)

    def sum(self, *inputs: Operand, **labels: Unpack[Labels]) -> Ref:
        return self.add(ops.Sum(), *inputs, **labels)

    def product(self, *inputs: Operand, **labels: Unpack[Labels]) -> Ref:
        """Element by element."""
        return self.add(ops.Product(), *inputs, **labels)

    def scale(self, x: Operand, factor: float, **labels: Unpack[Labels]) -> Ref:
        return self.add(ops.Scale(factor), x, **labels)

    def append(self, *inputs: Operand, **labels: Unpack[Labels]) -> Ref:
        return self.add(ops.Append(), *inputs, **labels)

    def slice(
        self, x: Operand, start: int = 0, stop: int | None = None, **labels: Unpack[Labels]
    ) -> Ref:
        return self.add(ops.Slice(start, stop), x, **labels)

    def past(
        self,
        x: Operand,
        delay: int = 1,
        fill: float = 0.0,
        *,
        out_features: int | None = None,
        **labels: Unpack[Labels],
    ) -> Ref:
        """The frame `delay` earlier, or `fill` before the sequence's start."""
        return self._add("past", ops.past(delay, fill, out_features), [x], **labels)

    def future(
        self,
        x: Operand,
        delay: int = 1,
        fill: float = 0.0,
        *,
        out_features: int | None = None,
        **labels: Unpack[Labels],
    ) -> Ref:
        """The frame `delay` later, or `fill` after the sequence's end."""
        return self._add("future", ops.future(delay, fill, out_features), [x], **labels)

    def offset(self, x: Operand, shift: int, **labels: Unpack[Labels]) -> Ref:
        """The frame `shift` later, computed from inputs whose edge frames are repeated."""
        return self.add(ops.Offset(shift), x, **labels)

    def if_defined(self, x: Operand, **labels: Unpack[Labels]) -> Ref:
        """`x` where it can be computed without more padding, and zero elsewhere."""
        return self.add(ops.IfDefined(), x, **labels)

    def mean(self, x: Operand, **labels: Unpack[Labels]) -> Ref:
        """Of `x` over a data set, once `Network.precompute` has seen it."""
        return self._precomputed(ops.Mean, x, labels)

    def inverse_deviation(self, x: Operand, **labels: Unpack[Labels]) -> Ref:
        return self._precomputed(ops.InverseDeviation, x, labels)

    def normalised(self, x: Operand, **labels: Unpack[Labels]) -> Ref:
        """`(x - mean(x)) * inverse_deviation(x)`."""
        x = Ref(self, self.name_of(x))
        return self.product(x - self.mean(x), self.inverse_deviation(x), **labels)

    def cross_entropy(self, targets: Operand, logits: Operand, **labels: Unpack[Labels]) -> Ref:
        return self.add(ops.CrossEntropy(), targets, logits, **labels)

    def squared_error(self, targets: Operand, x: Operand, **labels: Unpack[Labels]) -> Ref:
        return self.add(ops.SquaredError(), targets, x, **labels)

    def classification_error(self, targets: Operand, x: Operand, **labels: Unpack[Labels]) -> Ref:
        return self.add(ops.ClassificationError(), targets, x, **labels)

    def name_of(self, operand: Operand) -> str:
        if isinstance(operand, Ref) and operand.builder is not self:
            raise ValueError(f"Node {operand.name!r} is of another builder.")
        if isinstance(operand, Shared):
            raise ValueError(f"Component {operand.name!r} is not a node; apply it to one.")
        if not isinstance(operand, Ref | str):
            operand = self.constant(operand)
        name = operand if isinstance(operand, str) else operand.name
        return self._renamed.get(name, name)

    def _add(
        self,
        kind: str,
        what: Any,
        inputs: Iterable[Operand],
        /,
        name: str | None = None,
        tags: str | Iterable[str] = (),
        **arguments: Any,
    ) -> Ref:
        sources = [self.name_of(each) for each in inputs]
        if name is None:
            name = self._made_up(kind)
            self._unnamed.add(name)
        check_name(name)
        return Ref(
            self, self.draft.add(name, self.draft.op_for(name, what, **arguments), sources, tags)
        )

    def _made_up(self, kind: str) -> str:
        """The `#` keeps it apart from the names that a user gives later."""
        while True:
            self._count += 1
            if (name := f"{kind.strip('<>').lower()}#{self._count}") not in self.draft.nodes:
                return name

    def _precomputed(self, kind: type[ops.Precomputed], x: Operand, labels: Labels) -> Ref:
        return self._add(kind.__name__, kind, [x], **labels)
