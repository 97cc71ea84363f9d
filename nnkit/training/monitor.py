"""How training reports its progress."""

from collections.abc import Mapping
from typing import NamedTuple

from flax import nnx

from nnkit._core.scoring import FrameScore, WordErrors


class Evaluation(NamedTuple):
    """A recogniser's results on the validation set.

    Attributes:
        loss: The loss per token. A transducer's is exact, even if training prunes.
        errors: The word errors of greedy search, or of minimum-risk training's beam.
        risk: In minimum-risk training, the mean expected risk; otherwise None.
    """

    loss: float
    errors: WordErrors
    risk: float | None = None


class Monitor:
    """Receives callbacks as training goes. Each does nothing, so override those that you need.

    Losses are per token for a recogniser, and per labelled frame for a hybrid model.
    """

    def start(self, model: nnx.Module, steps: int) -> None:
        """Is called before the first step.

        Args:
            model: The module that is trained, with its starting weights.
            steps: The number of steps in the whole run.
        """

    def resume(self, epoch: int, steps: int) -> None:
        """Is called after `start`, if the run goes on from a checkpoint.

        Args:
            epoch: The epoch that the next step is in, from 1.
            steps: The steps that are already done.
        """

    def revert(self, rate_factor: float) -> None:
        """Is called after an epoch that `training.revert` undoes.

        Args:
            rate_factor: What multiplies the scheduled learning rate from now on.
        """

    def baseline(self, validation: Evaluation) -> None:
        """Is called before minimum-risk training, if there is a validation set.

        Args:
            validation: The starting model's results.
        """

    def step(self, loss: float, frames: int) -> None:
        """Is called after each step.

        Args:
            loss: The batch's mean loss; 0 if the step was skipped as not finite.
            frames: The batch's input frames, without padding.
        """

    def epoch_metrics(self, epoch: int, metrics: Mapping[str, float]) -> None:
        """Is called after each epoch of any task.

        Args:
            epoch: Its number, from 1. It is 0 for a validation before the first step.
            metrics: The losses and scores that the metrics file gets, such as `loss` and
                `valid_loss`. Epoch 0 has only those of validation.
        """

    def epoch(self, epoch: int, loss: float, validation: Evaluation | None) -> None:
        """Is called after each epoch of CTC or transducer training.

        Args:
            epoch: Its number, from 1.
            loss: The mean loss of its steps.
            validation: The results on the validation set, or None if there is none.
        """

    def hybrid_epoch(self, epoch: int, training: FrameScore, validation: FrameScore | None) -> None:
        """Is called after each epoch of hybrid training.

        Args:
            epoch: Its number, from 1.
            training: The mean loss and frame accuracy of its steps.
            validation: Those on the validation set, or None if there is none.
        """
