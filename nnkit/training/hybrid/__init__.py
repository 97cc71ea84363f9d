"""Frame-level training on Kaldi's pdf alignments, for a model that Kaldi's decoder then uses."""

from nnkit.training.hybrid.config import HybridConfig
from nnkit.training.hybrid.corpus import AlignedCorpus
from nnkit.training.hybrid.loop import train
from nnkit.training.hybrid.priors import write_counts
from nnkit.training.hybrid.start import prepare

__all__ = ["AlignedCorpus", "HybridConfig", "prepare", "train", "write_counts"]
