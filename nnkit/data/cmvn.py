"""Mean and variance normalisation with stored statistics, as Kaldi's apply-cmvn does it."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pydantic
from jaxtyping import Float

from nnkit._core.settings import Settings

VARIANCE_FLOOR = 1e-20


class CmvnConfig(Settings):
    """What a data directory's cmvn.scp is used for. By default it is not read.

    Attributes:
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


def apply_cmvn(
    frames: Float[np.ndarray, "frames features"],
    statistics: Float[np.ndarray, "moments columns"],
    variances: bool,
) -> Float[np.ndarray, "frames features"]:
    """`statistics` has a row of sums that ends with the count, then a row of sums of squares."""
    columns = frames.shape[1] + 1
    if statistics.shape != (2, columns) and (variances or statistics.shape != (1, columns)):
        raise ValueError(f"have shape {statistics.shape}, expected {(2, columns)}.")
    count = statistics[0, -1]
    if not np.isfinite(statistics).all() or count < 1:
        raise ValueError(f"must be finite and count at least one frame; the count is {count:g}.")
    moments = statistics[:, :-1].astype(np.float64) / count
    centred = frames - moments[0]
    if variances:
        centred /= np.sqrt(np.maximum(moments[1] - moments[0] ** 2, VARIANCE_FLOOR))
    return centred.astype(np.float32)
