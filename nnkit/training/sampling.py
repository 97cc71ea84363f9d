"""Small summaries of a corpus or a model."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnkit.data.features import Features

# Enough for a mean and a deviation, and few enough that a large corpus starts quickly.
MOST_SAMPLED = 4096


def sample_of(features: Sequence[Features]) -> Iterator[Features]:
    """Evenly spread utterances, or all if they are few."""
    count = min(len(features), MOST_SAMPLED)
    return (features[index * len(features) // count] for index in range(count))


def fingerprint_of(features: Sequence[Features], targets: Iterable[Any]) -> str:
    """It changes with any frame or target. `targets` are arrays, or values that JSON can hold."""
    digest, known = hashlib.sha256(), getattr(features, "fingerprint", None)
    for part in features if known is None else [known], targets:
        for each in part:
            is_array = isinstance(each, np.ndarray)
            digest.update(each.tobytes() if is_array else json.dumps(each).encode())
    return digest.hexdigest()


def signature_of(model: nnx.Module) -> tuple[float, float]:
    """The weights' norm and one projection. Unlike a digest, it survives rounding."""
    squares = projection = 0.0
    for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)):
        weights = np.nan_to_num(np.asarray(leaf, np.float64).ravel(), posinf=0, neginf=0)
        squares += weights @ weights
        projection += weights @ np.cos(np.arange(len(weights)))
    return float(np.sqrt(squares)), float(projection)


def same_signature(one: tuple[float, float] | None, other: tuple[float, float] | None) -> bool:
    if one is None or other is None:
        return one == other
    return np.allclose(one, other, rtol=0, atol=1e-5 * one[0])
