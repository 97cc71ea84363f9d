"""A network from a YAML config, which has the builder's methods and the layers as node types."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from flax import nnx

from nnkit._core.budget import with_dry_run
from nnkit._core.errors import InputError, errors_at
from nnkit._core.settings import Settings
from nnkit._core.yaml_files import read_yaml
from nnkit.formats.arguments import Numbers, checked_arguments, layer_arguments, layer_kind
from nnkit.formats.reading import check_widths
from nnkit.graph import Builder, Network, Operand
from nnkit.graph.ops import OPS
from nnkit.layers import Vector
from nnkit.layers.arguments import construct

_METHODS = (
    *("input", "label", "sum", "product", "scale", "append", "slice", "past", "future"),
    *("offset", "if_defined", "mean", "inverse_deviation", "normalised"),
    *("cross_entropy", "squared_error", "classification_error"),
)
_VECTORS = "parameter", "constant"
_OPS = "Failover", "Switch", "Round", "At"


class _Config(Settings):
    nodes: dict[str, dict[str, Any]]
    components: dict[str, dict[str, Any]] = pydantic.Field(default_factory=dict)
    subsampling: int = 1
    seed: int = pydantic.Field(default=0, ge=0, lt=1 << 31)


class _Wiring(Settings):
    """The keys of a node that are not arguments of its type."""

    type: str | None = None
    component: str | None = None
    inputs: str | dict[str, Any] | list[str | dict[str, Any]] = pydantic.Field(default_factory=list)
    tags: str | list[str] = pydantic.Field(default_factory=list)
    stride: int = 1
    sequence: bool = False


class _Values(Settings):
    values: Numbers


class _Width(Settings):
    out_features: int | None = None


def read_network_config(
    path: str | Path, *, custom: Mapping[str, Any] | None = None, seed: int | None = None
) -> Network:
    """Builds the network that one of nnkit's YAML configs describes, with random weights.

    Args:
        path: The config. It has `nodes`, each with a `type` or a `component`, and may have shared
            `components`, a `subsampling` and a `seed`.
        custom: Your own modules and functions, by the names that nodes give as their `component`.
        seed: The seed of the weights. By default the file's `seed`, or else 0.

    Returns:
        The new network, in training mode.

    Raises:
        InputError: The file is missing or has a fault, or the model would be too large. The
            message names the line or the node.

    Example:
        >>> from pathlib import Path
        >>> from nnkit import formats
        >>> _ = Path("net.yaml").write_text('''
        ... nodes:
        ...   x: {type: input, features: 3}
        ...   y: {type: Affine, inputs: x, out_features: 5, tags: output}
        ... ''')
        >>> formats.read_network_config("net.yaml").width("y")
        5
    """
    config = _Config.parse(read_yaml(Path(path)), path)

    def build() -> Network:
        reader = _Reader(Builder(rngs=nnx.Rngs(config.seed if seed is None else seed)))
        for name, what in (custom or {}).items():
            reader.builder.component(name, what)
        for name, spec in config.components.items():
            reader.component(name, dict(spec))
        for name, spec in config.nodes.items():
            reader.node(name, spec, f"node {name!r}")
        network = reader.builder.build(subsampling=config.subsampling)
        check_widths(network.topology.widths)
        return network

    try:
        return with_dry_run(build)
    except (ValueError, RecursionError) as error:
        cause = "its nodes are nested too deeply." if isinstance(error, RecursionError) else error
        raise InputError(
            "\n".join(f"{path}: {line}" for line in str(cause).splitlines())
        ) from error


class _Reader:
    def __init__(self, builder: Builder):
        self.builder = builder
        # A YAML alias is one node, however often it is used. Its spec is kept, and so its id.
        self._nested: dict[int, tuple[dict, Operand]] = {}

    def component(self, name: str, spec: dict[str, Any]) -> None:
        source = f"component {name!r}"
        kind = layer_kind(spec.pop("type", None), source)
        self.builder.component(name, kind, **layer_arguments(kind, spec, source, self._construct))

    def node(self, name: str | None, spec: Mapping[str, Any], source: str) -> Operand:
        keys = [*_Wiring.model_fields, "input", "tag"]  # So that those two slips get a hint.
        wiring = _Wiring.parse({key: spec[key] for key in spec if key in keys}, source)
        values = {key: spec[key] for key in spec if key not in keys}
        if (wiring.type is None) == (wiring.component is None):
            raise InputError(f"{source}: needs either a type or a component.")
        given = spec.get("inputs", [])
        inputs = [
            self._input(each, source) for each in (given if isinstance(given, list) else [given])
        ]
        tags = [wiring.tags] if isinstance(wiring.tags, str) else wiring.tags
        with errors_at(source, TypeError):
            return self.builder.tag(self._add(name, wiring, inputs, values, source), *tags)

    def _input(self, spec: str | dict[str, Any], source: str) -> Operand:
        if isinstance(spec, str):
            return spec
        if id(spec) not in self._nested:
            self._nested[id(spec)] = spec, self.node(None, spec, source)
        return self._nested[id(spec)][1]

    def _add(
        self, name: str | None, wiring: _Wiring, inputs: list, values: dict[str, Any], source: str
    ) -> Operand:
        builder, kind = self.builder, wiring.type
        options = wiring.model_dump(include={"stride", "sequence"}, exclude_defaults=True)
        if wiring.component is not None:
            width = _Width.parse(values, source).model_dump(exclude_none=True)
            return builder.layer(wiring.component, *inputs, name=name, **options, **width)
        if kind in _METHODS:
            return self._method(getattr(Builder, kind), name, inputs, values | options, source)
        if kind in _OPS:
            op = OPS[kind](**checked_arguments(OPS[kind], values, source))
            return builder.add(op, *inputs, name=name)
        if kind in _VECTORS and "values" in values:
            numbers = np.asarray(_Values.parse(values, source).values)
            if kind == "constant" and not inputs:
                return builder.constant(numbers, name=name)
            return builder.layer(Vector.from_values(numbers), *inputs, name=name)
        if kind in _VECTORS:
            kind, values = "Vector", {"updatable": kind == "parameter", **values}
        layer = layer_kind(kind, source, (*_METHODS, *_VECTORS, *_OPS))
        arguments = layer_arguments(layer, values, source, self._construct)
        return builder.layer(layer, *inputs, name=name, **options, **arguments)

    def _method(
        self, method: Any, name: str | None, inputs: list, values: dict[str, Any], source: str
    ) -> Operand:
        parameters = inspect.signature(method).parameters.values()
        operands = [each for each in parameters if each.annotation == Operand]
        if len(inputs) != len(operands) and not any(p.kind == p.VAR_POSITIONAL for p in operands):
            raise ValueError(f"has {len(inputs)} inputs, expected {len(operands)}.")
        arguments = checked_arguments(method, values, source, ("name", *(p.name for p in operands)))
        return method(self.builder, *inputs, name=name, **arguments)

    def _construct(self, kind: type, arguments: dict[str, Any]) -> nnx.Module:
        return construct(kind, arguments, self.builder.draft.rngs)
