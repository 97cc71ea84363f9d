"""Finds a user's own code in a model, before a fast path or a file looks past it."""

from inspect import getattr_static
from typing import Any

from flax import nnx

from nnkit.layers.lstm import LSTM


def overrides(module: Any, base: type, *methods: str) -> bool:
    """Whether `module` is no `base`, or has its own version of any of those methods."""
    # Statically, since a descriptor may give a new object each time that it is looked up.
    return not isinstance(module, base) or any(
        getattr_static(type(module), name) is not getattr_static(base, name) for name in methods
    )


def first_difference(model: nnx.Module, rebuilt: nnx.Module, ignored: str = "") -> str | None:
    """In words, how `model` differs from what its settings build, other than in its values.

    Args:
        ignored: An attribute that is left out.
    """
    found, expected = _parts(model, ignored), _parts(rebuilt, ignored)
    for path in sorted({*found, *expected}, key=lambda path: (len(path), path)):
        name, part, wanted = ".".join(path) or "model", found.get(path), expected.get(path)
        if part is None:
            return f"its {name} is missing"
        if wanted is None:
            return f"its {name}, a {type(part).__name__}, is an addition"
        if isinstance(wanted, nnx.Variable):
            if (shape := getattr(part, "shape", None)) != wanted.shape:
                return f"its {name} has shape {shape}, not {wanted.shape}"
        elif overrides(part, type(wanted), *_methods(type(wanted))):
            return f"its {name} is a {type(part).__name__}, not a {type(wanted).__name__}"
        elif isinstance(wanted, LSTM):
            for setting, value in _settings(part).items():
                if value != _settings(wanted)[setting]:
                    return f"its {name} has {setting}={value}"
    return None


def _parts(model: nnx.Module, ignored: str) -> dict[tuple[str, ...], Any]:
    return {
        tuple(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Module | nnx.Variable)
        and path[:1] != (ignored,)
        and not isinstance(node, nnx.RngState | nnx.RngStream | nnx.Rngs)
    }


def _methods(kind: type) -> list[str]:
    own = (each for each in kind.__mro__ if each not in nnx.Module.__mro__)
    return [
        name
        for each in own
        for name, value in vars(each).items()
        if name != "__init__" and (isinstance(value, property) or callable(value))
    ]


def _settings(lstm: LSTM) -> dict[str, Any]:
    options = {name: getattr(lstm.options, name) for name in ("cell_clip", "zoneout")}
    return vars(lstm.spec) | options | {"dropout": lstm.dropout}
