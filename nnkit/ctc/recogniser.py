"""A trained model with all that it needs to turn audio into words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from nnkit.ctc.model import CTCModel
from nnkit.ctc.network import NetworkModel, network_of, width_mismatch
from nnkit.ctc.search import beam_search, greedy_search
from nnkit.ctc.streaming import CTCStream
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.data.features import Features
from nnkit.data.shapes import recurring_batches
from nnkit.errors import NaNOutputError
from nnkit.graph import Network
from nnkit.layers.structure import first_difference, overrides
from nnkit.settings import Settings
from nnkit.streaming import CHUNK_FRAMES, can_stream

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
        if METADATA_KEY not in network.metadata:
            raise ValueError(
                "The network is not a recogniser: it has no features or tokens. "
                "`nnkit train --init` makes one of it."
            )
        features, vocabulary = stored_settings(network)
        return cls(features, vocabulary, NetworkModel(network, features.dimension, vocabulary.size))

    def as_network(self) -> Network:
        """A copy of the model, with the features and tokens in its metadata."""
        self.check_standard()
        model = self.model
        network = network_of(model) if isinstance(model, CTCModel) else model.network
        stored = _Metadata(features=self.features, vocabulary=self.vocabulary)
        return network.with_metadata(**{METADATA_KEY: stored.model_dump(mode="json")})

    def check_standard(self) -> None:
        """Raises a `ValueError` if a network or a model file would leave out part of the model."""
        if difference := self._difference():
            raise ValueError(
                f"Only the built-in CTC model or a Network can be saved or streamed, and this "
                f"recogniser differs: {difference}. Build it as a Network, with your own modules "
                "as nodes, or checkpoint it with Orbax."
            )

    def _difference(self) -> str | None:
        model, sizes = self.model, (self.features.dimension, self.vocabulary.size)
        if isinstance(model, CTCModel):
            rebuilt = nnx.eval_shape(lambda: CTCModel(model.config, *sizes, rngs=nnx.Rngs(0)))
            return first_difference(model, rebuilt)
        if overrides(model, NetworkModel, "__call__"):
            return f"its model is a {type(model).__name__}"
        if overrides(model.network, Network, "__call__"):
            return f"its network is a {type(model.network).__name__}"
        return width_mismatch(model.network, *sizes)

    def transcribe(
        self, features: Sequence[Features], beam: int | None = None
    ) -> list[tuple[str, ...]]:
        """Each utterance's words, in the order given: greedily, or by prefix search with `beam`."""
        batches = recurring_batches(features, self.features.dimension)
        model = nnx.clone(self.model)
        model.eval()
        transcripts: list[tuple[str, ...]] = [()] * len(features)
        for batch in batches:
            log_probs, steps = map(np.asarray, _run(model, batch.features, batch.lengths))
            if log_probs.shape[2] != self.vocabulary.size:
                raise ValueError(
                    f"The model scores {log_probs.shape[2]} tokens, and the vocabulary has "
                    f"{self.vocabulary.size}, the blank included."
                )
            for row in np.flatnonzero(batch.indices >= 0):
                scores = log_probs[row, : steps[row]]
                if np.isnan(scores).any():
                    raise NaNOutputError(int(batch.indices[row]))
                ids = greedy_search(scores) if beam is None else beam_search(scores, beam)[0][0]
                transcripts[batch.indices[row]] = self.vocabulary.decode(ids)
        return transcripts

    @property
    def can_stream(self) -> bool:
        """False if the model needs whole utterances, as a bidirectional or a subclass may."""
        return self._difference() is None and can_stream(self.as_network())

    def stream(self, beam: int | None = None, *, chunk_frames: int = CHUNK_FRAMES) -> CTCStream:
        """Starts on one recording: `feed` it frames, and `finish` gives what `transcribe` would."""
        dimension = self.features.dimension
        return CTCStream(self.as_network(), dimension, self.vocabulary, beam, chunk_frames)


def stored_settings(network: Network) -> tuple[FeatureConfig, Vocabulary]:
    stored = _Metadata.parse(network.metadata[METADATA_KEY], METADATA_KEY)
    return stored.features, stored.vocabulary


@nnx.jit
def _run(
    model: CTCModel | NetworkModel,
    features: Float[np.ndarray, "batch time features"],
    lengths: np.ndarray,
) -> tuple[Array, Array]:
    return model(features, lengths)
