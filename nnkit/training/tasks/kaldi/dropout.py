"""Kaldi's dropout schedules, such as `0,0@0.2,0.5@0.5,0` or `lstm*=0,0.3,0 tdnn*=0.1,0`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from nnkit import layers
from nnkit._core.checks import is_traced
from nnkit._core.errors import InputError
from nnkit.graph import Network
from nnkit.graph.topology import matching

_SCHEDULED = layers.Dropout | layers.GeneralDropout | layers.DropoutMask | layers.InvertedDropout


class Schedule(NamedTuple):
    """Straight lines through `proportions`, at `points` between 0 and 1 of the way through."""

    points: tuple[float, ...]
    proportions: tuple[float, ...]

    def __call__(self, progress: float) -> float:
        return float(np.interp(progress, self.points, self.proportions))


def parse_schedules(text: str) -> list[tuple[str, Schedule]]:
    """Each pattern of component names with its schedule."""
    parts = (word.rpartition("=") for word in text.split())
    return [(pattern or "*", _parse(values)) for pattern, _, values in parts]


def schedules_by_component(text: str, network: Network) -> dict[str, Schedule]:
    """Where patterns overlap, the last holds."""
    names = [name for name, each in network.components.items() if isinstance(each, _SCHEDULED)]
    schedules = {}
    for pattern, schedule in parse_schedules(text):
        if not (matched := matching(names, pattern)):
            raise InputError(f"training.dropout: no dropout component matches {pattern!r}.")
        schedules |= dict.fromkeys(matched, schedule)
    return schedules


@contextmanager
def applied(network: Network, proportions: Mapping[str, Any]) -> Iterator[None]:
    """Sets the proportions for a call inside a step.

    They are put back, or the gradient would carry the traced ones to the model, as it does batch
    statistics.
    """
    own = set_proportions(network, proportions)
    yield
    set_proportions(network, own)


def set_proportions(network: Network, proportions: Mapping[str, Any]) -> dict[str, Any]:
    """In place, and returns the old ones. A traced one is data, so needs no new compilation."""
    old = {}
    for name, proportion in proportions.items():
        layer = network.components[name]
        attribute = "rate" if isinstance(layer, layers.InvertedDropout) else "proportion"
        old[name] = getattr(layer, attribute)
        wrap = nnx.data if is_traced(proportion) else nnx.static
        setattr(layer, attribute, wrap(proportion))
    return old


def _parse(text: str) -> Schedule:
    entries = [entry.partition("@") for entry in text.split(",")]
    implied = {len(entries) - 1: 1.0, 0: 0.0} | ({1: 0.5} if len(entries) == 3 else {})
    try:
        proportions = tuple(float(proportion) for proportion, _, _ in entries)
        points = tuple(float(at) if sign else implied[n] for n, (_, sign, at) in enumerate(entries))
    except (KeyError, ValueError):
        raise ValueError(
            f"{text!r} is not like '0,0@0.2,0.5@0.5,0': proportions, with @ on the inner ones."
        ) from None
    if not all(0 <= each < 1 for each in proportions):
        raise ValueError(f"{text!r} needs proportions of at least 0 and below 1.")
    if not (np.diff([0, *points, 1]) >= 0).all():
        raise ValueError(f"{text!r} needs points after @ that rise from 0 to 1.")
    return Schedule(points, proportions)
