"""How training reports its progress."""

from typing import NamedTuple

from flax import nnx

from nnkit._core.scoring import FrameScore, WordErrors


class Evaluation(NamedTuple):
    """The loss per token, and the errors of greedy search or of minimum-risk training's beam.

    Attributes:
        risk: In minimum-risk training, the mean expected risk.
    """

    loss: float
    errors: WordErrors
    risk: float | None = None


class Monitor:
    """Hears how training goes. Override what you need. Losses are per token or labelled frame."""

    def start(self, model: nnx.Module, steps: int) -> None:
        """Called before the first of `steps` steps."""

    def resume(self, epoch: int, steps: int) -> None:
        """Called after `start`, if a checkpoint has already done `steps` steps."""

    def revert(self, rate_factor: float) -> None:
        """Called after an epoch that is undone, with what now multiplies the learning rate."""

    def baseline(self, validation: Evaluation) -> None:
        """Called before minimum-risk training, with the scores that it starts from."""

    def step(self, loss: float, frames: int) -> None:
        """Called after each step, with the number of frames that were not padding."""

    def epoch(self, epoch: int, loss: float, validation: Evaluation | None) -> None:
        """Called after each epoch of CTC or transducer training, counting from 1."""

    def hybrid_epoch(self, epoch: int, training: FrameScore, validation: FrameScore | None) -> None:
        """Called after each epoch of frame-level training, counting from 1."""
