"""Giving a model its features normalised as they were in training."""

from collections.abc import Callable
from pathlib import Path

from nnkit._core.errors import InputError
from nnkit.data.cmvn import CmvnConfig, apply_cmvn, cmvn_of
from nnkit.data.stored import FeatureTable
from nnkit.graph import Network
from nnkit.inference.pieces import Frames
from nnkit.tables import Lookup

APPLIED = "applied"
Normalise = Callable[[str, Frames], Frames]
Cmvn = str | Path | Normalise


def stored_cmvn(network: Network) -> CmvnConfig | None:
    """Returns how a network's features were normalised in training, or `None` if they were not."""
    return cmvn_of(network.metadata)


def normaliser(network: Network, cmvn: Cmvn | None) -> Normalise:
    config = stored_cmvn(network)
    if cmvn == APPLIED or (cmvn is None and config is None):
        return lambda key, frames: frames
    if config is None:
        raise ValueError(
            "The model does not say that it was trained with CMVN, so leave out cmvn. If it was, "
            "normalise the features with apply-cmvn."
        )
    if cmvn is None:
        raise ValueError(
            "The model was trained on features normalised with CMVN. Pass cmvn: their data "
            f"directory, or {APPLIED!r} if they are normalised already."
        )
    return cmvn if callable(cmvn) else directory_normaliser(config, cmvn, allow_commands=False)


def directory_normaliser(
    config: CmvnConfig, directory: str | Path, allow_commands: bool
) -> Normalise:
    table = FeatureTable(directory, config, allow_commands)
    table.check_shared()
    return table.normalise


def table_normaliser(config: CmvnConfig, statistics: Lookup, speakers: Lookup | None) -> Normalise:
    """The statistics are keyed by `speakers[key]` if the config is per speaker and has those."""

    def normalise(key: str, frames: Frames) -> Frames:
        owner = speakers[key] if config.per_speaker and speakers else key
        if config.per_speaker and not speakers and key not in statistics:
            raise InputError(
                f"{statistics.name}: has no entry for {key}; pass --utt2spk if it is by speaker."
            )
        found = statistics[owner]
        try:
            return apply_cmvn(frames, found, config.variances)
        except ValueError as error:
            raise InputError(f"{statistics.name}: the statistics for {key} {error}") from error

    return normalise
