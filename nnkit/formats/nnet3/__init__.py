"""Kaldi's nnet3 models and configs.

`table` describes each type of component once, for reading, writing and configs.
"""

from nnkit.formats.nnet3.config import read_nnet3_config
from nnkit.formats.nnet3.reading import read_nnet3
from nnkit.formats.nnet3.transitions import read_transition_model
from nnkit.formats.nnet3.writing import write_nnet3

__all__ = ["read_nnet3", "read_nnet3_config", "read_transition_model", "write_nnet3"]
