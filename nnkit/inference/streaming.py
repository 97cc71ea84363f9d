"""Computes one long utterance as a stream, whose memory does not depend on the length."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnkit.graph import Network
from nnkit.inference.batches import full_precision
from nnkit.inference.pieces import Frames

STEP_FRAMES = 2048


def streamed(
    network: Network, name: str, frames: Frames, others: dict[str, Any], subsampling: int
) -> Iterator[Frames]:
    """The network's one output in blocks. `frames` is the input `name`; `others` are vectors."""
    # Each step has room for the frames that an ending stream owes, which must not dominate it.
    size = max(STEP_FRAMES, network.look_ahead(subsampling=subsampling) or 0)
    graph, weights = nnx.split(network)
    vectors, state = {key: np.asarray(x, np.float32)[None] for key, x in others.items()}, None
    for start in range(0, len(frames), size):
        length = min(size, len(frames) - start)
        chunk = np.zeros((1, size, frames.shape[1]), np.float32)
        chunk[0, :length] = frames[start : start + length]
        inputs, final = vectors | {name: chunk}, np.array([start + size >= len(frames)])
        with full_precision():
            if state is None:
                state = network.initial_state(inputs, subsampling=subsampling)
            lengths = np.array([length], np.int32)
            outputs, counts, state = _step(
                graph, subsampling, weights, inputs, lengths, state, final
            )
        (output,) = outputs.values()
        yield np.asarray(output)[0, : np.asarray(counts)[0]].astype(np.float32)


@partial(jax.jit, static_argnums=(0, 1))
def _step(
    graph: Any, subsampling: int, weights: Any, inputs: dict, lengths: Any, state: Any, final: Any
) -> Any:
    """With the state traced, the first step shares its program with the others."""
    network = nnx.merge(graph, weights, copy=True)
    return network(inputs, lengths, state=state, subsampling=subsampling, final=final)
