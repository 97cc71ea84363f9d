"""Giving a model its features normalised as they were in training."""

from collections.abc import Callable
from pathlib import Path

from nnkit.data import CmvnConfig
from nnkit.data.cmvn import cmvn_of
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
        return utterances.find_cmvn(config, cmvn).normalise
    if cmvn is None:
        raise ValueError(
            "The model was trained on features normalised with CMVN. Pass cmvn: their data "
            f"directory, or {APPLIED!r} if they are normalised already."
        )
    return read_cmvn(Path(cmvn), config, allow_commands=False).normalise
