"""Kaldi's three lossy forms of a matrix.

All have a header with the least value, the span and the shape. CM2 and CM3 divide the span evenly
into two-byte and one-byte codes. CM stores four quantiles of each column as two-byte codes, then
column after column of one-byte codes that interpolate between them.
"""

import struct
from typing import Literal

import numpy as np

from nnkit.tables.source import Source

Form = Literal["CM", "CM2", "CM3"]
FORMS = ("CM", "CM2", "CM3")
HEADER = struct.Struct("<ffii")
_CODE_TYPES = {"CM2": np.dtype("<u2"), "CM3": np.dtype("u1")}
# The one-byte codes of a column's least value, its quartiles and its greatest value.
_KNOTS = np.array([0, 64, 192, 255])
# How much of each of those four there is in each code's value.
_SHARES = np.array([np.interp(np.arange(256), _KNOTS, row) for row in np.eye(4)], np.float32)
_TABLE_STARTS = 256 * np.arange(256)
# Looking a one-byte code up takes an index of eight.
_MAX_CODES_AT_ONCE = 1 << 24
# Below this many rows, the quantiles take more space than one-byte codes save.
_FEWEST_ROWS_FOR_QUANTILES = 9


def decompress(
    source: Source, form: str, least: float, span: float, rows: int, columns: int
) -> np.ndarray:
    """Reads the codes that follow a header."""
    what = f"a compressed {rows} x {columns} matrix"
    with np.errstate(over="ignore", invalid="ignore"):
        if form != "CM":
            return _dequantise(source.array(_CODE_TYPES[form], (rows, columns), what), least, span)
        quantiles = _dequantise(source.array("<u2", (columns, 4), what), least, span)
        return _interpolate(quantiles, source.array("u1", (columns, rows), what))


def _interpolate(quantiles: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Works out each column's 256 values, and then looks each code up."""
    if len(codes) > len(_TABLE_STARTS):
        cuts = range(len(_TABLE_STARTS), len(codes), len(_TABLE_STARTS))
        return np.hstack([*map(_interpolate, np.split(quantiles, cuts), np.split(codes, cuts))])
    if codes.size > _MAX_CODES_AT_ONCE:
        return np.vstack([_interpolate(quantiles, half) for half in np.array_split(codes, 2, 1)])
    places = np.add(codes.T, _TABLE_STARTS[: len(codes)], order="C")
    return (quantiles @ _SHARES).take(places, mode="wrap")


def default_form(matrix: np.ndarray) -> Form:
    return "CM" if len(matrix) >= _FEWEST_ROWS_FOR_QUANTILES else "CM2"


def compress(matrix: np.ndarray, form: Form) -> bytes:
    """The header and codes of a float32 matrix that is not empty."""
    least = matrix.min()
    with np.errstate(over="ignore", invalid="ignore"):
        span = matrix.max() - least or 1 + abs(least)
    if not np.isfinite(span):
        raise ValueError("a matrix with NaN or infinite values cannot be compressed.")
    header = HEADER.pack(least, span, *matrix.shape)
    if form != "CM":
        return header + _quantise(matrix, least, span, _CODE_TYPES[form]).tobytes()
    quarter, steps = len(matrix) // 4, np.arange(4)
    quantiles = np.sort(matrix, axis=0)[[0, quarter, 3 * quarter, -1]].T
    # The four codes must rise strictly, even in a constant column.
    lowered = _quantise(quantiles, least, span, np.dtype("<u2")) - steps
    marks = (np.maximum.accumulate(lowered, axis=1).clip(max=0xFFFF - 3) + steps).astype("<u2")
    knots = _dequantise(marks, least, span)
    codes = [np.interp(column, each, _KNOTS) for column, each in zip(matrix.T, knots, strict=True)]
    return header + marks.tobytes() + np.rint(codes).astype(np.uint8).tobytes()


def _quantise(values: np.ndarray, least: float, span: float, dtype: np.dtype) -> np.ndarray:
    # Kaldi rounds up only from just past the half.
    return ((values - least) / span * np.iinfo(dtype).max + np.float64(0.499)).astype(dtype)


def _dequantise(codes: np.ndarray, least: float, span: float) -> np.ndarray:
    return np.float32(least) + codes * np.float32(float(span) / (256**codes.itemsize - 1))
