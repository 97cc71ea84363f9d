"""A JAX toolkit for speech and sequences."""

from typing import TYPE_CHECKING

from nnkit._core.lazy import export_lazily

if TYPE_CHECKING:
    from nnkit import algebra, formats, functional, graph, layers, optim, transducer
    from nnkit._core.errors import InputError
    from nnkit.algebra import update_options
    from nnkit.formats import load, save
    from nnkit.functional import LSTMState, frame_mask
    from nnkit.graph import Builder, Network, NetworkState
    from nnkit.layers import LSTM
    from nnkit.layers.gradients import apply_stats, value_and_grad
    from nnkit.runtime import configure
    from nnkit.transducer import Transducer, rnnt_loss

__version__ = "0.5.0"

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
    "configure",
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

# A name is imported when it is first used, so that `nnkit --help` does not wait for JAX.
_HOMES = {
    "LSTM": "layers",
    "Builder": "graph",
    "InputError": "_core.errors",
    "LSTMState": "functional",
    "Network": "graph",
    "NetworkState": "graph",
    "Transducer": "transducer",
    "apply_stats": "layers.gradients",
    "configure": "runtime",
    "frame_mask": "functional",
    "load": "formats",
    "rnnt_loss": "transducer",
    "save": "formats",
    "update_options": "algebra",
    "value_and_grad": "layers.gradients",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:
    export_lazily(globals(), {name: f"nnkit.{home}" for name, home in _HOMES.items()})
