"""Training a recogniser from data directories, and scoring its transcripts."""

from nnkit.training.config import Config, read_config
from nnkit.training.corpus import Corpus, load_corpora
from nnkit.training.loop import Evaluation, Monitor, train
from nnkit.training.scoring import WordErrors, word_errors
from nnkit.training.start import config_for

__all__ = [
    "Config",
    "Corpus",
    "Evaluation",
    "Monitor",
    "WordErrors",
    "config_for",
    "load_corpora",
    "read_config",
    "train",
    "word_errors",
]
