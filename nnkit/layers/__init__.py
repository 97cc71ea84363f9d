"""Flax NNX modules. They own parameters and state, and leave the maths to `nnkit.functional`."""

from nnkit.layers.lstm import LSTM

__all__ = ["LSTM"]
