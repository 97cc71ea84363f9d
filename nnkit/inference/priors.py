"""The log priors that turn log posteriors into log likelihoods."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from nnkit.errors import InputError
from nnkit.graph import Network
from nnkit.tables import open_input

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


def log_priors_from_counts(path: Path, floor: float = 1e-10) -> Float[np.ndarray, " pdfs"]:
    """From a vector of frame counts. A pdf whose share is below `floor` is ruled out."""
    with open_input(path) as reader:
        counts = reader.vector().astype(np.float64)
    if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.sum() > 0):
        raise InputError(f"{path}: expected frame counts that are not negative, and not all 0.")
    shares = counts / counts.sum()
    return np.where(shares < floor, _RULED_OUT, np.log(shares + 1e-20)).astype(np.float32)
