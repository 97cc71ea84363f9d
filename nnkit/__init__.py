"""A JAX toolkit for speech and sequences."""

from nnkit import algebra, functional, layers, optim
from nnkit.algebra import update_options
from nnkit.errors import InputError
from nnkit.functional import LSTMState, frame_mask
from nnkit.gradients import apply_stats, value_and_grad
from nnkit.layers import LSTM

__version__ = "0.1.0"

__all__ = [
    "LSTM",
    "InputError",
    "LSTMState",
    "algebra",
    "apply_stats",
    "frame_mask",
    "functional",
    "layers",
    "optim",
    "update_options",
    "value_and_grad",
]
