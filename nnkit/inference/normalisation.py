"""Giving a model its features normalised as they were in training."""

from collections.abc import Callable
from pathlib import Path

from nnkit._core.errors import InputError
from nnkit.data.cmvn import CmvnConfig, CmvnTable, cmvn_of
from nnkit.data.stored import read_cmvn
from nnkit.graph import Network
from nnkit.inference.utterances import Frames, TableUtterances, Utterances

APPLIED = "applied"
Normalise = Callable[[str, Frames], Frames]
Cmvn = str | Path | Normalise


def stored_cmvn(network: Network) -> CmvnConfig | None:
    """Finds how a network's features were normalised in training.

    Args:
        network: Any network. Only one that nnkit trained records its CMVN.

    Returns:
        The settings, or None if the network records no normalisation.
    """
    return cmvn_of(network.metadata)


def normaliser(network: Network, cmvn: Cmvn | None, utterances: Utterances) -> Normalise:
    """What the argument `cmvn` of `compute`, or its default, does to an utterance's frames."""
    config = stored_cmvn(network)
    if cmvn == APPLIED or (cmvn is None and config is None):
        return lambda key, frames: frames
    if config is None:
        raise ValueError(
            "The model does not say that it was trained with CMVN, so leave out --cmvn, or cmvn= "
            "in Python. If it was, normalise the features with apply-cmvn."
        )
    if callable(cmvn):
        return cmvn
    if isinstance(utterances, TableUtterances):
        return _statistics_for(utterances, config, cmvn).normalise
    if cmvn is None:
        raise ValueError(
            "The model was trained on features normalised with CMVN. Pass cmvn: their data "
            f"directory, or {APPLIED!r} if they are normalised already."
        )
    return read_cmvn(Path(cmvn), config, allow_commands=False).normalise


def _statistics_for(
    utterances: TableUtterances, config: CmvnConfig, cmvn: str | Path | None
) -> CmvnTable:
    if isinstance(cmvn, str) and not Path(cmvn).is_dir():
        speakers = utterances.speakers
        statistics = utterances.open_lookup(cmvn, "matrix")
        return CmvnTable(config, statistics, cmvn, speakers, speakers.name if speakers else "")
    if cmvn is not None:
        return read_cmvn(Path(cmvn), config, utterances.allow_commands)
    advice = (
        "The model was trained on features normalised with CMVN. Pass --cmvn=DIRECTORY for their "
        "data directory, --cmvn=scp:cmvn.scp with --utt2spk=ark:utt2spk, or --cmvn=applied if they "
        "are normalised already."
    )
    if utterances.directory is None:
        raise ValueError(advice)
    try:
        return read_cmvn(utterances.directory, config, utterances.allow_commands)
    except InputError as error:
        raise ValueError(f"{advice}\n{error}") from error
