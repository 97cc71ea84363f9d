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
from nnkit.graph.topology import Names
from nnkit.layers import Linear, Vector


class Naming(TypedDict, total=False):
    """What every node takes: a `name`, which is otherwise made up, and `tags`."""

    name: str | None
    tags: Names


@dataclass(frozen=True, eq=False)
class Ref:
    """A handle on a builder's node, to use in expressions.

    It takes `+`, `-`, `*`, `/` by a number, and slices of features such as `x[8:16]`. `str` gives
    the node's present name.

    Attributes:
        builder: The builder that has the node.
        name: The name that the node had when this was made.
    """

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
    """Collects nodes, in any order, and then builds a `Network` of them.

    A node's input is a `Ref`, a node's name even if that is defined later, or a constant.
    `g["h"] = expression` names a node, and `g["h"]` refers to it. A node with no `name` gets one
    made up. Its `tags` are any of `feature`, `label`, `criterion`, `evaluation` and `output`.

    Args:
        start: A network to add to. It is copied.
        rngs: For the weights of layers that the builder makes, and a new network's random
            draws. By default the seed is fixed.

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import nnkit
        >>> from nnkit.layers import Affine, Tanh
        >>> g = nnkit.Builder(rngs=nnx.Rngs(0))
        >>> x = g.input("input", 4)
        >>> g["h"] = g.layer(Tanh, g.layer(Affine, g.append(x, g.past("h")), out_features=8))
        >>> y = g.layer(Affine, "h", out_features=3, name="output", tags="output")
        >>> net = g.build()
        >>> net.width("h"), len(net.loops())
        (8, 1)
        >>> net(np.ones((2, 5, 4))).outputs["output"].shape
        (2, 5, 3)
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
        """Infers the widths, makes the layers that were given as classes, and checks the graph.

        An option that is `None` is that of `start`, or else `Network`'s default.

        Args:
            subsampling: The frame subsampling factor of a call that is not given one.
            custom_vjp: Whether loops use their fast backward pass, which has no `jax.jvp` or second
                derivatives.
            metadata: JSON values to save with the network.

        Returns:
            The network. It holds the very modules that were given; a second build gets copies.

        Raises:
            ValueError: The graph is faulty. The message names the nodes.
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

    def add(self, op: ops.Op, *inputs: Operand, **naming: Unpack[Naming]) -> Ref:
        """Adds a node with any op.

        Args:
            op: One of `nnkit.graph.ops`.
            *inputs: The nodes that it reads.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        return self._add(type(op).__name__, op, inputs, **naming)

    def tag(self, node: Operand, *tags: str) -> Ref:
        """Gives more tags to a node that has been added.

        Args:
            node: The node, or its name.
            *tags: The tags to add.

        Returns:
            The same node.
        """
        if (name := self.name_of(node)) not in self.draft.nodes:
            raise ValueError(f"There is no node {name!r} to tag yet.")
        self.draft.retag(name, tags)
        return Ref(self, name)

    def input(self, name: str, features: int, *, per_sequence: bool = False) -> Ref:
        """Adds an input that is tagged `feature`.

        Args:
            name: The name under which a call is given it.
            features: Its width, or the number of classes if it is given as integer ids.
            per_sequence: It has one vector for each sequence, like an i-vector, and not frames.

        Returns:
            The new node.
        """
        return self.add(ops.Input(features, per_sequence), name=name, tags="feature")

    def label(self, name: str, features: int, *, per_sequence: bool = False) -> Ref:
        """Adds an input that is tagged `label`.

        Args:
            name: The name under which a call is given it.
            features: Its width, or the number of classes if it is given as integer ids.
            per_sequence: It has one vector for each sequence, like an i-vector, and not frames.

        Returns:
            The new node.
        """
        return self.add(ops.Input(features, per_sequence), name=name, tags="label")

    def parameter(self, name: str, values: int | ArrayLike, **arguments: Any) -> Any:
        """Adds a trained vector, or stores a trained matrix.

        Args:
            name: The name of the vector's node, or of the matrix's component.
            values: A vector's size, its initial values, or those of an `[out, in]` matrix.
            **arguments: Those of `layers.Vector`, or for a matrix those of `layers.Linear`, whose
                natural gradient is off by default here.

        Returns:
            A vector's node. For a matrix, a shared component to apply as `matrix @ x`.
        """
        if np.ndim(values) == 2:
            layer = Linear.from_matrix(values, **{"natural_gradient": False, **arguments})
            return self.component(name, layer)
        if isinstance(values, tuple):
            raise ValueError(f"Parameter {name!r} is given {values}: pass a size, or an array.")
        if isinstance(values, Integral):
            return self.layer(Vector, name=name, features=int(values), **arguments)
        return self.layer(Vector.from_values(values, **arguments), name=name)

    def constant(self, values: ArrayLike, **naming: Unpack[Naming]) -> Ref:
        """Adds a value that is the same at all times, and is not trained.

        Args:
            values: A number, which has width 1, or a vector.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        if np.ndim(values) == 0:
            return self.add(ops.Constant(float(np.asarray(values))), **naming)
        return self.layer(Vector.from_values(values, updatable=False), **naming)

    def component(self, name: str, what: Any, /, **arguments: Any) -> Shared:
        """Stores a layer under a name, to share it between nodes.

        Args:
            name: The component's name.
            what: A module, a module's class or a function, as for `layer`.
            **arguments: A class's constructor arguments, but for its input width and `rngs`.

        Returns:
            A function that adds a node which applies it: `shared(x)` or `shared @ x`.
        """
        return Shared(self, self.draft.add_component(name, what, **arguments))

    def layer(
        self,
        what: Any,
        /,
        *inputs: Operand,
        name: str | None = None,
        tags: Names = (),
        **arguments: Any,
    ) -> Ref:
        """Adds a node that applies a layer, or a user's own module or function.

        Args:
            what: A module or function, which is shared if it has been used before; a stored
                component's name; or a module's class, which is made from `arguments` and the width
                of its input. `build` tries a user's own, and gives it whole sequences if it mixes
                frames.
            *inputs: The nodes that it reads. An nnkit layer takes one. A user's own gets each as an
                argument.
            name: The name of the node, and of a new component.
            tags: The node's tags.
            **arguments: A class's constructor arguments. Also `sequence=True`, for a user's
                `module(x, lengths)`; `stride`, for that or an LSTM; and `out_features`, for a
                user's own in a loop that hides its width.

        Returns:
            The new node.
        """
        kind = what if isinstance(what, str) else getattr(what, "__name__", type(what).__name__)
        return self._add(kind, what, inputs, name, tags, **arguments)

    def sum(self, *inputs: Operand, **naming: Unpack[Naming]) -> Ref:
        """Adds up nodes, element by element.

        Args:
            *inputs: Nodes of one width. One of width 1 stands for a whole row.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        return self.add(ops.Sum(), *inputs, **naming)

    def product(self, *inputs: Operand, **naming: Unpack[Naming]) -> Ref:
        """Multiplies nodes, element by element.

        Args:
            *inputs: Nodes of one width. One of width 1 stands for a whole row.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        return self.add(ops.Product(), *inputs, **naming)

    def scale(self, x: Operand, factor: float, **naming: Unpack[Naming]) -> Ref:
        """Multiplies a node by a fixed number.

        Args:
            x: The node.
            factor: The number.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        return self.add(ops.Scale(factor), x, **naming)

    def append(self, *inputs: Operand, **naming: Unpack[Naming]) -> Ref:
        """Joins the features of nodes, frame by frame.

        Args:
            *inputs: The nodes, in order.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node, whose width is the sum of theirs.
        """
        return self.add(ops.Append(), *inputs, **naming)

    def slice(
        self, x: Operand, start: int = 0, stop: int | None = None, **naming: Unpack[Naming]
    ) -> Ref:
        """Takes a range of a node's features, counted as in Python.

        Args:
            x: The node.
            start: The first feature.
            stop: One past the last; by default the end.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        return self.add(ops.Slice(start, stop), x, **naming)

    def past(
        self,
        x: Operand,
        delay: int = 1,
        fill: float = 0.0,
        *,
        out_features: int | None = None,
        **naming: Unpack[Naming],
    ) -> Ref:
        """Adds CNTK's past value: the frame `delay` earlier, or `fill` before the sequence.

        Args:
            x: The node to read, which may be defined later, to close a loop.
            delay: The distance in frames, at least 1.
            fill: The value of every feature where there is no such frame.
            out_features: The width of `x`, for a loop in which it cannot be inferred.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        return self._add("past", ops.past(delay, fill, out_features), [x], **naming)

    def future(
        self,
        x: Operand,
        delay: int = 1,
        fill: float = 0.0,
        *,
        out_features: int | None = None,
        **naming: Unpack[Naming],
    ) -> Ref:
        """Adds CNTK's future value: the frame `delay` later, or `fill` after the sequence.

        Args:
            x: The node to read, which may be defined later, to close a loop.
            delay: The distance in frames, at least 1.
            fill: The value of every feature where there is no such frame.
            out_features: The width of `x`, for a loop in which it cannot be inferred.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        return self._add("future", ops.future(delay, fill, out_features), [x], **naming)

    def offset(self, x: Operand, shift: int, **naming: Unpack[Naming]) -> Ref:
        """Adds Kaldi's `Offset`, for which the network's inputs repeat their edge frames.

        Args:
            x: The node to read.
            shift: At time `t` it gives frame `t + shift`.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        return self.add(ops.Offset(shift), x, **naming)

    def if_defined(self, x: Operand, **naming: Unpack[Naming]) -> Ref:
        """Adds Kaldi's `IfDefined`, which asks for no padding of the network's inputs.

        Args:
            x: The node to give where it can be computed. Elsewhere the result is zero.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node.
        """
        return self.add(ops.IfDefined(), x, **naming)

    def mean(self, x: Operand, **naming: Unpack[Naming]) -> Ref:
        """Adds a node's mean over a data set, which `Network.precompute` sets.

        Args:
            x: The node whose frames are averaged.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node, which is the same vector at all times.
        """
        return self._add("mean", ops.Mean, [x], **naming)

    def inverse_deviation(self, x: Operand, **naming: Unpack[Naming]) -> Ref:
        """Adds one over a node's standard deviation, which `Network.precompute` sets.

        Args:
            x: The node. A feature's deviation counts as at least 0.001.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node, which is the same vector at all times.
        """
        return self._add("InverseDeviation", ops.InverseDeviation, [x], **naming)

    def normalised(self, x: Operand, **naming: Unpack[Naming]) -> Ref:
        """Normalises a node over a data set, as `(x - mean(x)) * inverse_deviation(x)`.

        Args:
            x: The node.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node, which can run after `Network.precompute`.
        """
        x = Ref(self, self.name_of(x))
        return self.product(x - self.mean(x), self.inverse_deviation(x), **naming)

    def cross_entropy(self, targets: Operand, logits: Operand, **naming: Unpack[Naming]) -> Ref:
        """Adds each frame's cross-entropy in nats, with the softmax included.

        Args:
            targets: One-hot labels or probabilities.
            logits: Logits or log-probabilities, of the same width.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node, of width 1.
        """
        return self.add(ops.CrossEntropy(), targets, logits, **naming)

    def squared_error(self, targets: Operand, x: Operand, **naming: Unpack[Naming]) -> Ref:
        """Adds each frame's sum of squared differences.

        Args:
            targets: The values wanted.
            x: The prediction, of the same width.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node, of width 1.
        """
        return self.add(ops.SquaredError(), targets, x, **naming)

    def classification_error(self, targets: Operand, x: Operand, **naming: Unpack[Naming]) -> Ref:
        """Adds a node that is 1 on each frame whose best class is wrong, and otherwise 0.

        Args:
            targets: One-hot labels or probabilities.
            x: Scores of the same width. A frame with a NaN counts as wrong.
            **naming: The node's `name` and `tags`.

        Returns:
            The new node, of width 1.
        """
        return self.add(ops.ClassificationError(), targets, x, **naming)

    def name_of(self, operand: Operand) -> str:
        """Finds the present name of a node.

        Args:
            operand: A node or its name; or a constant, for which a node is added.

        Returns:
            The name.
        """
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
        tags: Names = (),
        **arguments: Any,
    ) -> Ref:
        sources = [self.name_of(each) for each in inputs]
        if name is None:
            name = self._made_up(kind)
            self._unnamed.add(name)
        check_name(name)
        op = self.draft.op_for(name, what, **arguments)
        return Ref(self, self.draft.add(name, op, sources, tags))

    def _made_up(self, kind: str) -> str:
        """The `#` keeps it apart from the names that a user gives later."""
        while True:
            self._count += 1
            if (name := f"{kind.strip('<>').lower()}#{self._count}") not in self.draft.nodes:
                return name
