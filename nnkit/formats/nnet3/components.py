"""A component's values, to and from a layer."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from nnkit import layers as L
from nnkit.formats.nnet3.fields import ComponentType, Values
from nnkit.formats.nnet3.statistics import set_statistics, statistics_of
from nnkit.formats.nnet3.table import TYPES
from nnkit.formats.reading import layer_with_weights
from nnkit.optim import UpdateOptions

DEFAULT_LEARNING_RATE = 0.001
MAX_RANK = 4096


class FileComponent(NamedTuple):
    """A layer, with what only its file needs: its `type`, its learning rate and the like."""

    layer: Any
    metadata: Mapping[str, Any]


def make_component(type_name: str, values: Values, rngs: nnx.Rngs) -> FileComponent:
    """Raises a `ValueError`, or a `KeyError` with the name of a value that is lacking."""
    kind, values = TYPES[type_name], dict(values)
    for name, value in kind.after_reading(values).items():
        if isinstance(value, int) and values.get(name, value) != value:
            raise ValueError(f"its {name} is {values[name]}, but its weights have {value}.")
        values[name] = value
    values = {name: value for name, value in values.items() if value is not None}
    arguments = {name: value for name, value in values.items() if "." not in name}
    arguments.pop("generator", None)
    parameters = inspect.signature(kind.layer.__init__).parameters
    weights = {
        name: arguments.pop(name)
        for name, value in list(arguments.items())
        if isinstance(value, np.ndarray) and name not in parameters
    }
    metadata, update = _group(values, "metadata"), UpdateOptions(**_group(values, "update"))
    if kind.has("metadata.learning_rate"):
        # It is stored without its factor, so that it follows an edit of that.
        rate = metadata.get("learning_rate", DEFAULT_LEARNING_RATE)
        factor = update.learning_rate_factor
        metadata |= {"learning_rate": rate / (factor or 1), "was_frozen": not factor}
    if update != UpdateOptions() and kind.layer is not L.Composite:
        arguments["update"] = update
    if _has_natural_gradient(kind):
        is_on = values.get("ng.on", True) and not metadata.get("is_gradient")
        arguments["natural_gradient"] = is_on and _read_natural_gradient(kind, values)
        metadata["had_natural_gradient"] = bool(values.get("ng.on") and not is_on)
    for name, parameter in parameters.items():
        named = parameter.kind == parameter.POSITIONAL_OR_KEYWORD and name != "self"
        if named and parameter.default is parameter.empty and name not in arguments:
            raise KeyError(name)
    layer = layer_with_weights(kind.layer, arguments, weights, rngs)
    set_statistics(layer, _group(values, "stats"))
    metadata = {name: value for name, value in metadata.items() if value is not False}
    return FileComponent(layer, metadata | {"type": type_name})


def type_of(layer: Any, metadata: Mapping[str, Any]) -> str | None:
    """The type that it came as, if that still suits it. `None` if Kaldi has no such component."""
    kind = type(layer)
    if kind in (L.Affine, L.PerElementScale) and layer.preconditioner is not None:
        kind = L.NaturalGradientAffine if kind is L.Affine else L.NaturalGradientPerElementScale
    if kind is L.Composite and not all(type_of(child, {}) for child in layer.components):
        return None
    suitable = [name for name, each in TYPES.items() if each.layer is kind]
    return metadata["type"] if metadata.get("type") in suitable else next(iter(suitable), None)


def values_of(type_name: str, layer: Any, metadata: Mapping[str, Any]) -> Values:
    """What to write for a layer. The `metadata` counts only if it is of this type."""
    kind = TYPES[type_name]
    variables = {n: each[...] for n, each in vars(layer).items() if isinstance(each, nnx.Variable)}
    values = layer.constructor_arguments() | variables | {"features": layer.in_features}
    values |= {"in_features": layer.in_features, "out_features": layer.out_features}
    update = getattr(layer, "update", None) or UpdateOptions()
    metadata = dict(metadata) if metadata.get("type") == type_name else {}
    factor = update.learning_rate_factor or metadata.get("was_frozen", False)
    metadata["learning_rate"] = metadata.get("learning_rate", DEFAULT_LEARNING_RATE) * factor
    groups = {"update": vars(update), "stats": statistics_of(layer), "metadata": metadata}
    if _has_natural_gradient(kind):
        options = values["natural_gradient"]
        groups["ng"] = _natural_gradient_values(options or _default_options(kind, values), values)
        groups["ng"]["on"] = bool(options or metadata.get("had_natural_gradient"))
        if not kind.has("ng.on"):
            metadata["is_gradient"] = not options
    for prefix, group in groups.items():
        values |= {f"{prefix}.{name}": value for name, value in group.items()}
    return values | kind.before_writing(values)


def _group(values: Values, prefix: str) -> Values:
    start = f"{prefix}."
    return {
        name.removeprefix(start): each for name, each in values.items() if name.startswith(start)
    }


def _has_natural_gradient(kind: ComponentType) -> bool:
    """A layer that has it only on request is, with it, another of Kaldi's types."""
    by_default = getattr(kind.layer, "preconditions_by_default", True)
    return by_default and hasattr(kind.layer, "default_natural_gradient")


def _default_options(kind: ComponentType, values: Values) -> Any:
    default = kind.layer.default_natural_gradient
    # A convolution's depends on the width of its kernel.
    return default(values["filters_in"] * len(values["offsets"])) if callable(default) else default


def _read_natural_gradient(kind: ComponentType, values: Values) -> Any:
    given = _group(values, "ng")
    given.pop("on", None)
    for name in [name for name in given if name.startswith("rank")]:
        if given[name] > MAX_RANK:
            raise ValueError(f"its {name} is {given[name]}, expected at most {MAX_RANK}.")
        # Kaldi lowers a rank to 0 where the dimension is 1, and takes -1 for its default.
        if given[name] <= 0:
            del given[name]
    defaults = _default_options(kind, values)
    if "generator" in values and kind.has("ng.alpha_out"):
        given.setdefault("alpha_out", defaults.alpha)
    return dataclasses.replace(defaults, **given)


def _natural_gradient_values(options: Any, values: Values) -> Values:
    if not isinstance(options, L.NaturalGradient):
        return dict(vars(options))
    inputs, outputs = options.sides(*values["kernel"].shape[::-1])
    sides = {"rank_in": inputs.rank, "rank_out": outputs.rank, "alpha_out": outputs.alpha}
    return vars(options) | sides | {"num_minibatches_history": options.num_minibatches_history or 4}
