"""How training reports its progress."""

from typing import NamedTuple

from flax import nnx

from nnkit.training.scoring import FrameScore, WordErrors


class Evaluation(NamedTuple):
    """The CTC loss per token, and the errors of greedy search."""

    loss: float
    errors: WordErrors


class Monitor:
    """Hears how training goes. Override what you need. Losses are per token or labelled frame."""

    def start(self, model: nnx.Module, steps: int) -> None:
        """Called before the first of `steps` steps."""

    def step(self, loss: float, frames: int) -> None:
        """Called after each step, with the number of frames that were not padding."""

    def epoch(self, epoch: int, loss: float, validation: Evaluation | None) -> None:
        """Called after each epoch of CTC training, counting from 1."""

    def hybrid_epoch(self, epoch: int, training: FrameScore, validation: FrameScore | None) -> None:
        """Called after each epoch of frame-level training, counting from 1."""
