"""Rounding whole numbers, or arrays of them."""

from typing import Any


def ceil_div(numerator: Any, denominator: Any) -> Any:
    return (numerator + denominator - 1) // denominator


def round_up(value: Any, multiple: Any) -> Any:
    return ceil_div(value, multiple) * multiple
