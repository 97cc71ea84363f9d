"""A trained transducer with all that it needs to turn audio into words."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnkit._core.errors import NaNOutputError
from nnkit._core.modules import copy_of
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.data.batching import DECODING_BATCH_SIZE
from nnkit.data.features import Features
from nnkit.data.shapes import recurring_batches
from nnkit.data.tokens import BLANK
from nnkit.graph import Network
from nnkit.graph.build.encoder_probe import PROBE_FRAMES
from nnkit.layers.structure import overrides
from nnkit.recognition.streams import CHUNK_FRAMES, can_stream
from nnkit.transducer.hypotheses import Hypotheses, Hypothesis
from nnkit.transducer.model import Transducer
from nnkit.transducer.risk import select_minimum_risk
from nnkit.transducer.search import MAX_SYMBOLS, beam_search, check_beam, greedy_search
from nnkit.transducer.streaming import TransducerStream

# A wide beam gets fewer utterances at a time, so that memory stays level.
MOST_HYPOTHESES = 256


@dataclass(frozen=True)
class TransducerRecogniser:
    """What a transducer's model file holds."""

    features: FeatureConfig
    vocabulary: Vocabulary
    model: Transducer
    max_symbols: int = MAX_SYMBOLS

    def __post_init__(self) -> None:
        found = self.model.joint.tokens, self.model.blank
        if found != (self.vocabulary.size, BLANK):
            raise ValueError(
                f"The model has {found[0]} tokens with the blank at {found[1]}, and the vocabulary "
                f"{self.vocabulary.size} with the blank at {BLANK}."
            )

    @property
    def step_seconds(self) -> float:
        """The length of one of the encoder's frames. Stored features are taken to be 10 ms."""
        return self.features.frame_shift_ms / 1000 * self._subsampling()

    def _subsampling(self) -> int:
        if isinstance(self.model.encoder, Network) and self._encodes_plainly:
            return self.model.encoder.subsampling
        model = copy_of(self.model, buffers=False)
        model.eval()
        batches = (np.zeros((1, n * PROBE_FRAMES, self.features.dimension), "f") for n in (1, 2))
        short, long = (model.encode(each)[0].shape[1] for each in batches)
        return round(PROBE_FRAMES / (long - short))

    @property
    def _encodes_plainly(self) -> bool:
        return not overrides(self.model, Transducer, "encode")

    def transcribe(
        self,
        features: Sequence[Features],
        beam: int | None = None,
        *,
        length_normalise: bool = False,
        minimum_risk: bool = False,
    ) -> list[tuple[str, ...]]:
        """Each utterance's words, in the order given: greedily, or by beam search.

        Args:
            minimum_risk: Choose from the n-best list by `select_minimum_risk`, not by score.
        """
        lists = self.search(features, beam, length_normalise=length_normalise)
        return [self.choose(entries, minimum_risk) for entries in lists]

    def choose(self, entries: Sequence[Hypothesis], minimum_risk: bool) -> tuple[str, ...]:
        spell = self.vocabulary.decode
        return spell((select_minimum_risk(entries, spell) if minimum_risk else entries[0]).tokens)

    def search(
        self,
        features: Sequence[Features],
        beam: int | None = None,
        *,
        length_normalise: bool = False,
    ) -> list[list[Hypothesis]]:
        """Each utterance's n-best list, in the order given."""
        check_beam(1 if beam is None else beam)
        size = min(DECODING_BATCH_SIZE, max(MOST_HYPOTHESES // (beam or 1), 1))
        batches = recurring_batches(features, self.features.dimension, size)
        model = copy_of(self.model, buffers=False)
        model.eval()
        parts, options = nnx.split(model), (beam, self.max_symbols, length_normalise)
        lists: list[list[Hypothesis]] = [[] for _ in features]
        for batch in batches:
            result = jax.device_get(_run(*parts, batch.features, batch.lengths, *options))
            for index in batch.indices[np.isnan(result.scores).any(axis=1)][:1]:
                raise NaNOutputError(int(index))
            for index, entries in zip(batch.indices, result.lists(), strict=True):
                if index >= 0:
                    lists[index] = entries
        return lists

    @property
    def can_stream(self) -> bool:
        """Whether the encoder is a `Network` that does not need whole utterances."""
        return self._encodes_plainly and can_stream(self.model.encoder)

    def stream(
        self,
        beam: int | None = None,
        *,
        length_normalise: bool = False,
        chunk_frames: int = CHUNK_FRAMES,
    ) -> TransducerStream:
        """Starts on one recording: `feed` it frames, and `finish` gives what `transcribe` would."""
        options = beam, self.max_symbols, length_normalise, chunk_frames
        return TransducerStream(self.model, self.features.dimension, self.vocabulary, *options)


def recognise(
    model: Transducer,
    features: Any,
    lengths: Any,
    beam: int | None,
    max_symbols: int,
    length_normalise: bool = False,
) -> Hypotheses:
    """The encoder and a search, with no state kept."""
    encoded = model.encode(features, lengths)
    if beam is None:
        result = greedy_search(model, *encoded, max_symbols=max_symbols)
    else:
        result = beam_search(
            model, *encoded, beam=beam, max_symbols=max_symbols, length_normalise=length_normalise
        )
    return result._replace(state=None)


@partial(jax.jit, static_argnums=(0, 4, 5, 6))
def _run(graph: nnx.GraphDef, state: nnx.State, *arguments: Any) -> Hypotheses:
    return recognise(nnx.merge(graph, state, copy=True), *arguments)
