"""Cutting an utterance into the pieces that are computed on their own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nnkit.functional.checks import check_range, check_size
from nnkit.functional.sizes import round_up

Frames = Float[np.ndarray, "frames features"]
MAX_EXTRA_CONTEXT = 100_000


class Piece(NamedTuple):
    """Output frames from `start` on, for `length` input frames.

    Attributes:
        context: The frames that `frames` has before and after those. `None` if it is all there is.
    """

    frames: Frames
    start: int
    length: int
    context: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class Chunking:
    """nnet3-compute's options. By default an utterance is one piece.

    Attributes:
        extra_left_initial: For an utterance's first chunk, if not `extra_left`.
        extra_right_final: Likewise for its last.
    """

    frames_per_chunk: int | None = None
    extra_left: int = 0
    extra_right: int = 0
    extra_left_initial: int | None = None
    extra_right_final: int | None = None

    def __post_init__(self) -> None:
        for name, frames in vars(self).items():
            if frames is not None and name == "frames_per_chunk":
                check_size(name, frames)
            elif frames is not None:
                check_range(name, frames, 0, MAX_EXTRA_CONTEXT)

    def cut(self, frames: Frames, context: tuple[int, int], modulus: int) -> Iterator[Piece]:
        """`context` and `modulus` are the network's. A chunk is a whole number of periods."""
        if self == Chunking():
            yield Piece(frames, 0, len(frames))
            return
        size = round_up(self.frames_per_chunk or len(frames), modulus)
        for start in range(0, len(frames), size):
            left, right = self.extra_left, self.extra_right
            if not start and self.extra_left_initial is not None:
                left = self.extra_left_initial
            if start + size >= len(frames) and self.extra_right_final is not None:
                right = self.extra_right_final
            length, margins = (
                min(size, len(frames) - start),
                (context[0] + left, context[1] + right),
            )
            times = np.arange(start - margins[0], start + length + margins[1])
            yield Piece(frames.take(times, axis=0, mode="clip"), start, length, margins)


def xvector_pieces(
    frames: Frames, context: tuple[int, int], chunk_size: int | None, min_chunk_size: int
) -> Iterator[tuple[Piece, int]]:
    """Each with its weight. Only a short piece is padded, and its first frame is time 0."""
    for start in range(0, len(frames), chunk_size or len(frames)):
        chunk = frames[start : start + (chunk_size or len(frames))]
        lacking = max(min_chunk_size, context[1] + 1) - len(chunk)
        before, after = max(lacking // 2, 0), max(lacking - lacking // 2, 0)
        padded = np.pad(chunk, ((context[0] + before, after), (0, 0)), mode="edge")
        yield Piece(padded, start, len(padded) - sum(context), context), len(chunk)
