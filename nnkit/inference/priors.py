"""The log priors that turn log posteriors into log likelihoods."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from nnkit.graph import Network
from nnkit.tables import read_counts

# As in nnet-forward: large enough to rule a pdf out, and small enough to square.
_RULED_OUT = float(np.sqrt(np.finfo(np.float32).max))


def stored_log_priors(network: Network) -> Float[np.ndarray, " pdfs"] | None:
    """Gives the log of the priors that a model carries, for `Scores.log_priors`.

    Args:
        network: One that was read from a `.mdl` file, or made by hybrid training.

    Returns:
        A float32 vector with an entry for each pdf. It is None for a `.mdl` file without priors,
        such as a chain model's, whose outputs a decoder takes as they are.

    Raises:
        ValueError: Any other network has no priors, or some are not positive.
    """
    kaldi = network.kaldi
    priors = np.asarray(kaldi.priors or (), np.float32)
    if not priors.size and kaldi.transition_model is not None:
        return None
    if not priors.size or not (priors > 0).all():
        fault = "priors that are not positive" if priors.size else "no priors"
        raise ValueError(f"The model has {fault}.")
    return np.log(priors)


def log_priors_from_counts(
    path: str | Path, floor: float = 1e-10, *, allow_commands: bool = False
) -> Float[np.ndarray, " pdfs"]:
    """Reads a vector of frame counts, and returns the log of each pdf's share of them.

    Args:
        path: The file of counts. A string may be anything that `tables.open_input` takes.
        floor: A pdf with a smaller share gets a log prior so large that it is ruled out.
        allow_commands: Whether `path` may be a shell command.

    Returns:
        A float32 vector with an entry for each pdf, for `Scores.log_priors`.

    Raises:
        InputError: The file cannot be read, or its counts are negative, infinite or all zero.
    """
    counts = read_counts(path, allow_commands=allow_commands)
    shares = counts / counts.sum()
    # Kaldi's floor is a float32, which decides for a share that equals it.
    return np.where(shares < np.float32(floor), _RULED_OUT, np.log(shares + 1e-20)).astype(
        np.float32
    )
