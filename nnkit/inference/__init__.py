"""Running a network over many utterances, as Kaldi's nnet3-compute and nnet-forward do."""

from nnkit.inference.compute import compute, compute_xvectors
from nnkit.inference.normalisation import stored_cmvn
from nnkit.inference.pieces import Chunking
from nnkit.inference.priors import log_priors_from_counts, stored_log_priors
from nnkit.inference.runner import Utterance
from nnkit.inference.scores import Scores

__all__ = [
    "Chunking",
    "Scores",
    "Utterance",
    "compute",
    "compute_xvectors",
    "log_priors_from_counts",
    "stored_cmvn",
    "stored_log_priors",
]
