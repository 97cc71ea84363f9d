"""Transducer decoding of one recording, as its frames arrive."""

from functools import partial

import numpy as np
from jaxtyping import Array, Float, Int

from nnkit._core.modules import copy_of
from nnkit.data import Vocabulary
from nnkit.layers.structure import overrides
from nnkit.recognition.streams import Stream
from nnkit.transducer.hypotheses import Hypotheses, Hypothesis
from nnkit.transducer.model import Transducer
from nnkit.transducer.search import beam_search, check_beam, greedy_search

# Each new size of the token axis is compiled anew, so it starts with room for an hour of
# characters, or for less if the beam is wide.
FIRST_CAPACITY = 1 << 16
MOST_FIRST_TOKENS = 1 << 19


class TransducerStream(Stream):
    """What `TransducerRecogniser.stream` returns."""

    def __init__(
        self,
        model: Transducer,
        dimension: int,
        vocabulary: Vocabulary,
        beam: int | None,
        max_symbols: int,
        length_normalise: bool,
        chunk_frames: int,
    ):
        check_beam(1 if beam is None else beam)
        if overrides(model, Transducer, "encode"):
            raise ValueError(
                f"A {type(model).__name__} has its own encode, which a stream cannot run in "
                "chunks. Move that work into the encoder's network, or call transcribe."
            )
        super().__init__(model.encoder, dimension, chunk_frames)
        model = copy_of(model, buffers=False)
        model.eval()
        search = greedy_search
        if beam is not None:
            search = partial(beam_search, beam=beam, length_normalise=length_normalise)
        self._searcher = partial(search, model, max_symbols=max_symbols)
        self._vocabulary, self._max_symbols = vocabulary, max_symbols
        self._capacity = min(FIRST_CAPACITY, MOST_FIRST_TOKENS // (beam or 1))
        self._result: Hypotheses | None = None

    @property
    def hypotheses(self) -> list[Hypothesis]:
        """The n-best list for the chunks so far."""
        return [Hypothesis((), (), 0.0, 1.0)] if self._result is None else self._result.lists()[0]

    @property
    def words(self) -> tuple[str, ...]:
        return self._vocabulary.decode(self.hypotheses[0].tokens)

    def _search(self, outputs: Float[Array, "1 steps width"], steps: Int[Array, "1"]) -> None:
        state = None if self._result is None else self._result.state
        longest = 0 if state is None else int(np.asarray(state.lengths).max())
        while self._capacity < longest + outputs.shape[1] * self._max_symbols:
            self._capacity *= 4
        self._result = self._searcher(outputs, steps, state, max_tokens=self._capacity)
