"""A network as an argument of a jitted function."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Self

import jax
from flax import nnx

from nnkit.graph import Network


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FrozenNetwork:
    """A network's arrays as they were when it was split, and its static structure."""

    weights: list[Any]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, network: Network) -> Self:
        graph, state = nnx.split(network)
        weights, tree = jax.tree.flatten(state)
        return cls(weights, (graph, tree))

    def thawed(self) -> Network:
        """A network of its own, in inference mode."""
        graph, tree = self.structure
        network = nnx.merge(graph, tree.unflatten(self.weights), copy=True)
        network.eval()
        return network


def full_precision() -> AbstractContextManager:
    """Kaldi's products are float32, where a GPU's default is TF32."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")
