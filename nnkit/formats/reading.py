"""What the readers of every format share."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnkit.layers.affine import MatrixComponent, starting_at_zero
from nnkit.layers.arguments import construct

MAX_SIZE = 1 << 22


def check_widths(widths: Mapping[str, int]) -> None:
    """Appending a node to itself doubles a width in a few bytes."""
    for name, width in widths.items():
        if width > MAX_SIZE:
            raise ValueError(
                f"Node {name!r} has {width:,} features, and the limit is {MAX_SIZE:,}."
            )


def find_file(name: str | Path, folder: Path) -> Path:
    """A file that a config in `folder` names: in the working directory, as in Kaldi, or there."""
    return folder / name if (folder / name).exists() and not Path(name).exists() else Path(name)


def layer_with_weights(
    kind: type, arguments: dict[str, Any], weights: Mapping[str, np.ndarray], rngs: nnx.Rngs
) -> Any:
    """Builds a layer, and sets the `weights`, by attribute. Those start at zero, undrawn."""
    parameters = inspect.signature(kind.__init__).parameters
    if weights and (issubclass(kind, MatrixComponent) or "param_stddev" in parameters):
        arguments = arguments | starting_at_zero("bias" in weights)
    layer = construct(kind, arguments, rngs)
    for name, array in weights.items():
        variable = getattr(layer, name)
        if array.shape != variable.shape:
            raise ValueError(f"its {name} has shape {array.shape}, expected {variable.shape}.")
        variable.set_value(jax.device_put(array.astype(np.float32, copy=False)))
    return layer
