"""Looking at a corpus without reading all of it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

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
