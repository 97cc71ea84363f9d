"""Pure JAX functions. They own no state and import nothing else of nnkit."""

from nnkit.functional.lstm.api import (
    bidirectional_lstm,
    carry_state,
    lstm_cell,
    lstm_scan,
    stacked_lstm,
    stacked_lstm_step,
)
from nnkit.functional.lstm.cell import LSTMOptions, LSTMState, LSTMWeights
from nnkit.functional.lstm.layouts import (
    from_torch,
    pack_cudnn,
    pack_kaldi,
    to_torch,
    unpack_cudnn,
    unpack_kaldi,
)
from nnkit.functional.lstm.statistics import LSTMStatistics, lstm_statistics
from nnkit.functional.lstm.weights import LSTMSpec, LSTMStack, init_lstm
from nnkit.functional.moments import Moments, moments
from nnkit.functional.sequences import frame_mask

__all__ = [
    "LSTMOptions",
    "LSTMSpec",
    "LSTMStack",
    "LSTMState",
    "LSTMStatistics",
    "LSTMWeights",
    "Moments",
    "bidirectional_lstm",
    "carry_state",
    "frame_mask",
    "from_torch",
    "init_lstm",
    "lstm_cell",
    "lstm_scan",
    "lstm_statistics",
    "moments",
    "pack_cudnn",
    "pack_kaldi",
    "stacked_lstm",
    "stacked_lstm_step",
    "to_torch",
    "unpack_cudnn",
    "unpack_kaldi",
]
