"""A trained model with all that it needs to turn audio into words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nnkit._core.errors import NaNOutputError
from nnkit._core.settings import Settings
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.data.batching import decoding_batches
from nnkit.data.features import Features
from nnkit.data.tokens import BLANK
from nnkit.graph import Network
from nnkit.graph.build.encoder_probe import PROBE_FRAMES
from nnkit.recognition.ctc import CTCModel, CTCSearch, network_of
from nnkit.recognition.search import Search
from nnkit.recognition.streams import CHUNK_FRAMES, Stream, streaming_network
from nnkit.recognition.transducer import TransducerSearch
from nnkit.transducer import Hypothesis, Transducer, select_minimum_risk
from nnkit.transducer.search import MAX_SYMBOLS

METADATA_KEY = "recogniser"


class _Metadata(Settings):
    features: FeatureConfig
    vocabulary: Vocabulary


@dataclass(frozen=True)
class Recogniser:
    """A model with its features and tokens, which is all that turning audio into words needs.

    Training returns one, and `nnkit.formats.load_recogniser` reads one from a model file.

    Attributes:
        features: How the model's features are made from audio.
        vocabulary: The tokens that the model scores.
        model: A `CTCModel` or an `nnkit.Transducer`. It may also be a module of your own that
            takes and returns what a `CTCModel` does. That cannot be saved or streamed.
        max_symbols: The most tokens that a transducer may emit on one frame.

    Raises:
        ValueError: A transducer has other tokens than the vocabulary, or a blank other than 0.

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from nnkit import data, recognition
        >>> features = data.FeatureConfig(mel_bins=8)
        >>> vocabulary = data.Vocabulary(unit="words", tokens=("yes", "no"))
        >>> config = recognition.ModelConfig(hidden_features=4, layers=1)
        >>> model = recognition.CTCModel(config, 8, vocabulary.size, rngs=nnx.Rngs(0))
        >>> recogniser = recognition.Recogniser(features, vocabulary, model)
        >>> [hypotheses] = recogniser.search([np.ones((20, 8), np.float32)], beam=3)
        >>> len(hypotheses), round(sum(each.posterior for each in hypotheses), 3)
        (3, 1.0)
    """

    features: FeatureConfig
    vocabulary: Vocabulary
    model: Any
    max_symbols: int = MAX_SYMBOLS

    def __post_init__(self) -> None:
        model, size = self.model, self.vocabulary.size
        if isinstance(model, Transducer) and (model.joint.tokens, model.blank) != (size, BLANK):
            raise ValueError(
                f"The model has {model.joint.tokens} tokens with the blank at {model.blank}, and "
                f"the vocabulary {size} with the blank at {BLANK}."
            )

    @classmethod
    def from_network(cls, network: Network) -> Self:
        """Makes a CTC recogniser of a network that `as_network` gave, edited or not.

        Args:
            network: A network with features and tokens in its metadata.

        Returns:
            A recogniser whose model holds that network.

        Raises:
            ValueError: The network has no features or tokens, or does not fit them.
        """
        if (stored := stored_settings(network)) is None:
            raise ValueError(
                "The network is not a recogniser: it has no features or tokens. "
                "`nnkit train --init` makes one of it."
            )
        features, vocabulary = stored
        return cls(features, vocabulary, CTCModel(network, features.dimension, vocabulary.size))

    def as_network(self) -> Network:
        """Gives a CTC recogniser as a network, which can be edited, drawn and saved.

        Returns:
            A copy of the model's network, with the features and tokens in its metadata.

        Raises:
            ValueError: The model is a transducer, or has code of its own outside its network.
        """
        if isinstance(self.model, Transducer):
            raise ValueError("A transducer is not one network; its encoder is model.encoder.")
        network = network_of(self.model, self.features.dimension, self.vocabulary.size)
        stored = _Metadata(features=self.features, vocabulary=self.vocabulary)
        return network.with_metadata(**{METADATA_KEY: stored.model_dump(mode="json")})

    def transcribe(
        self,
        features: Sequence[Features],
        beam: int | None = None,
        *,
        length_normalise: bool = False,
        minimum_risk: bool = False,
    ) -> list[tuple[str, ...]]:
        """Recognises the words of whole utterances.

        Args:
            features: A `[frames, features]` matrix for each utterance.
            beam: How many hypotheses a beam search keeps. By default the search is greedy.
            length_normalise: Rank the hypotheses by their score per token.
            minimum_risk: Choose from the n-best list by expected word error, not by score.

        Returns:
            Each utterance's words, in the order given.

        Raises:
            ValueError: A matrix has another width than the model's, or the model gave NaN.
        """
        lists = self.search(features, beam, length_normalise=length_normalise)
        return [self.choose(entries, minimum_risk) for entries in lists]

    def search(
        self,
        features: Sequence[Features],
        beam: int | None = None,
        *,
        length_normalise: bool = False,
    ) -> list[list[Hypothesis]]:
        """Finds the n-best lists of whole utterances.

        A CTC model of your own whose output depends on padding gets one utterance at a time,
        which compiles it for each length.

        Args:
            features: A `[frames, features]` matrix for each utterance.
            beam: How many hypotheses a beam search keeps. By default the search is greedy, and
                gives lists of one.
            length_normalise: Rank the hypotheses by their score per token.

        Returns:
            Each utterance's hypotheses, the best first, in the order given.

        Raises:
            ValueError: A matrix has another width than the model's, or the model gave NaN.
        """
        search, lists = self._search(beam, length_normalise), {}
        for batch in decoding_batches(features, self.features.dimension, search.batch_size):
            try:
                lists.update(zip(batch.indices.tolist(), search.lists(batch), strict=True))
            except NaNOutputError as error:
                raise NaNOutputError(int(batch.indices[error.utterance])) from None
        return [lists[index] for index in range(len(features))]

    def choose(self, entries: Sequence[Hypothesis], minimum_risk: bool) -> tuple[str, ...]:
        """Picks an entry of an n-best list, and spells it.

        Args:
            entries: One utterance's hypotheses, the best first.
            minimum_risk: Take the one with the fewest expected word errors, not the first.

        Returns:
            That entry's words.
        """
        spell = self.vocabulary.decode
        return spell((select_minimum_risk(entries, spell) if minimum_risk else entries[0]).tokens)

    def stream(
        self,
        beam: int | None = None,
        *,
        length_normalise: bool = False,
        chunk_frames: int = CHUNK_FRAMES,
    ) -> Stream:
        """Starts to decode one recording whose frames arrive a few at a time.

        Args:
            beam: How many hypotheses a beam search keeps. By default the search is greedy.
            length_normalise: Rank the hypotheses by their score per token.
            chunk_frames: How many frames are gathered before they are searched.

        Returns:
            A stream to `feed` frames to. Its `finish` gives what `transcribe` would.

        Raises:
            ValueError: Says why the model cannot stream.
        """
        return Stream(self._search(beam, length_normalise), chunk_frames)

    @property
    def can_stream(self) -> bool:
        """Whether `stream` works. A bidirectional model, or a subclass, needs whole utterances."""
        try:
            streaming_network(self._search())
        except ValueError:
            return False
        return True

    @property
    def step_seconds(self) -> float:
        """The seconds per unit of `Hypothesis.frames`. Stored features count as 10 ms apart."""
        search = self._search()
        try:
            subsampling = search.network().subsampling
        except ValueError:
            shapes = [(1, n * PROBE_FRAMES, self.features.dimension) for n in (1, 2)]
            outputs = (search.encode(np.zeros(s, np.float32), np.array(s[1:2])) for s in shapes)
            short, long = (each.shape[1] for each, _ in outputs)
            subsampling = round(PROBE_FRAMES / (long - short))
        return self.features.frame_shift_ms / 1000 * subsampling

    def _search(self, beam: int | None = None, length_normalise: bool = False) -> Search:
        kind = TransducerSearch if isinstance(self.model, Transducer) else CTCSearch
        options = beam, length_normalise, self.max_symbols
        return kind(self.model, self.features, self.vocabulary, *options)


def stored_settings(network: Network) -> tuple[FeatureConfig, Vocabulary] | None:
    """The features and tokens that `as_network` gave it, if any."""
    if METADATA_KEY not in (metadata := network.metadata):
        return None
    stored = _Metadata.parse(metadata[METADATA_KEY], METADATA_KEY)
    return stored.features, stored.vocabulary
