"""Optax transforms. They chain with any other, and import nothing else of nnkit."""

from nnkit.optim.components import add_l2, scale_by_component
from nnkit.optim.kaldi import UpdateOptions, kaldi_sgd, with_update_options
from nnkit.optim.limits import MaxChangeState, SkipState, max_change, max_norm, skip_non_finite
from nnkit.optim.momentum import clipped_momentum, kaldi_momentum
from nnkit.optim.orthogonal import semi_orthogonal, semi_orthogonal_step

__all__ = [
    "MaxChangeState",
    "SkipState",
    "UpdateOptions",
    "add_l2",
    "clipped_momentum",
    "kaldi_momentum",
    "kaldi_sgd",
    "max_change",
    "max_norm",
    "scale_by_component",
    "semi_orthogonal",
    "semi_orthogonal_step",
    "skip_non_finite",
    "with_update_options",
]
