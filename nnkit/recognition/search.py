"""What a recogniser needs of a kind of model: n-best lists, for a batch or a chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from nnkit._core.modules import inference_copy
from nnkit.data import Batch, FeatureConfig, Vocabulary
from nnkit.data.batching import DECODING_BATCH_SIZE
from nnkit.graph import Network
from nnkit.transducer import Hypothesis
from nnkit.transducer.search import check_beam


@dataclass
class Search(ABC):
    """One decoding, greedy if `beam` is `None`. It works on an inference copy of `model`."""

    model: Any
    features: FeatureConfig
    vocabulary: Vocabulary
    beam: int | None
    length_normalise: bool
    max_symbols: int

    def __post_init__(self) -> None:
        check_beam(1 if self.beam is None else self.beam)
        self.model = inference_copy(self.model)

    @property
    def batch_size(self) -> int:
        return DECODING_BATCH_SIZE

    @abstractmethod
    def encode(self, features: Any, lengths: Any) -> tuple[Array, Array]:
        """The outputs that are searched, and their lengths."""

    @abstractmethod
    def network(self) -> Network:
        """The network that does all that `encode` does, or a `ValueError` if there is none."""

    @abstractmethod
    def lists(self, batch: Batch) -> list[list[Hypothesis]]:
        """Each row's n-best list. A `NaNOutputError` has the row."""

    @abstractmethod
    def advance(self, outputs: Float[Array, "1 steps width"], steps: Int[Array, "1"]) -> None:
        """Goes on with the next chunk of the network's outputs."""

    @abstractmethod
    def hypotheses(self) -> list[Hypothesis]:
        """The n-best list for the chunks so far."""

    def _jitted(self, function: Callable, features: Any, lengths: Any, *static: Any) -> Any:
        """`function(model, features, lengths, *static)`. Later searches reuse its program."""
        return _run(function, static, *self._parts, features, lengths)

    @cached_property
    def _parts(self) -> tuple[nnx.GraphDef, nnx.State]:
        return nnx.split(self.model)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(function: Callable, static: tuple, graph: Any, state: nnx.State, *arrays: Any) -> Any:
    return function(nnx.merge(graph, state, copy=True), *arrays, *static)
