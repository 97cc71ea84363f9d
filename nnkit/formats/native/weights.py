"""The tensors of a module that a file's description can build again."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnkit._core.errors import raise_problems
from nnkit._core.modules import modules_of_type
from nnkit.formats.native.container import Container, check_tensors


def weights_of(modules: Any) -> dict[str, Any]:
    """By dotted path. Random streams are left out."""
    return {name: each.get_value() for name, each in _variables(modules).items()}


def check_finite(tensors: Mapping[str, Any]) -> None:
    """Before writing a model that could not be read or used."""
    for name in _not_finite(tensors)[:1]:
        raise ValueError(f"The model's {name} has values that are NaN or infinite.")


def fill_weights(modules: Any, container: Container) -> None:
    """Gives abstract modules the file's tensors, and fresh random streams."""
    path, _, _, tensors = container
    variables = _variables(modules)
    check_tensors(container, {name: each.shape for name, each in variables.items()})
    spoilt = _not_finite(tensors)
    raise_problems([f"{path}: tensor {n!r} has values that are NaN or infinite." for n in spoilt])
    for name, variable in variables.items():
        variable.set_value(jnp.asarray(tensors[name], variable.dtype))
    for seed, stream in enumerate(modules_of_type(modules, nnx.RngStream).values()):
        stream.key.set_value(jax.random.key(seed))
        stream.count.set_value(jnp.uint32(0))


def _not_finite(tensors: Mapping[str, Any]) -> list[str]:
    return [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]


def _variables(modules: Any) -> dict[str, Any]:
    found = modules_of_type(modules, nnx.Variable)
    return {name: each for name, each in found.items() if not isinstance(each, nnx.RngState)}
