"""The log priors that turn log posteriors into log likelihoods."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from nnkit.graph import Network
from nnkit.tables import read_counts

# As in nnet-forward: large enough to rule a pdf out, and small enough to square.
_RULED_OUT = float(np.sqrt(np.finfo(np.float32).max))


def stored_log_priors(network: Network) -> Float[np.ndarray, " pdfs"] | None:
    """Those of a `.mdl` file, or of hybrid training. A chain model's `.mdl` has `None`."""
    kaldi = network.metadata.get("kaldi", {})
    priors = np.asarray(kaldi.get("priors", ()), np.float32)
    if not priors.size and "transition_model" in kaldi:
        return None
    if not priors.size or not (priors > 0).all():
        raise ValueError(
            "has no priors." if not priors.size else "has priors that are not positive."
        )
    return np.log(priors)


def log_priors_from_counts(
    path: str | Path, floor: float = 1e-10, *, allow_commands: bool = False
) -> Float[np.ndarray, " pdfs"]:
    """Reads a vector of frame counts, and returns the log of each pdf's share of them.

    Args:
        path: The file of counts. A string may be anything that `tables.open_input` takes.
        floor: A pdf with a smaller share gets a log prior so large that it is ruled out.
        allow_commands: Whether `path` may be a shell command.
    """
    counts = read_counts(path, allow_commands=allow_commands)
    shares = counts / counts.sum()
    # Kaldi's floor is a float32, which decides for a share that equals it.
    return np.where(shares < np.float32(floor), _RULED_OUT, np.log(shares + 1e-20)).astype(
        np.float32
    )
