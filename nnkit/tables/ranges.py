"""The rows and columns that a name such as `feats.ark:12[0:9,3:5]` selects."""

import re

import numpy as np

from nnkit._core.errors import InputError

# Like Kaldi, forgive a last row that was worked out from rounded times.
MAX_ROWS_OVERSHOT = 3
_WITH_RANGE = re.compile(r"(.+)\[([^\[\]]*)\]")
_SPAN = re.compile(r"\s*([0-9]{1,10})\s*:\s*([0-9]{1,10})\s*")


def split_range(name: str) -> tuple[str, str | None]:
    """The name without its range, and what is between the range's brackets."""
    parts = _WITH_RANGE.fullmatch(name)
    return (parts[1], parts[2]) if parts else (name, None)


def select(value: np.ndarray, ranges: str) -> np.ndarray:
    """The part that `first:last` or `first:last,first:last` names. The last is included."""
    shape, parts, slices = np.shape(value), ranges.split(","), []
    for part, size, overshoot in zip(parts, shape, (MAX_ROWS_OVERSHOT, 0), strict=False):
        if part.strip() == ":":
            slices.append(slice(None))
        elif span := _SPAN.fullmatch(part):
            first, last = int(span[1]), int(span[2])
            if first < size and first <= last < size + overshoot:
                slices.append(slice(first, last + 1))
    if len(slices) != len(parts):
        raise InputError(f"[{ranges}] is not a range within a value of shape {shape}.")
    return value[tuple(slices)].copy()
