"""One recording through a network, a chunk at a time: what CTC and transducer streams share."""

from abc import ABC, abstractmethod

import numpy as np
from jaxtyping import Array, Float, Int

from nnkit._core.checks import check_size
from nnkit._core.modules import copy_of
from nnkit.graph import Network

CHUNK_FRAMES = 1024


def can_stream(network: object) -> bool:
    return isinstance(network, Network) and network.look_ahead() is not None


class Stream(ABC):
    """Takes frames in any amounts, and searches them in chunks of one shape."""

    def __init__(self, network: object, dimension: int, chunk_frames: int):
        check_size("chunk_frames", chunk_frames)
        if not isinstance(network, Network):
            raise ValueError(
                f"The encoder is a {type(network).__name__}, and a stream needs an nnkit.Network."
            )
        if not can_stream(network):
            raise ValueError(
                "The model cannot stream: it needs whole utterances, as a bidirectional one does."
            )
        self._network = copy_of(network, buffers=False)
        self._network.eval()
        [self._input] = network.inputs_of(network.tagged("output"))
        self._chunk, self._waiting = np.zeros((1, chunk_frames, dimension), np.float32), 0
        self._state = self._network.initial_state({self._input: self._chunk})
        self._finished = False

    def feed(self, frames: Float[np.ndarray, "frames features"]) -> None:
        """Adds the recording's next frames."""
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
        """Ends the recording, and returns its words."""
        if not self._finished:
            self._finished = True
            self._run_chunk()
        return self.words

    @property
    @abstractmethod
    def words(self) -> tuple[str, ...]:
        """The best words for the chunks so far. A beam search may yet revise them."""

    @abstractmethod
    def _search(self, outputs: Float[Array, "1 steps width"], steps: Int[Array, "1"]) -> None:
        """Goes on with the network's next outputs."""

    def _run_chunk(self) -> None:
        lengths, final = np.array([self._waiting], np.int32), np.array([self._finished])
        result = self._network({self._input: self._chunk}, lengths, state=self._state, final=final)
        # JAX may still be reading the old chunk.
        self._chunk, self._waiting, self._state = np.zeros_like(self._chunk), 0, result.state
        [outputs] = result.outputs.values()
        self._search(outputs, result.lengths)
