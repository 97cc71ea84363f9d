"""Connectionist temporal classification (CTC): the loss and its searches."""

import importlib
from typing import TYPE_CHECKING

from nnkit.ctc.loss import ctc_loss
from nnkit.ctc.search import beam_search, greedy_search

__all__ = ["CTCModel", "ModelConfig", "Recogniser", "beam_search", "ctc_loss", "greedy_search"]

# These three are built on this package, so they are imported when they are first used.
if TYPE_CHECKING:
    from nnkit.recognition import CTCModel, ModelConfig, Recogniser
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'nnkit.ctc' has no attribute {name!r}")
        return getattr(importlib.import_module("nnkit.recognition"), name)
