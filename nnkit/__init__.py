"""A JAX toolkit for speech and sequences."""

from nnkit import functional, optim
from nnkit.errors import InputError
from nnkit.functional import LSTMState
from nnkit.layers import LSTM

__version__ = "0.1.0"

__all__ = ["LSTM", "InputError", "LSTMState", "functional", "optim"]
