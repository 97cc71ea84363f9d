"""Training a recogniser from data directories, and scoring its transcripts."""

from nnkit._core.scoring import FrameScore, WordErrors, word_errors
from nnkit.training import hybrid
from nnkit.training.devices import Team
from nnkit.training.loop import train
from nnkit.training.monitor import Evaluation, Monitor
from nnkit.training.run import Run
from nnkit.training.signals import Interrupted
from nnkit.training.tasks import read_config
from nnkit.training.tasks.ctc import Config
from nnkit.training.tasks.recogniser.config import config_for
from nnkit.training.tasks.recogniser.corpus import Corpus, load_corpora
from nnkit.training.tasks.transducer import TransducerConfig

__all__ = [
    "Config",
    "Corpus",
    "Evaluation",
    "FrameScore",
    "Interrupted",
    "Monitor",
    "Run",
    "Team",
    "TransducerConfig",
    "WordErrors",
    "config_for",
    "hybrid",
    "load_corpora",
    "read_config",
    "train",
    "word_errors",
]
