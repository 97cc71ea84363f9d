"""Turning a network's output into the scores that a decoder reads: priors, and scales."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from nnkit._core.errors import InputError
from nnkit.graph import Network
from nnkit.tables import read_counts

# As in nnet-forward: large enough to rule a pdf out, and small enough to square.
_RULED_OUT = float(np.sqrt(np.finfo(np.float32).max))


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores:
    """Says how to turn a network's output into scores, such as a decoder's log likelihoods.

    The steps are taken in the order of the attributes. By default nothing is changed.

    Attributes:
        apply_log: Takes the log first, for a network that gives probabilities.
        log_priors: One for each output, subtracted from every frame. `stored_log_priors` and
            `log_priors_from_counts` give them.
        prior_scale: Multiplies the log priors before they are subtracted.
        acoustic_scale: Multiplies the difference.
        apply_exp: Exponentiates the result.

    Raises:
        ValueError: A scale is NaN or infinite, or a log prior is NaN or minus infinity.
    """

    apply_log: bool = False
    log_priors: Float[np.ndarray, " pdfs"] | None = None
    prior_scale: float = 1.0
    acoustic_scale: float = 1.0
    apply_exp: bool = False

    def __post_init__(self) -> None:
        for name in ("prior_scale", "acoustic_scale"):
            if not np.isfinite(getattr(self, name)):
                raise ValueError(f"{name} is {getattr(self, name)}, expected a finite number.")
        if self.log_priors is not None and not np.greater(self.log_priors, -np.inf).all():
            raise ValueError(
                "log_priors has NaN or minus infinity, as from a prior of 0. Floor the priors, or "
                "use log_priors_from_counts."
            )


UNCHANGED = Scores()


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


def apply_scores(key: str, output: np.ndarray, scores: Scores) -> np.ndarray:
    """May change `output` in place. The result is finite."""
    if not np.isfinite(output).all():
        raise InputError(f"The output for utterance {key} has values that are NaN or infinite.")
    if scores.apply_log:
        if (output < 0).any():
            raise InputError(
                f"--apply-log needs probabilities, but the output for utterance {key} has "
                "negative values."
            )
        output = np.log(output + np.float32(1e-20))
    try:
        with np.errstate(over="raise", under="ignore"):
            if scores.log_priors is not None:
                output -= np.float32(scores.prior_scale) * scores.log_priors
            if scores.acoustic_scale != 1:
                output *= np.float32(scores.acoustic_scale)
    except FloatingPointError:
        raise InputError(
            f"The scores for utterance {key} overflow float32; lower --acoustic-scale or "
            "--prior-scale."
        ) from None
    if not scores.apply_exp:
        return output
    with np.errstate(over="ignore", under="ignore"):
        result = np.exp(output)
    if np.isinf(result).any():
        raise InputError(
            f"Utterance {key} has a score of {output.max():.4g}, whose exponential overflows "
            "float32; leave out --apply-exp, or lower --acoustic-scale."
        )
    return result
