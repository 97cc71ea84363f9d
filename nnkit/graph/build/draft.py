"""A network being built or edited. Nothing is checked as a whole until it is finished."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from flax import nnx

from nnkit._core.budget import is_dry_run
from nnkit._core.host import zero_key
from nnkit._core.modules import copy_of
from nnkit.graph import ops
from nnkit.graph.build.mixing import is_users_own, verified_op
from nnkit.graph.build.widths import infer_widths
from nnkit.graph.schedule.loops import find_blocks
from nnkit.graph.topology import (
    INPUT_TAGS,
    Names,
    Node,
    Topology,
    as_names,
    checked_tags,
    components_of,
    listed,
    look_up,
)
from nnkit.graph.user_code import Function
from nnkit.layers import LSTM, Component, Vector
from nnkit.layers.arguments import construct
from nnkit.layers.windows import WindowComponent

_WIDTH_ARGUMENTS = "features", "in_features", "num_features"


class Absent(nnx.Module):
    """Stands in for a user's own component, in a network that is only to be described."""

    def __init__(self, arrays: Mapping[str, Any]):
        for name, array in arrays.items():
            setattr(self, name, nnx.Param(array))


class Unsized(NamedTuple):
    """A layer that is made once the width of its input is known."""

    kind: type
    arguments: dict[str, Any]


