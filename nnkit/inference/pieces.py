"""Cutting an utterance into the pieces that are computed on their own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nnkit._core.checks import check_range, check_size
from nnkit._core.sizes import ceil_div, round_up

Frames = Float[np.ndarray, "frames features"]
KALDI_FRAMES_PER_CHUNK = 50
# The most frames that an option may add to a chunk, as context or as padding.
MOST_ADDED_FRAMES = 10_000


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


class Piece(NamedTuple):
    """A sequence of `length` input frames.

    Attributes:
        middle: The frame of the utterance whose online i-vector it takes.
        context: The frames that `frames` has before and after those. `None` if it is all there is.
        used: The output frames that are kept.
    """

    frames: Frames
    length: int
    middle: int = 0
    context: tuple[int, int] | None = None
    used: slice = slice(None)


@dataclass(frozen=True, kw_only=True)
class Chunking:
    """How nnet3-compute cuts an utterance into chunks, which are computed on their own.

    With every default, an utterance is computed whole, unless it has online i-vectors.

    Attributes:
        frames_per_chunk: The input frames of a chunk, rounded up to a multiple of the subsampling
            and of the network's modulus. It is 50 if there are chunks and this is `None`.
        extra_left: The frames that a chunk gets before it, beyond the network's own context.
        extra_right: The frames that it gets after it.
        extra_left_initial: Replaces `extra_left` for an utterance's first chunk.
        extra_right_final: Replaces `extra_right` for its last chunk.
        batch: Gives every chunk the full size, as nnet3-compute-batch does. The last chunk then
            overlaps the one before it, and a short utterance is padded with its last frame.
        exact_final_context: With `batch`, leaves a short utterance unpadded.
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
                check_range(name, frames, 0, MOST_ADDED_FRAMES)
        if self.frames_per_chunk is not None:
            check_size("frames_per_chunk", self.frames_per_chunk)
            if self.batch and not self.exact_final_context:
                check_range("frames_per_chunk", self.frames_per_chunk, 1, MOST_ADDED_FRAMES)


def chunks(frames: Frames, chunking: Chunking, timing: Timing) -> Iterator[Piece]:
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
        yield Piece(frames.take(times, axis=0, mode="clip"), length, middle, context, used)


def xvector_chunks(
    frames: Frames, size: int, min_size: int, timing: Timing
) -> Iterator[tuple[Piece, int]]:
    """Each with its weight. Only a short chunk is padded, and its first frame is time 0."""
    left, right = timing.context
    for start in range(0, len(frames), size):
        chunk = frames[start : start + size]
        lacking = max(max(min_size, right + 1) - len(chunk), 0)
        padded = np.pad(chunk, ((left + lacking // 2, lacking - lacking // 2), (0, 0)), "edge")
        if timing.look_ahead is not None:
            # The output at time 0 reads no further.
            padded = padded[: left + timing.look_ahead + 1 + right].copy()
        length, middle = len(padded) - left - right, start + (len(chunk) - 1) // 2
        yield Piece(padded, length, middle, timing.context, slice(1)), len(chunk)
