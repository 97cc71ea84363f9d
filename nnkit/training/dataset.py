"""What the training loop needs of a task's data, whatever its labels are."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnkit.graph import RunningMoments
from nnkit.training.devices import Team

# Enough for a mean and a deviation, and few enough that a large corpus starts quickly.
MAX_SAMPLED = 4096


class Dataset(ABC):
    """Utterances' features, with labels of a kind that a subclass defines.

    `nnkit train` prints its `str`, which should say how large it is.

    Attributes:
        features: A sequence with each utterance's matrix, `[frames, features]`.
    """

    features: Any

    @property
    @abstractmethod
    def keys(self) -> Sequence[str]:
        """The utterances' keys, in the order of `features`."""

    @abstractmethod
    def _targets(self) -> Iterable[Any]:
        """All that training reads besides the features, as arrays or values that JSON can hold."""

    @property
    def fingerprint(self) -> str:
        """A SHA-256 digest that changes with any frame or label."""
        digest, known = hashlib.sha256(), getattr(self.features, "fingerprint", None)
        for part in self.features if known is None else [known], self._targets():
            for each in part:
                is_array = isinstance(each, np.ndarray)
                digest.update(each.tobytes() if is_array else json.dumps(each).encode())
        return digest.hexdigest()

    @cached_property
    def statistics(self) -> RunningMoments:
        """The features' `mean` and `inverse_deviation`, over at most 4,096 spread utterances."""
        count = min(size := len(self.features), MAX_SAMPLED)
        return RunningMoments.of(self.features[index * size // count] for index in range(count))


def cache_options(
    cache: str | Path | None, team: Team | None, allow_commands: bool
) -> dict[str, Any]:
    """The options of the feature cache, which a team's processes fill together."""
    options = {"folder": None if cache is None else Path(cache), "allow_commands": allow_commands}
    if team is None or cache is None:
        return options
    return options | {"share": (team.process, team.processes), "barrier": team.barrier}
