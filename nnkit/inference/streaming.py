"""Computes one long utterance as a stream, whose memory does not depend on the length."""

import logging
from collections.abc import Iterator

import numpy as np

from nnkit.graph import Network
from nnkit.inference.batches import full_precision
from nnkit.inference.utterances import Frames

logger = logging.getLogger(__name__)

STEP_FRAMES = 2048


def streamed(
    network: Network, frames: Frames, ivector: np.ndarray | None, subsampling: int
) -> Iterator[Frames]:
    """Yields the network's one output, in blocks."""
    name, ivector_name, (output,) = network.signature()
    # Each step also gives the frames that an ending stream owes, which must not dominate it.
    size = max(STEP_FRAMES, network.look_ahead(subsampling=subsampling) or 0)
    logger.debug(f"Streaming {len(frames)} frames, {size} at a time.")
    inputs = {ivector_name: np.asarray(ivector, np.float32)[None]} if ivector_name else {}
    step, state = network.compile(copy_weights=False), None
    for start in range(0, len(frames), size):
        length = min(size, len(frames) - start)
        inputs[name] = np.zeros((1, size, frames.shape[1]), np.float32)
        inputs[name][0, :length] = frames[start : start + length]
        lengths, final = np.array([length], np.int32), np.array([start + size >= len(frames)])
        with full_precision():
            # Given a state, the first step shares its program with the others.
            if state is None:
                state = network.initial_state(inputs, subsampling=subsampling)
            outputs, counts, state = step(inputs, lengths, None, state, subsampling, final=final)
        yield np.asarray(outputs[output])[0, : np.asarray(counts)[0]].astype(np.float32)
