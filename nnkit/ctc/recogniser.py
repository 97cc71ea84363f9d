"""A trained model with all that it needs to turn audio into words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from nnkit._core.errors import NaNOutputError
from nnkit._core.settings import Settings
from nnkit.ctc.model import CTCModel
from nnkit.ctc.network import NetworkModel, network_of, width_mismatch
from nnkit.ctc.search import beam_search, greedy_search
from nnkit.ctc.streaming import CTCStream
from nnkit.data import Batch, FeatureConfig, Vocabulary
from nnkit.data.features import Features
from nnkit.data.shapes import recurring_batches
from nnkit.graph import Network
from nnkit.graph.build.encoder_calls import OutputError
from nnkit.graph.build.encoder_probe import verified_call
from nnkit.layers.structure import first_difference, overrides
from nnkit.recognition.streams import CHUNK_FRAMES, can_stream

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
        """Each utterance's words, in the order given: greedily, or by prefix search with `beam`.

        A model of your own whose output depends on padding gets one utterance at a time, which
        compiles it for each length.
        """
        batches = recurring_batches(features, self.features.dimension)
        model = nnx.clone(self.model)
        model.eval()
        if _has_own_code(model) and not _ignores_padding(model, self.features.dimension):
            batches = (each for batch in batches for each in _unpadded(batch))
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


class _Positional(nnx.Module):
    """Gives a model its lengths as `_run` does, whatever it calls them."""

    def __init__(self, model: nnx.Module):
        self.model: Any = model

    def __call__(self, features: Array, lengths: Array) -> tuple[Array, Array]:
        return self.model(features, lengths)


def _has_own_code(model: nnx.Module) -> bool:
    # A network has tried its own nodes.
    if isinstance(model, NetworkModel):
        return type(model) is not NetworkModel or type(model.network) is not Network
    kinds = {type(part) for _, part in nnx.iter_modules(model)} - {nnx.Linear, nnx.List, nnx.Dict}
    return not all(kind.__module__.startswith("nnkit.") for kind in kinds)


def _ignores_padding(model: nnx.Module, dimension: int) -> bool:
    try:
        call = verified_call(_Positional(model), np.empty((0, 0, dimension), np.float32))
    except OutputError:
        return False
    return call is not None and call.multiple == 1


def _unpadded(batch: Batch) -> Iterator[Batch]:
    for row in np.flatnonzero(batch.lengths):
        alone = Batch(*(each[row : row + 1] for each in batch))
        yield alone._replace(features=alone.features[:, : batch.lengths[row]])


@nnx.jit
def _run(
    model: CTCModel | NetworkModel,
    features: Float[np.ndarray, "batch time features"],
    lengths: np.ndarray,
) -> tuple[Array, Array]:
    return model(features, lengths)
