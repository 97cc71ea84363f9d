"""Computes one long utterance as a stream, whose memory does not depend on the length."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from nnkit.inference.frozen import FrozenNetwork, full_precision
from nnkit.inference.utterances import Frames

logger = logging.getLogger(__name__)

STEP_FRAMES = 2048


def streamed(
    frozen: FrozenNetwork, frames: Frames, ivector: np.ndarray | None, subsampling: int
) -> Iterator[Frames]:
    """The network's one output, in blocks."""
    network = frozen.thawed()
    name, ivector_name, _ = network.signature()
    # Each step also gives the frames that an ending stream owes, which must not dominate it.
    size = max(STEP_FRAMES, network.look_ahead(subsampling=subsampling) or 0)
    logger.debug(f"Streaming {len(frames)} frames, {size} at a time.")
    inputs = {ivector_name: np.asarray(ivector, np.float32)[None]} if ivector_name else {}
    state = None
    for start in range(0, len(frames), size):
        length = min(size, len(frames) - start)
        inputs[name] = np.zeros((1, size, frames.shape[1]), np.float32)
        inputs[name][0, :length] = frames[start : start + length]
        lengths, final = np.array([length], np.int32), np.array([start + size >= len(frames)])
        with full_precision():
            if state is None:
                state = network.initial_state(inputs, subsampling=subsampling)
            outputs, counts, state = _step(subsampling, frozen, inputs, lengths, state, final)
        (output,) = outputs.values()
        yield np.asarray(output)[0, : np.asarray(counts)[0]].astype(np.float32)


@partial(jax.jit, static_argnums=0)
def _step(
    subsampling: int, frozen: FrozenNetwork, inputs: dict, lengths: Any, state: Any, final: Any
) -> Any:
    """With the state traced, the first step shares its program with the others."""
    return frozen.thawed()(inputs, lengths, state=state, subsampling=subsampling, final=final)
