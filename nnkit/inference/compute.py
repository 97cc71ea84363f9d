"""A network's output for each utterance."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from nnkit._core.checks import check_range, check_size
from nnkit._core.errors import InputError
from nnkit.graph import Network
from nnkit.inference.batches import Task
from nnkit.inference.normalisation import Cmvn
from nnkit.inference.pieces import MOST_ADDED_FRAMES, Chunking, Frames, xvector_chunks
from nnkit.inference.runner import Runner, Utterance
from nnkit.inference.scores import Scores, scored
from nnkit.tables.writer import Blocks

logger = logging.getLogger(__name__)

WHOLE, UNCHANGED = Chunking(), Scores()
Utterances = Iterable[Utterance | tuple[str, Frames]]


def compute(
    network: Network,
    utterances: Utterances,
    *,
    output: str | None = None,
    subsampling: int | None = None,
    chunking: Chunking = WHOLE,
    scores: Scores = UNCHANGED,
    cmvn: Cmvn | None = None,
    dtype: DTypeLike | None = None,
) -> Iterator[tuple[str, Frames]]:
    """Runs a network on utterances, as nnet3-compute and nnet-forward do.

    It reads a bounded way ahead, to fill its batches. A long utterance is run as a stream if the
    network allows that, with the same result.

    Args:
        network: The network, which is run in inference mode.
        utterances: Each is an `Utterance`, or a key with its features.
        output: The node to compute; by default the main output.
        subsampling: Gives only every so many frames; by default as the network says.
        chunking: How utterances are cut. By default they are whole, but those with online
            i-vectors are cut into chunks of 50 frames.
        scores: The priors, scales, log and exponential that are applied to the output.
        cmvn: Required for a network that was trained with CMVN. It is the features' data
            directory, a function of a key and its frames that normalises them, or `"applied"` if
            they are normalised already.
        dtype: The type of the matrix products, but for the last layer's; by default the layers'.

    Returns:
        Each key with its output, a float32 matrix, in the order of `utterances`.

    Raises:
        InputError: Names an utterance that does not suit the network, or gives NaN or infinity.
    """
    runner = Runner(network, output, subsampling, dtype, cmvn, scores)
    return ((key, _joined(each)) for key, each in in_blocks(runner, utterances, chunking))


def in_blocks(
    runner: Runner, utterances: Utterances, chunking: Chunking
) -> Iterator[tuple[str, Blocks]]:
    """What `compute` gives, for a caller that need not hold a whole output."""
    prepared = map(runner.prepared, utterances)
    done = runner.batches.run(task for each in prepared for task in runner.tasks(each, chunking))

    def rows(task: Task) -> Iterator[Frames]:
        key, lacking = task.label
        while True:
            for block in task.output or ():
                lacking -= len(block)
                yield scored(key, block, runner.scores)
            if not lacking:
                return
            task = next(done)

    for first in done:
        key, length = first.label
        yield key, Blocks((length, runner.width), unread := rows(first))
        # Or what a caller leaves would be taken for the next utterance.
        deque(unread, maxlen=0)


def _joined(blocks: Blocks) -> Frames:
    """Filled as the blocks come, so that a long output is in memory only once."""
    joined, start = np.empty(blocks.shape, np.float32), 0
    for block in blocks.rows:
        joined[start : start + len(block)] = block
        start += len(block)
    return joined


def compute_xvectors(
    network: Network,
    utterances: Utterances,
    *,
    output: str | None = None,
    chunk_size: int | None = None,
    min_chunk_size: int = 100,
    pad_input: bool = True,
    scores: Scores = UNCHANGED,
    cmvn: Cmvn | None = None,
    dtype: DTypeLike | None = None,
) -> Iterator[tuple[str, Float[np.ndarray, " features"]]]:
    """Gives one vector for each utterance, as nnet3-xvector-compute does.

    The vector is the mean of each chunk's output at time 0, weighted by the chunks' frames.

    Args:
        network: The network, which is run in inference mode.
        utterances: Each is an `Utterance`, or a key with its features.
        output: The node to compute; by default the main output.
        chunk_size: The frames of a chunk; by default the whole utterance.
        min_chunk_size: A shorter chunk is padded to this size, with its first and last frames.
        pad_input: If false, a shorter chunk is left out instead. An utterance that then has no
            chunk is left out too, with a warning.
        scores: As for `compute`; it is applied to the mean.
        cmvn: As for `compute`.
        dtype: As for `compute`.

    Returns:
        Each key with its float32 vector, in the order of `utterances`.
    """
    check_size("chunk_size", 1 if chunk_size is None else chunk_size)
    check_range("min_chunk_size", min_chunk_size, 0, MOST_ADDED_FRAMES)
    if not pad_input and (chunk_size or min_chunk_size) < min_chunk_size:
        raise ValueError(
            f"Without padding, chunks of {chunk_size} frames are all below the minimum chunk size "
            f"of {min_chunk_size}; lower that."
        )
    runner = Runner(network, output, 1, dtype, cmvn, scores)

    def tasks(utterance: Utterance) -> Iterator[Task]:
        key, frames, *_ = utterance
        size = chunk_size or len(frames)
        if not pad_input and len(frames) < min_chunk_size:
            logger.warning(
                f"Utterance {key} is left out: it has {len(frames)} frames, and the minimum chunk "
                f"size is {min_chunk_size}."
            )
            return
        if not len(frames):
            raise InputError(f"Utterance {key} has no frames.")
        rest = len(frames) % size
        total = len(frames) - (rest if rest < min_chunk_size and not pad_input else 0)
        for piece, weight in xvector_chunks(frames[:total], size, min_chunk_size, runner.timing):
            yield Task((key, weight, total), piece, runner.vector_for(utterance, piece))

    def averaged(done: Iterator[Task]) -> Iterator[tuple[str, np.ndarray]]:
        mean, counted = np.zeros(runner.width), 0
        for task in done:
            (key, weight, total), block = task.label, next(iter(task.output or ()))
            mean, counted = mean + weight / total * block[0], counted + weight
            if counted == total:
                yield key, scored(key, mean.astype(np.float32), scores)
                mean, counted = np.zeros(runner.width), 0

    prepared = map(runner.prepared, utterances)
    return averaged(runner.batches.run(task for each in prepared for task in tasks(each)))