class Draft:
    """Nodes and components by name, to change in place until `finish` checks them."""

    def __init__(
        self,
        nodes: Iterable[Node] = (),
        components: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs | None = None,
    ):
        self.nodes = {node.name: node for node in nodes}
        self.components: dict[str, Any] = dict(components or {})
        self.rngs = nnx.Rngs(zero_key()) if rngs is None else rngs
        self._names_by_id = {id(each): name for name, each in self.components.items()}
        self._first_components = list(self.components.values())
        # Held even once replaced, or a new object could get the id of one, and so its name.
        self._known: list[Any] = []
        self._counts = Counter[str]()

    def add(self, name: str, op: ops.Op, inputs: Names = (), tags: Names = ()) -> str:
        check_name(name)
        if name in self.nodes:
            raise ValueError(f"There are two nodes named {name!r}.")
        self.nodes[name] = Node(name, op, as_names(inputs), checked_tags(tags))
        return name

    def change(self, name: str, **fields: Any) -> None:
        """Gives a node another `op`, `inputs` or `tags`."""
        self.nodes[name] = self.nodes[name]._replace(**fields)

    def retag(self, name: str, add: Names = (), remove: Names = ()) -> None:
        self.change(name, tags=(self.nodes[name].tags - checked_tags(remove)) | checked_tags(add))

    def add_numbered(self, name: str, what: Any, /, **arguments: Any) -> str:
        """Stores a component as `name` or, if that is taken, as `name` with a number."""
        return self.add_component(self.unused(name, self.components), what, **arguments)

    def add_component(self, name: str, what: Any, **arguments: Any) -> str:
        """Stores a module, a function, or a module's class with its `arguments`."""
        check_name(name)
        if name in self.components:
            raise ValueError(f"There are two components named {name!r}.")
        if isinstance(what, type) and issubclass(what, nnx.Module):
            component = Unsized(what, arguments)
        elif arguments:
            raise ValueError(
                f"Component {name!r} is already made, so takes no {listed(arguments)}."
            )
        elif isinstance(what, nnx.Module):
            component = what
        elif callable(what):
            component = Function(what)
        else:
            raise ValueError(
                f"Component {name!r} is a {type(what).__name__}, expected an NNX module, its "
                "class or a function."
            )
        self.components[name] = component
        if not isinstance(component, Unsized):
            self._names_by_id[id(what)] = name
            self._known.append(what)
        return name

    def op_for(
        self,
        name: str,
        what: Any,
        /,
        *,
        sequence: bool = False,
        stride: int = 1,
        **arguments: Any,
    ) -> ops.Op:
        """The op that applies `what`: an op, a stored component's name, or a new component."""
        if isinstance(what, ops.Op):
            if arguments:
                raise ValueError(f"Node {name!r} is an op, so takes no {listed(arguments)}.")
            return what
        if isinstance(what, type) and issubclass(what, ops.Precomputed):
            return what(self.add_numbered(name, Vector, updatable=False))
        declared = None if isinstance(what, type) else arguments.pop("out_features", None)
        if isinstance(what, str):
            stored = look_up(self.components, what, "component")
        else:
            stored = self._names_by_id.get(id(what), "")
        if stored not in self.components:
            stored = self.add_numbered(name, what, **arguments)
        elif arguments:
            raise ValueError(f"Component {stored!r} is shared, so takes no {listed(arguments)}.")
        component = self.components[stored]
        kind = component.kind if isinstance(component, Unsized) else type(component)
        if sequence or issubclass(kind, LSTM):
            return ops.Recurrent(stored, stride)
        if stride != 1:
            raise ValueError(f"Node {name!r} has a stride, which only a sequence layer takes.")
        if issubclass(kind, WindowComponent):
            return ops.Windowed(stored)
        if issubclass(kind, Vector):
            return ops.Parameter(stored)
        return ops.Layer(stored) if issubclass(kind, Component) else ops.Custom(stored, declared)

    def unused(self, name: str, taken: Mapping[str, Any] | None = None) -> str:
        """`name`, or if that is taken, `name` with a number."""
        taken, free = self.nodes if taken is None else taken, name
        while free in taken:
            self._counts[name] += 1
            free = f"{name}_{self._counts[name] + 1}"
        return free

    def detach(self) -> None:
        """Goes on with copies of the components, so that a finished network keeps its own."""
        made = {n: each for n, each in self.components.items() if not isinstance(each, Unsized)}
        self.components |= copy_of(made)

    def inherited(self) -> set[str]:
        """The components that it started with."""
        first = set(map(id, self._first_components))
        return {name for name, each in self.components.items() if id(each) in first}

    def redirect(self, names: Mapping[str, str], readers: Iterable[str] | None = None) -> None:
        """Makes the `readers`, or every node, read the replacements of `names`."""
        for name in self.nodes if readers is None else readers:
            self.change(name, inputs=tuple(names.get(n, n) for n in self.nodes[name].inputs))

    def rename_components(self, names: Mapping[str, str]) -> None:
        """Those whose new name is taken keep their old one."""
        names = {
            old: new
            for old, new in names.items()
            if old in self.components and new not in self.components
        }
        self.components = {names.get(name, name): each for name, each in self.components.items()}
        self._names_by_id = {key: names.get(name, name) for key, name in self._names_by_id.items()}
        for name, node in self.nodes.items():
            if node.component in names:
                self.change(name, op=replace(node.op, component=names[node.component]))

    def used_components(self, nodes: Iterable[str] | None = None) -> dict[str, Any]:
        """Those of `nodes`, or of all, in their order, which a pytree's sorted keys would lose."""
        names = self.nodes if nodes is None else nodes
        return components_of((self.nodes[name] for name in names), self.components)

    def finish(
        self, absent_widths: Mapping[str, int] | None = None
    ) -> tuple[Topology, dict[str, nnx.Module]]:
        """Checks everything, makes the layers that lacked a width, and drops unused components."""

        def width(node: Node, inputs: ops.Widths) -> int | None:
            if absent_widths and isinstance(self.components.get(node.component or ""), Absent):
                return absent_widths[node.name]
            return self._width(node, inputs)

        nodes = {name: self._linked(node) for name, node in self.nodes.items()}
        looped = {name for block in find_blocks(nodes) if block.direction for name in block.names}
        widths = infer_widths(nodes, width)
        verified = (self._verified(node, widths, name in looped) for name, node in nodes.items())
        return Topology(map(self._settled, verified), widths), self.used_components()

    def _linked(self, node: Node) -> Node:
        least, most = node.op.arity
        try:
            if not least <= len(node.inputs) <= most:
                expected = least if least == most else f"at least {least}"
                expected = f"at most {most}" if least < most < len(node.inputs) else expected
                raise ValueError(f"has {len(node.inputs)} inputs, expected {expected}.")
            if node.component is not None and node.component not in self.components:
                raise ValueError(f"There is no component {node.component!r}.")
            if node.tags & INPUT_TAGS and not isinstance(node.op, ops.Input):
                raise ValueError("Only an input can be a feature or a label.")
            return node._replace(inputs=tuple(look_up(self.nodes, name) for name in node.inputs))
        except ValueError as error:
            raise ValueError(f"Node {node.name!r}: {error}") from None

    def _width(self, node: Node, inputs: ops.Widths) -> int | None:
        name = node.component or ""
        component = self.components.get(name)
        if isinstance(component, Unsized):
            kind, arguments = component
            parameters = inspect.signature(kind.__init__).parameters
            first = next((each for each in parameters if each in _WIDTH_ARGUMENTS), None)
            if inputs and first and not {first, "sizes"} & arguments.keys():
                if inputs[0] is None:
                    return arguments.get("out_features")
                arguments = {first: inputs[0], **arguments}
            try:
                component = self.components[name] = construct(kind, arguments, self.rngs)
            except TypeError as error:
                raise ValueError(f"{kind.__name__}: {error}.") from error
        _check_suits(node.op, component)
        return node.op.width(inputs, component)

    def _verified(self, node: Node, widths: Mapping[str, int], in_loop: bool) -> Node:
        """A user's module that turns out to mix frames gets whole sequences, or is refused."""
        if not isinstance(node.op, ops.Layer | ops.Custom | ops.Recurrent) or is_dry_run():
            return node
        module = self.components[node.op.component]
        if isinstance(module, Absent | LSTM) or not is_users_own(module):
            return node
        try:
            op = verified_op(node.op, module, [widths[name] for name in node.inputs], in_loop)
        except ValueError as error:
            raise ValueError(f"Node {node.name!r}: {error}") from None
        return node._replace(op=op)

    def _settled(self, node: Node) -> Node:
        if isinstance(node.op, ops.Windowed):
            window = self.components[node.op.component].window
            return node._replace(op=replace(node.op, window=window))
        if not isinstance(node.op, ops.Recurrent):
            return node
        module = self.components[node.op.component]
        causal = isinstance(module, LSTM) and not module.spec.bidirectional
        return node._replace(op=replace(node.op, causal=causal))


def check_name(name: str) -> None:
    if not isinstance(name, str) or not name or "*" in name or not name.isprintable():
        raise ValueError(f"A name is {name!r}, expected printable text without a '*'.")


def _check_suits(op: ops.Op, component: Any) -> None:
    for kind, expected in (
        (ops.Layer, Component),
        (ops.Windowed, WindowComponent),
        (ops.Parameter, Vector),
    ):
        if isinstance(op, kind) and not isinstance(component, expected):
            raise ValueError(f"has a {type(component).__name__}, expected a {expected.__name__}.")
