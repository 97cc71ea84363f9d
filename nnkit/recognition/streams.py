"""One recording through a recogniser, a chunk at a time."""

import numpy as np

from nnkit._core.checks import check_size
from nnkit.data.features import Features
from nnkit.graph import Network
from nnkit.recognition.search import Search
from nnkit.transducer import Hypothesis

CHUNK_FRAMES = 1024


class Stream:
    """Decodes one recording as its frames arrive. `Recogniser.stream` makes one.

    It takes frames in any amounts, and searches them in chunks of one shape.

    Args:
        search: The model's search, which has seen nothing yet.
        chunk_frames: How many frames are gathered before they are searched.
    """

    def __init__(self, search: Search, chunk_frames: int):
        check_size("chunk_frames", chunk_frames)
        self._search, network = search, streaming_network(search)
        self._signature, self._network = network.signature(), network.compile(copy_weights=False)
        self._chunk = np.zeros((1, chunk_frames, search.features.dimension), np.float32)
        self._state = network.initial_state({self._signature.input: self._chunk})
        self._waiting, self._finished = 0, False

    def feed(self, frames: Features) -> None:
        """Adds the recording's next frames.

        Args:
            frames: Any number of frames, as a `[frames, features]` matrix.

        Raises:
            ValueError: The frames have another width, or the stream has finished.
        """
        _, size, dimension = self._chunk.shape
        if np.shape(frames)[1:] != (dimension,):
            raise ValueError(
                f"frames has shape {np.shape(frames)}, expected (frames, {dimension})."
            )
        if self._finished:
            raise ValueError("The stream has finished; start another for the next recording.")
        while len(frames):
            count = min(len(frames), size - self._waiting)
            self._chunk[0, self._waiting : self._waiting + count] = frames[:count]
            frames, self._waiting = frames[count:], self._waiting + count
            if self._waiting == size:
                self._run_chunk()

    def finish(self) -> tuple[str, ...]:
        """Ends the recording, and searches the frames that are left.

        Returns:
            The recording's words.
        """
        if not self._finished:
            self._finished = True
            self._run_chunk()
        return self.words

    @property
    def hypotheses(self) -> list[Hypothesis]:
        """The n-best list for the chunks so far."""
        return self._search.hypotheses()

    @property
    def words(self) -> tuple[str, ...]:
        """The best words for the chunks so far. A beam search may yet revise them."""
        return self._search.vocabulary.decode(self.hypotheses[0].tokens)

    def _run_chunk(self) -> None:
        lengths, final = np.array([self._waiting], np.int32), np.array([self._finished])
        inputs = {self._signature.input: self._chunk}
        result = self._network(inputs, lengths, state=self._state, final=final)
        # JAX may still be reading the old chunk.
        self._chunk, self._waiting, self._state = np.zeros_like(self._chunk), 0, result.state
        self._search.advance(result.outputs[self._signature.output], result.lengths)


def streaming_network(search: Search) -> Network:
    """Raises a `ValueError` that says why the model cannot stream."""
    if (network := search.network()).look_ahead() is None:
        raise ValueError(
            "The model cannot stream: it needs whole utterances, as a bidirectional one does."
        )
    return network
