"""CTC decoding of one recording, as its frames arrive."""

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from nnkit._core.errors import NaNOutputError
from nnkit.ctc.search import GreedySearch, PrefixSearch
from nnkit.data import Vocabulary
from nnkit.graph import Network
from nnkit.recognition.streams import Stream


class CTCStream(Stream):
    """What `Recogniser.stream` returns."""

    def __init__(
        self,
        network: Network,
        dimension: int,
        vocabulary: Vocabulary,
        beam: int | None,
        chunk_frames: int,
    ):
        super().__init__(network, dimension, chunk_frames)
        self._vocabulary = vocabulary
        self._searcher = GreedySearch() if beam is None else PrefixSearch(beam)

    @property
    def words(self) -> tuple[str, ...]:
        return self._vocabulary.decode(self._searcher.best())

    def _search(self, outputs: Float[Array, "1 steps tokens"], steps: Int[Array, "1"]) -> None:
        log_probs = np.asarray(jax.nn.log_softmax(outputs))[0, : np.asarray(steps)[0]]
        if np.isnan(log_probs).any():
            raise NaNOutputError(0)
        self._searcher.advance(log_probs)
