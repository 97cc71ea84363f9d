"""Mixed precision: matrix products in a narrow type, with float32 weights."""

from dataclasses import replace
from typing import Any

import numpy as np
from flax import nnx

from nnkit import layers
from nnkit._core.host import on_device
from nnkit._core.modules import modules_of_type
from nnkit.graph import Network
from nnkit.layers.module import Module


def set_compute_dtype(model: nnx.Module, dtype: Any, cast_weights: bool = False) -> None:
    """In place. A network's last weighted layer stays as it is, since a softmax follows it.

    With `cast_weights` the kernels are converted too, once instead of on every call.
    """
    kept = {id(_last_weighted(each)) for each in modules_of_type(model, Network).values()}
    modules: list[Any] = [*modules_of_type(model, Module).values()]
    for module in modules:
        if isinstance(module, layers.LSTM):
            module.options = replace(module.options, dtype=dtype)
        elif hasattr(module, "dtype") and id(module) not in kept:
            module.dtype = dtype
            if cast_weights and hasattr(module, "kernel"):
                module.kernel.set_value(on_device(np.asarray(module.kernel[...]), dtype))


def _last_weighted(network: Network) -> nnx.Module | None:
    names = (
        network.node(name).component for name in network.evaluation_order(network.tagged("output"))
    )
    components = [network.components[name] for name in names if name]
    return next((each for each in components[::-1] if hasattr(each, "kernel")), None)
