"""The arguments of layers, ops and builder methods, to and from the values of JSON or YAML.

Their own annotations say what is valid, so a new layer needs nothing here.
"""

import dataclasses
import difflib
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax.typing import ArrayLike

from nnkit import layers
from nnkit._core.errors import InputError
from nnkit._core.host import placeholder
from nnkit._core.settings import Settings
from nnkit.formats.reading import MAX_SIZE
from nnkit.functional import ClipOptions
from nnkit.layers.affine import MatrixOptions

MAX_LAYERS = 1024


def _known_precision(name: str) -> str:
    if name not in jax.lax.DotAlgorithmPreset.__members__:
        jax.lax.Precision(name)
    return name


Size = Annotated[int, pydantic.Field(ge=-MAX_SIZE, le=MAX_SIZE)]
Numbers = float | list[float] | list[list[float]]
_Dtype = Annotated[
    Literal["float16", "bfloat16", "float32", "float64"],
    pydantic.AfterValidator(jax.dtypes.canonicalize_dtype),
]
_Precision: TypeAlias = Annotated[str, pydantic.AfterValidator(_known_precision)]
_Precisions: TypeAlias = _Precision | tuple[_Precision, _Precision] | None
_OptionalDtype: TypeAlias = _Dtype | None
_OptionalSize: TypeAlias = Size | None


class Shape(Settings):
    """Stands for an array that is among a file's tensors."""

    shape: list[Size]


_BY_NAME: dict[str, Any] = {
    "dtype": _OptionalDtype,
    "param_dtype": _Dtype,
    "precision": _Precisions,
    "layers": Annotated[int, pydantic.Field(le=MAX_LAYERS)],
}
_BY_TYPE: list[tuple[Any, Any]] = [
    (int, Size),
    (int | None, _OptionalSize),
    (ArrayLike, Shape | Numbers),
    (ArrayLike | None, Shape | Numbers | None),
]


class _Arguments(Settings):
    model_config = pydantic.ConfigDict(allow_inf_nan=True)


def checked_arguments(
    function: Callable, values: Mapping[str, Any], source: str, supplied: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Converts `values` for a call of `function`, whose other arguments are `supplied`."""
    parsed = _model(function, supplied).parse(dict(values), source)
    return {name: getattr(parsed, name) for name in values}


def layer_kind(name: Any, source: str, others: tuple[str, ...] = ()) -> type:
    kinds = layers.builtin_layers()
    if not isinstance(name, str) or name not in kinds:
        known = {each.lower(): each for each in (*kinds, *others)}
        close = difflib.get_close_matches(str(name).lower(), known, n=1)
        hint = f"; did you mean {known[close[0]]!r}?" if close else "."
        raise InputError(f"{source}: there is no type {name!r}{hint}")
    return kinds[name]


def layer_arguments(
    kind: type, values: Mapping[str, Any], source: str, make: Callable[[type, dict], Any]
) -> dict[str, Any]:
    """For `layers.arguments.construct`. `make` does that for a `Composite`'s children."""
    values, children = dict(values), {}
    if kind is layers.Composite:
        specs, parts = values.pop("components", None), []
        if not isinstance(specs, list) or not all(isinstance(each, dict) for each in specs):
            raise InputError(f"{source}: components must be a list of layers.")
        for index, spec in enumerate(specs):
            spec, where = dict(spec), f"{source}, component {index}"
            child = layer_kind(spec.pop("type", None), where)
            if child is layers.Composite:
                raise InputError(f"{where}: a Composite cannot hold another.")
            parts.append(make(child, layer_arguments(child, spec, where, make)))
        children = {"components": parts}
    arguments = checked_arguments(kind, values, source)
    return children | {
        name: placeholder(each.shape) if isinstance(each, Shape) else each
        for name, each in arguments.items()
    }


def encoded(value: Any) -> Any:
    """A layer, or one of its arguments, as JSON."""
    if layers.is_builtin(value):
        return {"type": type(value).__name__, **encoded(value.constructor_arguments())}
    if dataclasses.is_dataclass(value):
        return encoded(vars(value))
    if isinstance(value, Mapping):
        return {name: encoded(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [encoded(each) for each in value]
    if isinstance(value, np.dtype | type):
        return jnp.dtype(value).name
    if isinstance(value, jax.lax.Precision | jax.lax.DotAlgorithmPreset):
        return value.name.lower() if isinstance(value, jax.lax.Precision) else value.name
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return {"shape": list(value.shape)} if value.ndim else value.item()
    return value


@functools.cache
def _model(function: Callable, supplied: tuple[str, ...]) -> type[Settings]:
    hints: dict[str, Any] = {}
    target = function.__init__ if isinstance(function, type) else function
    for name, parameter in inspect.signature(target).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD and isinstance(function, type):
            options = ClipOptions if function is layers.ClipGradient else MatrixOptions
            hints |= typing.get_type_hints(options)
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            hints[name] = parameter.annotation
    fields: dict[str, Any] = {
        name: (_BY_NAME.get(name, next((new for old, new in _BY_TYPE if old == hint), hint)), None)
        for name, hint in hints.items()
        if name not in ("self", "rngs", "window", *supplied)
    }
    return pydantic.create_model("Arguments", __base__=_Arguments, **fields)
