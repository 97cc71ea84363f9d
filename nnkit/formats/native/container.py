"""nnkit's model container: safetensors, with a versioned JSON description in its metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from nnkit._core.errors import InputError, raise_problems
from nnkit._core.files import note_input, write_atomically

FORMAT_VERSION = 1
KINDS = CTC, NETWORK, TRANSDUCER = "ctc", "network", "transducer"
_METADATA_KEY = "nnkit"


class Container(NamedTuple):
    path: Path
    kind: str
    description: dict[str, Any]
    tensors: dict[str, np.ndarray]


def write_container(
    path: Path, kind: str, description: Mapping[str, Any], tensors: Mapping[str, Any]
) -> None:
    header = {"version": FORMAT_VERSION, "kind": kind, **description}
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    write_atomically(path, safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(header)}))


def read_container(path: Path) -> Container:
    note_input(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            kind, description = _read_header(path, (file.metadata() or {}).get(_METADATA_KEY))
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{path}: not an nnkit model, or a damaged one: {error}") from error
    return Container(path, kind, description, tensors)


def check_tensors(container: Container, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """The file has these tensors, and no others."""
    tensors = container.tensors
    problems = [f"{name!r} is not part of the model" for name in tensors if name not in shapes]
    for name, shape in shapes.items():
        if name not in tensors:
            problems.append(f"{name!r} is missing")
        elif tensors[name].shape != shape:
            problems.append(f"{name!r} has shape {tensors[name].shape}, expected {shape}")
    raise_problems([f"{container.path}: tensor {problem}." for problem in problems])


def _read_header(path: Path, text: str | None) -> tuple[str, dict[str, Any]]:
    try:
        header = json.loads(text or "")
        version, kind = header.pop("version"), header.pop("kind")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: a safetensors file, but with no nnkit description.") from error
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {version!r}, and this nnkit reads {FORMAT_VERSION}; "
            "upgrade nnkit."
        )
    if kind not in KINDS:
        raise InputError(
            f"{path}: holds a {kind!r} model, and this nnkit reads {list(KINDS)}; upgrade nnkit."
        )
    return kind, header
