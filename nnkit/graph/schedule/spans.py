"""Stretches of time, as functions of a sequence's length."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkit.functional.windows import Window


class Span(NamedTuple):
    """The times from `first` to `last`, either of which may be infinite.

    Rounding and subsampling repeat with some modulus. So `last` has one entry for each length
    below that, and a sequence that is longer by a multiple of it ends later by as much.
    """

    first: Any
    last: Any

    @classmethod
    def everywhere(cls, modulus: int) -> "Span":
        return cls(-np.inf, np.full(modulus, np.inf))

    @classmethod
    def sequence(cls, modulus: int) -> "Span":
        return cls(0.0, np.arange(modulus) - 1.0)

    def intersection(self, other: "Span") -> "Span":
        return Span(np.maximum(self.first, other.first), np.minimum(self.last, other.last))

    def hull(self, other: "Span") -> "Span":
        """The shortest span that covers both."""
        return Span(np.minimum(self.first, other.first), np.maximum(self.last, other.last))

    def read_by(self, read: Window) -> "Span":
        """The frames that `read` uses at these times."""
        modulus = len(self.last)
        if read.fixed:
            return Span(read.shift, np.arange(modulus) + float(max(read.shift, 0)))
        first, last = (np.floor(end / read.period) * read.period for end in self)
        used = Span(first + read.shifts[0], last + read.shifts[-1])
        return used.intersection(Span.sequence(modulus)) if read.inside else used

    def readable(self, read: Window) -> "Span":
        """The times at which these frames are enough for `read`."""
        assert read.required is not None
        first, last = (
            (end - shift) / read.period for end, shift in zip(self, read.required, strict=True)
        )
        return Span(np.ceil(first) * read.period, (np.floor(last) + 1) * read.period - 1)

    @property
    def beyond(self) -> np.ndarray:
        """How far the end is past the sequence's last frame."""
        return self.last + 1 - np.arange(len(self.last))

    @property
    def key(self) -> tuple:
        return float(self.first), self.last.tobytes()

    def stop(self, lengths: Any) -> Any:
        """One past the last time, which must be finite."""
        beyond = self.beyond.astype(np.int32)
        if (beyond == beyond[0]).all():
            return lengths + int(beyond[0])
        return lengths + table(beyond, lengths % len(beyond))


def table(values: np.ndarray, index: Any) -> Any:
    """`values[index]`, where `index` may be traced."""
    return jnp.asarray(values)[index] if isinstance(index, jax.Array) else values[index]
