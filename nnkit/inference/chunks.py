"""Cutting an utterance into the chunks that are computed on their own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnkit._core.checks import check_range, check_size
from nnkit._core.errors import InputError
from nnkit._core.sizes import ceil_div, round_up
from nnkit.inference.utterances import Frames, Utterance

Context = tuple[int, int] | None
KALDI_FRAMES_PER_CHUNK = 50
# The most frames that an option may add to a chunk, as context or as padding.
MAX_ADDED_FRAMES = 10_000
# Online i-vectors may stop this many frames before their features do.
MAX_MISSING_FRAMES = 50


class Timing(NamedTuple):
    """What cutting has to know of a network.

    Attributes:
        context: The frames that an output needs before and after it.
        look_ahead: The frames after it that it can read; `None` if there is no limit.
        modulus: A chunk's size is rounded up to a multiple of this.
        ignores_context: A node, such as an LSTM, reads nothing outside a sequence.
    """

    context: tuple[int, int]
    look_ahead: int | None
    subsampling: int
    modulus: int
    ignores_context: bool


@dataclass(eq=False)
class Chunk:
    """A sequence of `length` input frames that is computed on its own, perhaps a whole utterance.

    Attributes:
        context: The frames that `frames` has before and after those. `None` if it is all there is.
        used: The output frames that are kept.
        output: Those frames, in blocks; `None` while the chunk waits for a batch.
    """

    frames: Frames
    length: int
    ivector: np.ndarray | None
    context: Context = None
    used: slice = field(default_factory=lambda: slice(None))
    output: Iterable[Frames] | None = None


@dataclass(frozen=True, kw_only=True)
class Chunking:
    """Says how to cut an utterance into chunks that are computed apart, as nnet3-compute does.

    With every default, an utterance is computed whole, unless it has online i-vectors.

    Attributes:
        frames_per_chunk: The input frames of a chunk, rounded up to a multiple of the subsampling
            and of the network's modulus. It is 50 if there are chunks and this is `None`.
        extra_left: The frames that a chunk gets before it, beyond the network's own context.
        extra_right: The frames that it gets after it, likewise.
        extra_left_initial: Replaces `extra_left` for an utterance's first chunk, unless `None`.
        extra_right_final: Replaces `extra_right` for its last chunk, unless `None`.
        batch: Gives every chunk the full size, as nnet3-compute-batch does. The last chunk then
            overlaps the one before it, and a short utterance is padded with its last frame.
        exact_final_context: With `batch`, leaves a short utterance unpadded.

    Raises:
        ValueError: A size is negative, or would add more than 10,000 frames to a chunk.
    """

    frames_per_chunk: int | None = None
    extra_left: int = 0
    extra_right: int = 0
    extra_left_initial: int | None = None
    extra_right_final: int | None = None
    batch: bool = False
    exact_final_context: bool = False

    def __post_init__(self) -> None:
        for name, frames in vars(self).items():
            if name.startswith("extra") and frames is not None:
                check_range(name, frames, 0, MAX_ADDED_FRAMES)
        if self.frames_per_chunk is not None:
            check_size("frames_per_chunk", self.frames_per_chunk)
            if self.batch and not self.exact_final_context:
                check_range("frames_per_chunk", self.frames_per_chunk, 1, MAX_ADDED_FRAMES)


WHOLE = Chunking()


def cut_chunks(utterance: Utterance, chunking: Chunking, timing: Timing) -> Iterator[Chunk]:
    """Cuts as nnet3-compute does. Each chunk takes the online i-vector at its middle."""
    frames = utterance.frames
    step, end = timing.subsampling, round_up(len(frames), timing.subsampling)
    size = round_up(chunking.frames_per_chunk or KALDI_FRAMES_PER_CHUNK, timing.modulus)
    for start in range(0, len(frames), size):
        left, right = chunking.extra_left, chunking.extra_right
        if not start and chunking.extra_left_initial is not None:
            left = chunking.extra_left_initial
        if start + size >= len(frames) and chunking.extra_right_final is not None:
            right = chunking.extra_right_final
        first, length = start, min(size, len(frames) - start)
        outputs = ceil_div(length, step)
        middle = start + (outputs - 1) * step // 2
        if chunking.batch:
            length = min(size, end) if chunking.exact_final_context else size
            first = min(start, max(end - size, 0))
            middle = min(first + length // step // 2 * step, len(frames) - 1)
        if timing.ignores_context:
            # The extra frames have to be part of the sequence, and their outputs are dropped.
            before = left // timing.modulus * timing.modulus
            first, length, left, right = first - before, before + length + right, left - before, 0
        elif chunking.batch:
            # That program counts the context from the chunk's end, not from its last output.
            right += step - 1
        context, unused = (timing.context[0] + left, timing.context[1] + right), start - first
        times = np.arange(first - context[0], first + length + context[1])
        used = slice(unused // step, unused // step + outputs)
        padded = frames.take(times, axis=0, mode="clip")
        yield Chunk(padded, length, _ivector_at(utterance, middle), context, used)


def cut_xvector_chunks(
    utterance: Utterance, size: int, min_size: int, timing: Timing
) -> Iterator[tuple[int, Chunk]]:
    """Yields each chunk's weight with it. Only a short one is padded; its first frame is time 0."""
    frames, (left, right) = utterance.frames, timing.context
    for start in range(0, len(frames), size):
        chunk = frames[start : start + size]
        lacking = max(max(min_size, right + 1) - len(chunk), 0)
        padded = np.pad(chunk, ((left + lacking // 2, lacking - lacking // 2), (0, 0)), "edge")
        if timing.look_ahead is not None:
            # The output at time 0 reads no further.
            padded = padded[: left + timing.look_ahead + 1 + right].copy()
        ivector = _ivector_at(utterance, start + (len(chunk) - 1) // 2)
        length = len(padded) - left - right
        yield len(chunk), Chunk(padded, length, ivector, timing.context, slice(1))


def _ivector_at(utterance: Utterance, frame: int) -> np.ndarray | None:
    key, _, ivectors, period = utterance
    if ivectors is None or ivectors.ndim == 1:
        return ivectors
    row = frame // period
    if not len(ivectors) or (row - len(ivectors) + 1) * period > MAX_MISSING_FRAMES:
        raise InputError(
            f"Utterance {key} has {len(ivectors)} online i-vectors, too few for frame {frame} at "
            f"a period of {period}."
        )
    return ivectors[min(row, len(ivectors) - 1)]
