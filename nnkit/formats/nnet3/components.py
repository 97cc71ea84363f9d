"""A component's values, to and from a layer."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from nnkit import layers as L
from nnkit.formats.nnet3.fields import Kind, Values
from nnkit.formats.nnet3.statistics import set_statistics, statistics_of
from nnkit.formats.nnet3.table import KINDS
from nnkit.layers.arguments import arguments_of, construct
from nnkit.optim import UpdateOptions

DEFAULT_LEARNING_RATE = 0.001
MAX_RANK = 4096


class Made(NamedTuple):
    """A layer, with what only its file needs: its `type`, its learning rate and the like."""

    layer: Any
    kept: dict[str, Any]


def make_component(type_name: str, values: Values, rngs: nnx.Rngs) -> Made:
    """Raises a `ValueError`, or a `KeyError` with the name of a value that is lacking."""
    kind, values = KINDS[type_name], dict(values)
    if kind.layer is L.Composite:
        children: list[Made] = values["components"]
        values["components"] = [child.layer for child in children]
        values["kept.components"] = [child.kept for child in children]
    for name, value in kind.derive(values).items():
        if isinstance(value, int) and values.get(name, value) != value:
            raise ValueError(f"its {name} is {values[name]}, but its weights have {value}.")
        values[name] = value
    values = {name: value for name, value in values.items() if value is not None}
    arguments = {name: value for name, value in values.items() if "." not in name}
    arguments.pop("generator", None)
    parameters = inspect.signature(kind.layer.__init__).parameters
    arrays = {
        name: arguments.pop(name)
        for name, value in list(arguments.items())
        if isinstance(value, np.ndarray) and name not in parameters
    }
    if arrays:
        starts = (field.name for field in kind.fields if field.name.endswith("_stddev"))
        arguments |= {name: 0.0 for name in starts if name != "bias_stddev" or "bias" in arrays}
    kept, update = _group(values, "kept"), UpdateOptions(**_group(values, "update"))
    if any(field.name == "kept.learning_rate" for field in kind.fields):
        # It is kept without its factor, so that it follows an edit of that.
        rate, factor = kept.get("learning_rate", DEFAULT_LEARNING_RATE), update.learning_rate_factor
        kept |= {"learning_rate": rate / (factor or 1), "was_frozen": not factor}
    if update != UpdateOptions() and kind.layer is not L.Composite:
        arguments["update"] = update
    if kind.gradient is not None:
        arguments["natural_gradient"] = _gradient(kind, values, kept.get("is_gradient", False))
        kept["had_natural_gradient"] = bool(kept.get("is_gradient") and values.get("ng.on"))
    for name, parameter in parameters.items():
        named = parameter.kind == parameter.POSITIONAL_OR_KEYWORD and name != "self"
        if named and parameter.default is parameter.empty and name not in arguments:
            raise KeyError(name)
    layer = construct(kind.layer, arguments, rngs)
    for name, array in arrays.items():
        variable = getattr(layer, name)
        if array.shape != variable.shape:
            raise ValueError(f"its {name} has shape {array.shape}, expected {variable.shape}.")
        variable.set_value(jax.device_put(array.astype(np.float32, copy=False)))
    set_statistics(layer, _group(values, "stats"))
    kept = {name: value for name, value in kept.items() if value is not False}
    return Made(layer, kept | {"type": type_name})


def type_of(layer: Any, kept: dict[str, Any]) -> str | None:
    """The type that it came as, if that still suits it. `None` if Kaldi has no such component."""
    kind = type(layer)
    if kind in (L.Affine, L.PerElementScale) and layer.preconditioner is not None:
        kind = L.NaturalGradientAffine if kind is L.Affine else L.NaturalGradientPerElementScale
    if kind is L.Composite and not all(type_of(child, {}) for child in layer.components):
        return None
    suitable = [name for name, each in KINDS.items() if each.layer is kind]
    return kept["type"] if kept.get("type") in suitable else next(iter(suitable), None)


def describe_component(type_name: str, layer: Any, kept: dict[str, Any]) -> Values:
    kind, arguments = KINDS[type_name], arguments_of(layer)
    variables = {n: each[...] for n, each in vars(layer).items() if isinstance(each, nnx.Variable)}
    values = arguments | variables | {"features": layer.in_features}
    values |= {"in_features": layer.in_features, "out_features": layer.out_features}
    update = getattr(layer, "update", None) or UpdateOptions()
    kept = dict(kept) if kept.get("type") == type_name else {}
    rate = kept.get("learning_rate", DEFAULT_LEARNING_RATE)
    kept["learning_rate"] = rate * (update.learning_rate_factor or kept.get("was_frozen", False))
    groups = {"update": vars(update), "stats": statistics_of(layer), "kept": kept}
    if kind.gradient is not None:
        settings = arguments["natural_gradient"]
        groups["ng"] = _gradient_values(settings or kind.gradient(values), values)
        groups["ng"]["on"] = bool(settings or kept.get("had_natural_gradient"))
        if not any(field.name == "ng.on" for field in kind.fields):
            kept["is_gradient"] = not settings
    for prefix, group in groups.items():
        values |= {f"{prefix}.{name}": value for name, value in group.items()}
    return values | kind.describe(layer)


def _group(values: Values, prefix: str) -> Values:
    start = f"{prefix}."
    return {
        name.removeprefix(start): each for name, each in values.items() if name.startswith(start)
    }


def _gradient(kind: Kind, values: Values, is_gradient: bool) -> Any:
    assert kind.gradient is not None
    given = _group(values, "ng")
    if not given.pop("on", True) or is_gradient:
        return False
    for name in [name for name in given if name.startswith("rank")]:
        if given[name] > MAX_RANK:
            raise ValueError(f"its {name} is {given[name]}, expected at most {MAX_RANK}.")
        # Kaldi lowers a rank to 0 where the dimension is 1, and takes -1 for its default.
        if given[name] <= 0:
            del given[name]
    defaults = kind.gradient(values)
    if "generator" in values and any(field.key == "alpha-out" for field in kind.fields):
        given.setdefault("alpha_out", defaults.alpha)
    return dataclasses.replace(defaults, **given)


def _gradient_values(settings: Any, values: Values) -> Values:
    if not isinstance(settings, L.NaturalGradient):
        return dict(vars(settings))
    inputs, outputs = settings.sides(*values["kernel"].shape[::-1])
    sides = {"rank_in": inputs.rank, "rank_out": outputs.rank, "alpha_out": outputs.alpha}
    return (
        vars(settings) | sides | {"num_minibatches_history": settings.num_minibatches_history or 4}
    )
