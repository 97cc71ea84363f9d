"""Mean and variance normalisation with stored statistics, as Kaldi's apply-cmvn does it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pydantic

from nnkit._core.errors import InputError
from nnkit._core.settings import Settings
from nnkit.tables import Lookup

VARIANCE_FLOOR = 1e-20


class CmvnConfig(Settings):
    """Says how stored features are normalised with the statistics in a directory's cmvn.scp.

    By default they are not, and that file is not read.

    Attributes:
        means: Subtracts each feature's mean.
        variances: Also divides by each feature's standard deviation. It needs `means`.
        per_speaker: The statistics are keyed by the speakers in utt2spk, if there is one, and not
            by utterance.
    """

    means: bool = False
    variances: bool = False
    per_speaker: bool = True

    @pydantic.model_validator(mode="after")
    def _check_means(self) -> Self:
        if self.variances and not self.means:
            raise ValueError("variances can be normalised only with means; set means too.")
        return self


NO_CMVN = CmvnConfig()


def cmvn_of(metadata: Mapping[str, Any]) -> CmvnConfig | None:
    """How the features of a model with this metadata were normalised in training, if they were."""
    stored = metadata.get("cmvn") or metadata.get("recogniser", {}).get("features", {}).get("cmvn")
    config = CmvnConfig.parse(stored or {}, "the metadata's cmvn")
    return config if config.means else None


class CmvnTable(NamedTuple):
    """Statistics by speaker, if the config is per speaker and there are `speakers`, or by key.

    The names are those of the two tables, for errors. With no speakers, the second says what would
    give them.
    """

    config: CmvnConfig
    statistics: Mapping[str, np.ndarray] | Lookup
    name: str | Path
    speakers: Mapping[str, str] | Lookup | None
    speakers_name: str | Path

    def statistics_for(self, key: str) -> np.ndarray:
        owner, hint = key, ""
        if self.config.per_speaker and self.speakers is None:
            hint = f" If they are by speaker, they need {self.speakers_name}."
        elif self.config.per_speaker and self.speakers is not None:
            if key not in self.speakers:
                raise InputError(f"{self.speakers_name}: {key} has no speaker.")
            owner = self.speakers[key]
        if owner not in self.statistics:
            whose = key if owner == key else f"{owner}, the speaker of {key}"
            raise InputError(f"{self.name}: has no statistics for {whose}.{hint}")
        return self.statistics[owner]

    def normalise(self, key: str, frames: np.ndarray) -> np.ndarray:
        """Statistics are a row of sums that ends with the count, then a row of sums of squares."""
        statistics, variances = self.statistics_for(key), self.config.variances
        whose, columns = f"{self.name}: the statistics for {key}", frames.shape[1] + 1
        if statistics.shape != (2, columns) and (variances or statistics.shape != (1, columns)):
            raise InputError(f"{whose} have shape {statistics.shape}, expected {(2, columns)}.")
        count = statistics[0, -1]
        if not np.isfinite(statistics).all() or count < 1:
            raise InputError(
                f"{whose} must be finite and count at least one frame; the count is {count:g}."
            )
        moments = statistics[:, :-1].astype(np.float64) / count
        centred = frames - moments[0]
        if variances:
            centred /= np.sqrt(np.maximum(moments[1] - moments[0] ** 2, VARIANCE_FLOOR))
        return centred.astype(np.float32)
