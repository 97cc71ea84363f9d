"""Mixed precision: matrix products in a narrow type, with float32 weights."""

from dataclasses import replace
from typing import Any

import numpy as np
from flax import nnx

from nnkit import layers
from nnkit._core.host import on_device
from nnkit._core.modules import modules_of_type
from nnkit.graph.topology import Topology
from nnkit.layers.module import Module


def set_compute_dtype(model: nnx.Module, dtype: Any, cast_weights: bool = False) -> None:
    """In place. The last weighted layer of a network's main output stays, as a softmax follows it.

    With `cast_weights` the kernels are converted too, once instead of on every call.
    """
    modules: list[Any] = [*modules_of_type(model, Module).values()]
    networks = (each for each in modules if isinstance(getattr(each, "topology", None), Topology))
    kept = {id(_last_weighted(each)) for each in networks}
    for module in modules:
        if isinstance(module, layers.LSTM):
            module.options = replace(module.options, dtype=dtype)
        elif hasattr(module, "dtype") and id(module) not in kept:
            module.dtype = dtype
            if cast_weights and hasattr(module, "kernel"):
                module.kernel.set_value(on_device(np.asarray(module.kernel[...]), dtype))


def _last_weighted(network: Any) -> nnx.Module | None:
    order = network.evaluation_order(network.topology.main_output)
    components = [network.layer(name) for name in order if network.node(name).component]
    return next((each for each in components[::-1] if hasattr(each, "kernel")), None)
