"""A transducer's search, as a recogniser runs it."""

from functools import partial
from typing import Any

from jaxtyping import Array, Float, Int

from nnkit.data import Batch
from nnkit.graph import Network
from nnkit.layers.structure import overrides
from nnkit.recognition.search import Search
from nnkit.transducer import Hypotheses, Hypothesis, Transducer, beam_search, greedy_search

# A wide beam gets fewer utterances at a time, so that memory stays level.
MAX_HYPOTHESES = 256
# Each new size of a stream's token axis is compiled anew, so it starts with room for an hour of
# characters, or for less if the beam is wide.
FIRST_CAPACITY = 1 << 16
MAX_FIRST_TOKENS = 1 << 19


class TransducerSearch(Search):
    _result: Hypotheses | None = None

    @property
    def batch_size(self) -> int:
        return min(super().batch_size, max(MAX_HYPOTHESES // (self.beam or 1), 1))

    def encode(self, features: Any, lengths: Any) -> tuple[Array, Array]:
        return self.model.encode(features, lengths)

    def network(self) -> Network:
        if overrides(self.model, Transducer, "encode"):
            raise ValueError(
                f"A {type(self.model).__name__} has its own encode, which a stream cannot run in "
                "chunks. Move that work into the encoder's network, or call transcribe."
            )
        if not isinstance(encoder := self.model.encoder, Network):
            raise ValueError(
                f"The encoder is a {type(encoder).__name__}, and a stream needs an nnkit.Network."
            )
        return encoder

    def lists(self, batch: Batch) -> list[list[Hypothesis]]:
        return self._jitted(recognise, batch.features, batch.lengths, *self._options).lists()

    def advance(self, outputs: Float[Array, "1 steps width"], steps: Int[Array, "1"]) -> None:
        state = self._result and self._result.state
        first = min(FIRST_CAPACITY, MAX_FIRST_TOKENS // (self.beam or 1))
        capacity = None if state else max(first, outputs.shape[1] * self.max_symbols)
        search = _search_for(*self._options)
        self._result = search(self.model, outputs, steps, state, max_tokens=capacity)

    def hypotheses(self) -> list[Hypothesis]:
        return [Hypothesis((), (), 0.0, 1.0)] if self._result is None else self._result.lists()[0]

    @property
    def _options(self) -> tuple[int | None, int, bool]:
        return self.beam, self.max_symbols, self.length_normalise


def recognise(model: Transducer, features: Any, lengths: Any, *options: Any) -> Hypotheses:
    """The encoder and a search, with no state kept. The options are `_search_for`'s."""
    return _search_for(*options)(model, *model.encode(features, lengths))._replace(state=None)


def _search_for(beam: int | None, max_symbols: int, length_normalise: bool) -> partial[Hypotheses]:
    if beam is None:
        return partial(greedy_search, max_symbols=max_symbols)
    options = {"max_symbols": max_symbols, "length_normalise": length_normalise}
    return partial(beam_search, beam=beam, **options)
