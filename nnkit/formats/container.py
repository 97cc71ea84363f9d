"""nnkit's model container: safetensors, with a versioned JSON description in its metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from nnkit.errors import InputError, raise_problems
from nnkit.files import write_atomically

FORMAT_VERSION = 1
_METADATA_KEY = "nnkit"


def write_container(
    path: Path, kind: str, description: Mapping[str, Any], model: nnx.Module
) -> None:
    header = {"version": FORMAT_VERSION, "kind": kind, **description}
    tensors = {
        name: np.ascontiguousarray(variable.get_value())
        for name, variable in _variables(model).items()
    }
    write_atomically(path, safetensors.numpy.save(tensors, {_METADATA_KEY: json.dumps(header)}))


def read_container(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the description and the tensors of a file that holds a model of this `kind`."""
    if not path.is_file():
        cause = "is a directory; name the model file in it" if path.is_dir() else "no such file"
        raise InputError(f"{path}: {cause}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            description = _read_header(path, kind, (file.metadata() or {}).get(_METADATA_KEY))
            return description, {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path}: not an nnkit model, or a damaged one: {error}") from error


def fill(model: nnx.Module, tensors: Mapping[str, np.ndarray], path: Path) -> None:
    """Sets every stored variable of `model`, which may be abstract, from its tensor."""
    variables = _variables(model)
    problems = [
        f"tensor {name!r} is not part of the model." for name in tensors if name not in variables
    ]
    for name, variable in variables.items():
        if name not in tensors:
            problems.append(f"tensor {name!r} is missing.")
        elif tensors[name].shape != variable.shape:
            problems.append(
                f"tensor {name!r} has shape {tensors[name].shape}, expected {variable.shape}."
            )
        elif not np.isfinite(tensors[name]).all():
            problems.append(f"tensor {name!r} has values that are NaN or infinite.")
        else:
            variable.set_value(jnp.asarray(tensors[name], variable.dtype))
    raise_problems([f"{path}: {problem}" for problem in problems])


def _read_header(path: Path, kind: str, text: str | None) -> dict[str, Any]:
    try:
        header = json.loads(text or "")
        version, found = header.pop("version"), header.pop("kind")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: a safetensors file, but with no nnkit description.") from error
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {version!r}, and this nnkit reads {FORMAT_VERSION}; "
            "upgrade nnkit."
        )
    if found != kind:
        raise InputError(f"{path}: holds a {found!r} model, expected {kind!r}.")
    return header


def _variables(model: nnx.Module) -> dict[str, Any]:
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }
