"""Running a network over many utterances, as Kaldi's nnet3-compute and nnet-forward do."""

from nnkit.inference.chunks import Chunking
from nnkit.inference.compute import compute, compute_blocks, compute_xvectors
from nnkit.inference.models import load_model
from nnkit.inference.normalisation import stored_cmvn
from nnkit.inference.scores import Scores, log_priors_from_counts, stored_log_priors
from nnkit.inference.utterances import Utterance, open_utterances

__all__ = [
    "Chunking",
    "Scores",
    "Utterance",
    "compute",
    "compute_blocks",
    "compute_xvectors",
    "load_model",
    "log_priors_from_counts",
    "open_utterances",
    "stored_cmvn",
    "stored_log_priors",
]
