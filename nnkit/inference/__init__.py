"""Running a network over many utterances, as Kaldi's nnet3-compute and nnet-forward do."""

from nnkit.inference.compute import Utterance, compute, compute_xvectors
from nnkit.inference.pieces import Chunking
from nnkit.inference.priors import log_priors_from_counts, stored_log_priors

__all__ = [
    "Chunking",
    "Utterance",
    "compute",
    "compute_xvectors",
    "log_priors_from_counts",
    "stored_log_priors",
]
