"""A network's output for each utterance."""

import logging
from collections import deque
from collections.abc import Iterator

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from nnkit._core.checks import check_range, check_size
from nnkit._core.errors import InputError
from nnkit._core.sizes import ceil_div
from nnkit.graph import Network
from nnkit.inference.chunks import MAX_ADDED_FRAMES, WHOLE, Chunk, Chunking, cut_xvector_chunks
from nnkit.inference.normalisation import Cmvn
from nnkit.inference.runner import Runner
from nnkit.inference.scores import UNCHANGED, Scores, apply_scores
from nnkit.inference.utterances import Frames, Utterance, Utterances
from nnkit.tables import Blocks

logger = logging.getLogger(__name__)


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
        network: The network. It is run in inference mode, with the weights that it has at this
            call, and is not changed. Its arrays are not copied, so do not donate them to a
            training step before the last result is taken.
        utterances: Each is an `Utterance`, or a key with its features, `[frames, features]`.
            `open_utterances` reads them from Kaldi's tables.
        output: The node to compute; by default the main output.
        subsampling: Gives only every so many frames; by default as the network says.
        chunking: How utterances are cut. By default they are whole, but those with online
            i-vectors are cut into chunks of 50 frames.
        scores: The priors, scales, log and exponential that are applied to the output.
        cmvn: For a network that was trained with CMVN: the features' data directory, a function
            of a key and its frames that normalises them, or `"applied"` if they are normalised
            already. For utterances from `open_utterances` it may also be a table of statistics,
            and by default it is the directory of their `feats.scp`.
        dtype: The type of the matrix products, but for the last layer's; by default the layers'.

    Returns:
        Each key with its output, a float32 matrix, in the order of `utterances`. They are computed
        as they are asked for.

    Raises:
        ValueError: An option does not suit the network, or it needs `cmvn`.
        InputError: Names an utterance that does not suit the network, or gives NaN or infinity.

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import nnkit
        >>> from nnkit import inference, layers
        >>> g = nnkit.Builder(rngs=nnx.Rngs(0))
        >>> logits = g.layer(layers.Affine, g.input("input", 3), out_features=4)
        >>> _ = g.layer(layers.LogSoftmax, logits, tags="output")
        >>> features = {"a": np.ones((7, 3), np.float32), "b": np.ones((2, 3), np.float32)}
        >>> scores = inference.Scores(log_priors=np.log([0.1, 0.2, 0.3, 0.4]))
        >>> for key, matrix in inference.compute(g.build(), features.items(), scores=scores):
        ...     print(key, matrix.shape)
        a (7, 4)
        b (2, 4)
    """
    options = {"output": output, "subsampling": subsampling, "cmvn": cmvn, "dtype": dtype}
    outputs = compute_blocks(network, utterances, chunking=chunking, scores=scores, **options)
    return ((key, _joined(blocks)) for key, blocks in outputs)


def compute_blocks(
    network: Network,
    utterances: Utterances,
    *,
    output: str | None = None,
    subsampling: int | None = None,
    chunking: Chunking = WHOLE,
    scores: Scores = UNCHANGED,
    cmvn: Cmvn | None = None,
    dtype: DTypeLike | None = None,
) -> Iterator[tuple[str, Blocks]]:
    """Runs a network as `compute` does, but gives each output some rows at a time.

    A table's writer takes such blocks, so the output of a long recording is never all in memory.

    Args:
        network: The network, which is run in inference mode.
        utterances: Each is an `Utterance`, or a key with its features.
        output: The node to compute; by default the main output.
        subsampling: Gives only every so many frames; by default as the network says.
        chunking: How utterances are cut, as for `compute`.
        scores: The priors, scales, log and exponential that are applied to the output.
        cmvn: Where the statistics for CMVN are, as for `compute`.
        dtype: The type of the matrix products, as for `compute`.

    Returns:
        Each key with its float32 output, in the order of `utterances`. An output's rows can be
        read once, and only until the next output is asked for.

    Raises:
        ValueError: An option does not suit the network, or it needs `cmvn`.
        InputError: Names an utterance that does not suit the network, or gives NaN or infinity.
    """
    runner = Runner(network, utterances, output, subsampling, scores, cmvn, dtype)
    done = runner.batches.run(
        ((each.key, len(each.frames)), chunk)
        for each in map(runner.prepared, utterances)
        for chunk in runner.chunks(each, chunking)
    )

    def rows(key: str, missing: int, chunk: Chunk) -> Iterator[Frames]:
        while True:
            for block in chunk.output or ():
                missing -= len(block)
                yield apply_scores(key, block, scores)
            if not missing:
                return
            _, chunk = next(done)

    def outputs() -> Iterator[tuple[str, Blocks]]:
        for (key, frames), first in done:
            length = ceil_div(frames, runner.timing.subsampling)
            yield key, Blocks((length, runner.width), unread := rows(key, length, first))
            # Or what a caller leaves would be taken for the next utterance.
            deque(unread, maxlen=0)

    return outputs()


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
        scores: The priors, scales, log and exponential that are applied to the mean.
        cmvn: Where the statistics for CMVN are, as for `compute`.
        dtype: The type of the matrix products, as for `compute`.

    Returns:
        Each key with its float32 vector, in the order of `utterances`.

    Raises:
        ValueError: An option does not suit the network, or it needs `cmvn`.
        InputError: Names an utterance that is empty, does not suit the network, or gives NaN or
            infinity.
    """
    check_size("chunk_size", 1 if chunk_size is None else chunk_size)
    check_range("min_chunk_size", min_chunk_size, 0, MAX_ADDED_FRAMES)
    if not pad_input and (chunk_size or min_chunk_size) < min_chunk_size:
        raise ValueError(
            f"Without padding, chunks of {chunk_size} frames are all below the minimum chunk size "
            f"of {min_chunk_size}; lower that."
        )
    runner = Runner(network, utterances, output, 1, scores, cmvn, dtype)

    def chunks(utterance: Utterance) -> Iterator[tuple[tuple[str, int, int], Chunk]]:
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
        kept = utterance._replace(frames=frames[:total])
        for weight, chunk in cut_xvector_chunks(kept, size, min_chunk_size, runner.timing):
            yield (key, weight, total), chunk

    def means() -> Iterator[tuple[str, np.ndarray]]:
        mean, counted = np.zeros(runner.width), 0
        tagged = (chunk for each in utterances for chunk in chunks(runner.prepared(each)))
        for (key, weight, total), chunk in runner.batches.run(tagged):
            block = next(iter(chunk.output or ()))
            mean, counted = mean + weight / total * block[0], counted + weight
            if counted == total:
                yield key, apply_scores(key, mean.astype(np.float32), scores)
                mean, counted = np.zeros(runner.width), 0

    return means()
