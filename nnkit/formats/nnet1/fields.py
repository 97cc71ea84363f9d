"""One component as a file has it, and the terms in which `table` describes each type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
MAX_NESTING = 16
"""Of parallel components within one another."""


@dataclass
class Record:
    """A component. `kind` and the settings' names are Kaldi's tokens without their brackets.

    Attributes:
        summed: It is the 2015 BLSTM, whose directions are each full width, and are added.
    """

    kind: str
    in_features: int
    out_features: int
    settings: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    integers: tuple[int, ...] = ()
    branches: list[list["Record"]] = field(default_factory=list)
    summed: bool = False


Initialiser = Callable[[np.random.Generator, Mapping[str, float], Shape], np.ndarray]
"""Initial weights, given a prototype's options."""


class Weight(NamedTuple):
    """A matrix or a vector. If it is `labelled`, its name comes before it as a token."""

    name: str
    is_matrix: bool
    shape: Callable[[Record], Shape]
    initialise: Initialiser
    labelled: bool = False


@dataclass(frozen=True)
class ComponentType:
    """A type's fields, in the order of a file.

    Attributes:
        sizes: Integer settings, which have no default.
        settings: The other settings, with their defaults.
        has_integers: Its data is a vector of integers.
        has_branches: Its data is nested networks.
        options: What only a prototype gives, with the defaults.
        out_features: The output width that the other fields imply.
        layer: The layer that it becomes, if that needs only the input's width and `arguments`.
        arguments: By setting, the argument of its layer that has the same value.
    """

    sizes: tuple[str, ...] = ()
    settings: Mapping[str, float] = field(default_factory=dict)
    weights: tuple[Weight, ...] = ()
    has_integers: bool = False
    has_branches: bool = False
    options: Mapping[str, float] = field(default_factory=dict)
    out_features: Callable[[Record], int] = lambda record: record.in_features
    layer: type | None = None
    arguments: Mapping[str, str] = field(default_factory=dict)
