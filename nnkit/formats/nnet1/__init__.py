"""Kaldi's nnet1 models, feature transforms and prototypes.

Between a file and a network stands a list of `Record`s, one for each of the file's components.
`table` describes each type of component once, for reading, writing and prototypes.
"""

from nnkit.formats.nnet1.editing import with_transform, without_softmax
from nnkit.formats.nnet1.flattening import NotNnet1, is_expressible
from nnkit.formats.nnet1.prototype import read_prototype
from nnkit.formats.nnet1.reading import read_nnet1
from nnkit.formats.nnet1.writing import write_nnet1

__all__ = [
    "NotNnet1",
    "is_expressible",
    "read_nnet1",
    "read_prototype",
    "with_transform",
    "without_softmax",
    "write_nnet1",
]
