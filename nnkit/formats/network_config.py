"""A network from a YAML config, which has the builder's methods and the layers as node types."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from flax import nnx

from nnkit._core.budget import rehearsed
from nnkit._core.errors import InputError
from nnkit._core.settings import Settings
from nnkit._core.yaml_files import read_yaml
from nnkit.formats.arguments import (
    Numbers,
    check_widths,
    checked_arguments,
    layer_arguments,
    layer_kind,
)
from nnkit.graph import Builder, Network
from nnkit.graph.build.builder import Operand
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
    """Builds the network that a YAML file describes.

    Args:
        custom: A user's own modules and functions, for nodes to name as their `component`.
        seed: Of the weights; by default the file's.

    Raises:
        InputError: Names the line or the node at fault, as when the model would be too large.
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
        return rehearsed(build)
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
        self.builder.component(name, kind, **layer_arguments(kind, spec, source, self._made))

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
        try:
            node = self._added(name, wiring, inputs, values, source)
            return self.builder.tag(
                node, *([wiring.tags] if isinstance(wiring.tags, str) else wiring.tags)
            )
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"{source}: {error}") from error

    def _input(self, spec: str | dict[str, Any], source: str) -> Operand:
        if isinstance(spec, str):
            return spec
        if id(spec) not in self._nested:
            self._nested[id(spec)] = spec, self.node(None, spec, source)
        return self._nested[id(spec)][1]

    def _added(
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
        arguments = layer_arguments(layer, values, source, self._made)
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

    def _made(self, kind: type, arguments: dict[str, Any]) -> nnx.Module:
        return construct(kind, arguments, self.builder.draft.rngs)
