"""From features to words: a recogniser is a front end, a model and a search."""

from nnkit.recognition.ctc import CTCModel
from nnkit.recognition.encoder import ModelConfig
from nnkit.recognition.recogniser import Recogniser
from nnkit.recognition.streams import Stream

__all__ = ["CTCModel", "ModelConfig", "Recogniser", "Stream"]
