"""Limits on sizes, and rounding of whole numbers or arrays of them. It needs no JAX."""

from typing import Any

MAX_BEAM = 1024
"""The widest beam that a search takes."""


def ceil_div(numerator: Any, denominator: Any) -> Any:
    return (numerator + denominator - 1) // denominator


def round_up(value: Any, multiple: Any) -> Any:
    return ceil_div(value, multiple) * multiple
