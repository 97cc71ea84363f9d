"""Connectionist temporal classification (CTC): the loss and its searches."""

from typing import TYPE_CHECKING

from nnkit._core.lazy import export_lazily
from nnkit.ctc.loss import ctc_loss
from nnkit.ctc.search import beam_search, greedy_search

__all__ = ["CTCModel", "ModelConfig", "Recogniser", "beam_search", "ctc_loss", "greedy_search"]

# These three are built on this package, so they are imported when they are first used.
if TYPE_CHECKING:
    from nnkit.recognition import CTCModel, ModelConfig, Recogniser
else:
    export_lazily(
        globals(), dict.fromkeys(["CTCModel", "ModelConfig", "Recogniser"], "nnkit.recognition")
    )
