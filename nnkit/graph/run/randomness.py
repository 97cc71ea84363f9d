"""One key per call gives every random component its draws, at every step of a loop too."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import PRNGKeyArray

from nnkit.layers import LSTM
from nnkit.layers.dropout import RandomComponent


def is_random(component: nnx.Module) -> bool:
    """Whether it draws at present. A user's module does if it has a stream and is training."""
    if isinstance(component, LSTM):
        return not component.deterministic and bool(component.dropout or component.options.zoneout)
    if isinstance(component, RandomComponent):
        return not component.deterministic
    return any(
        not getattr(module, "deterministic", False)
        and any(isinstance(each, nnx.RngStream | nnx.Rngs) for each in vars(module).values())
        for _, module in nnx.iter_modules(component)
    )


def keyed(component: Any, key: PRNGKeyArray | None) -> Any:
    """Restarts the streams of a call's own copy of a component from `key`."""
    if key is not None and not isinstance(component, LSTM | RandomComponent):
        streams = (node for _, node in nnx.iter_graph(component) if isinstance(node, nnx.RngKey))
        for index, stream in enumerate(streams):
            stream.set_value(jax.random.split(jax.random.fold_in(key, index), stream.shape))
    return component
