"""A JAX toolkit for speech and sequences."""

import importlib
from typing import TYPE_CHECKING, Any

from nnkit import algebra, functional, graph, layers, optim, transducer
from nnkit.algebra import update_options
from nnkit.errors import InputError
from nnkit.functional import LSTMState, frame_mask
from nnkit.gradients import apply_stats, value_and_grad
from nnkit.graph import Builder, Network, NetworkState
from nnkit.layers import LSTM
from nnkit.transducer import Transducer, rnnt_loss

if TYPE_CHECKING:
    from nnkit import formats
    from nnkit.formats import load, save

__version__ = "0.3.0"

__all__ = [
    "LSTM",
    "Builder",
    "InputError",
    "LSTMState",
    "Network",
    "NetworkState",
    "Transducer",
    "algebra",
    "apply_stats",
    "formats",
    "frame_mask",
    "functional",
    "graph",
    "layers",
    "load",
    "optim",
    "rnnt_loss",
    "save",
    "transducer",
    "update_options",
    "value_and_grad",
]


def __getattr__(name: str) -> Any:
    # Model files need the audio and validation libraries, which are slow to import.
    if name not in ("formats", "load", "save"):
        raise AttributeError(f"module 'nnkit' has no attribute {name!r}")
    module = importlib.import_module("nnkit.formats")
    return module if name == "formats" else getattr(module, name)
