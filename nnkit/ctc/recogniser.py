"""A trained model with all that it needs to turn audio into words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from nnkit.ctc.model import CTCModel
from nnkit.ctc.network import NetworkModel, network_of
from nnkit.ctc.search import beam_search, greedy_search
from nnkit.data import Batcher, FeatureConfig, Vocabulary
from nnkit.data.features import Features
from nnkit.graph import Network
from nnkit.settings import Settings

BATCH_SIZE = 32
# Padding is cheap, since the LSTM stops at a batch's longest sequence, and compiling is not.
SHORTEST_BUCKET = 512
METADATA_KEY = "recogniser"


class _Metadata(Settings):
    features: FeatureConfig
    vocabulary: Vocabulary


@dataclass(frozen=True)
class Recogniser:
    """What a model file holds."""

    features: FeatureConfig
    vocabulary: Vocabulary
    model: CTCModel | NetworkModel

    @classmethod
    def from_network(cls, network: Network) -> "Recogniser":
        """The inverse of `as_network`."""
        stored = network.metadata.get(METADATA_KEY)
        if stored is None:
            raise ValueError(
                "The network is not a recogniser: it has no features or tokens. "
                "`nnkit train --init` makes one of it."
            )
        features, vocabulary = (each for _, each in _Metadata.parse(stored, METADATA_KEY))
        return cls(features, vocabulary, NetworkModel(network, features.dimension, vocabulary.size))

    def as_network(self) -> Network:
        """A copy of the model, with the features and tokens in its metadata."""
        model = self.model
        network = network_of(model) if isinstance(model, CTCModel) else model.network
        stored = _Metadata(features=self.features, vocabulary=self.vocabulary)
        return network.with_metadata(**{METADATA_KEY: stored.model_dump(mode="json")})

    def transcribe(
        self, features: Sequence[Features], beam: int | None = None
    ) -> list[tuple[str, ...]]:
        """Each utterance's words, in the order given: greedily, or by prefix search with `beam`."""
        for index, frames in enumerate(features):
            if np.shape(frames)[1:] != (self.features.dimension,):
                raise ValueError(
                    f"features[{index}] has shape {np.shape(frames)}, expected "
                    f"(frames, {self.features.dimension}): one matrix per utterance."
                )
        model = nnx.clone(self.model)
        model.eval()
        transcripts: list[tuple[str, ...]] = [()] * len(features)
        batches = Batcher(features, batch_size=BATCH_SIZE, shortest_bucket=SHORTEST_BUCKET)
        for batch in batches.epoch():
            log_probs, steps = map(np.asarray, _run(model, batch.features, batch.lengths))
            for row in np.flatnonzero(batch.indices >= 0):
                scores = log_probs[row, : steps[row]]
                if np.isnan(scores).any():
                    raise ValueError(
                        f"The model's output for utterance {batch.indices[row]} is NaN."
                    )
                ids = greedy_search(scores) if beam is None else beam_search(scores, beam)[0][0]
                transcripts[batch.indices[row]] = self.vocabulary.decode(ids)
        return transcripts


@nnx.jit
def _run(
    model: CTCModel | NetworkModel,
    features: Float[np.ndarray, "batch time features"],
    lengths: np.ndarray,
) -> tuple[Array, Array]:
    return model(features, lengths)
