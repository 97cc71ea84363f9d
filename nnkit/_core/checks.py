"""Checks on sizes and settings, with errors that name them."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
from jax.core import Tracer


def is_traced(*trees: object) -> bool:
    """Whether any of their arrays has no value yet, as under `jit`."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def check_size(name: str, size: int) -> None:
    if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
        raise ValueError(f"{name} is {size!r}, expected a positive integer.")


def check_divides(name: str, size: int, whole_name: str, whole: int) -> None:
    check_size(name, size)
    if whole % size:
        raise ValueError(f"{name} is {size}, expected a divisor of {whole_name}, {whole}.")


def check_range(
    name: str, value: float, least: float, most: float = math.inf, *, below: bool = False
) -> None:
    """`value` lies from `least` to `most`, or strictly `below` it. A traced value passes."""
    below = below or most == math.inf
    if not isinstance(value, Tracer) and not (
        least <= value < most or (value == most and not below)
    ):
        interval = f"[{least:g}, {most:g}{')' if below else ']'}"
        raise ValueError(f"{name} is {value}, expected a number in {interval}.")


def check_same_shapes(found: Any, expected: Any, message: str) -> None:
    """Two trees have one structure, and their arrays the same shapes."""
    # Only a stream's later chunks come here, so no other program waits for the import.
    import chex

    try:
        chex.assert_trees_all_equal_shapes(found, expected)
    except AssertionError as error:
        raise ValueError(message) from error


def check_permutation(column_map: Sequence[int], size: int) -> None:
    if not all(isinstance(column, Integral) for column in column_map):
        raise ValueError("column_map has entries that are not integers.")
    missing = sorted(set(range(size)) - set(column_map))
    if missing or len(column_map) != size:
        cause = f"it lacks {missing[0]}" if missing else f"it has {len(column_map)} entries"
        raise ValueError(f"column_map is not a permutation of 0 to {size - 1}: {cause}.")
