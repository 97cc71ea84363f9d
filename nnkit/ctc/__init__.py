"""Speech recognition with an LSTM and connectionist temporal classification."""

from nnkit.ctc.loss import ctc_loss
from nnkit.ctc.model import CTCModel
from nnkit.ctc.recogniser import Recogniser
from nnkit.ctc.search import beam_search, greedy_search
from nnkit.recognition.encoder import ModelConfig

__all__ = ["CTCModel", "ModelConfig", "Recogniser", "beam_search", "ctc_loss", "greedy_search"]
