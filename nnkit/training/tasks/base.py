"""The interface between the training loop and a kind of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit.training.config import TaskConfig
from nnkit.training.dataset import Dataset
from nnkit.training.devices import Team
from nnkit.training.monitor import Monitor
from nnkit.training.step import StepResult, Trainer

ConfigT = TypeVar("ConfigT", bound=TaskConfig)
DatasetT = TypeVar("DatasetT", bound=Dataset)


class Validation(NamedTuple):
    """A model's results on the validation set.

    Attributes:
        loss: What picks the best model under `training.best_by: loss`. Lower is better.
        errors: What picks it under `training.best_by: errors`. Lower is better.
        metrics: The numbers to log and to show, by name.
        scores: The task's own form of the results, which `Task.report` is given.
    """

    loss: float
    errors: float
    metrics: dict[str, float]
    scores: Any = None


@dataclass(eq=False)
class Task(ABC, Generic[ConfigT, DatasetT]):
    """A kind of training: its config, data, model, loss, optimiser and validation.

    `train` makes one for each run, from the class that `TASKS` has under the config's `task`.
    A subclass sets `model` in its `__post_init__`.

    Attributes:
        config: The run's settings, a `config_type`.
        corpus: The training set.
        valid: The validation set, if there is one.
        start: The model to train a copy of, or None for a new one. It is an `nnx.Module`, or has
            one as its `model`. A run resumes only from the same weights.
        team: The devices that train.
        config_type: The class that validates the task's YAML config.
        metric_names: Names for the sums that `finish_step` gives after the loss and the count.
            An epoch's line of the metrics has each, divided by the count.
        model: The module to train, in training mode.
        carry: Arrays that pass from one step to the next, and so belong in a checkpoint.
    """

    config_type: ClassVar[type[TaskConfig]]
    metric_names: ClassVar[tuple[str, ...]] = ()

    config: ConfigT
    corpus: DatasetT
    valid: DatasetT | None
    start: Any
    team: Team
    model: Any = field(init=False)
    carry: Any = field(init=False, default=None)

    @abstractmethod
    def __post_init__(self) -> None:
        """Sets `model`, and any first `carry`."""

    @property
    def validates_first(self) -> bool:
        """Whether the starting model is validated too, and so can be the best."""
        return False

    @classmethod
    @abstractmethod
    def prepare(cls, config: ConfigT, initial: Path | None, **options: Any) -> tuple:
        """Reads and checks the files that `nnkit train` was given.

        Args:
            config: The run's settings, whose `data` names the directories.
            initial: The model file to start from, if any.
            **options: `allow_commands`, `cache` and `team`, as for `load_corpora`.

        Returns:
            The `config`, `corpus`, `valid` and `start` of `train`. The config has any settings that
            the starting model fixes.

        Raises:
            InputError: A file or an utterance cannot be used.
        """

    @abstractmethod
    def batches(self, epoch: int, augmented: bool = True) -> Sequence[Callable[[], Any]]:
        """Plans an epoch. The seed and the epoch must fix each batch, whichever others are made.

        Args:
            epoch: Its number, from 1.
            augmented: False for the pass that gathers batch statistics.

        Returns:
            For each step, a function that makes its batch. A batch is a tree of arrays with the
            rows first. It has each row's frames as `lengths`, and its utterance as `indices`; a
            row that only fills the batch has 0 and -1.
        """

    def steps(self, epoch: int) -> int:
        """Counts an epoch's batches. Override it if that is quicker than planning them.

        Args:
            epoch: Its number, from 1.

        Returns:
            The length of `batches(epoch)`.
        """
        return len(self.batches(epoch))

    @abstractmethod
    def rates(self, epoch_updates: Sequence[int]) -> Float[np.ndarray, " updates"]:
        """Lists the learning rates of the whole run.

        Args:
            epoch_updates: The number of updates in each epoch.

        Returns:
            One rate for each update.
        """

    @abstractmethod
    def optimiser(self, rate: optax.Schedule) -> optax.GradientTransformation:
        """Builds the optimiser, for gradients that are summed over a batch.

        Args:
            rate: A schedule that gives the current step's learning rate.

        Returns:
            The transform. If its `update` takes extra arguments, it gets `sequences`, the number
            of rows that the gradient is summed over.
        """

    def inputs(self, trainer: Trainer, batch: Any, progress: float) -> Any:
        """Puts a batch on the devices, with anything else that `loss` needs.

        Args:
            trainer: Has the weights that the step is about to change.
            batch: One of `batches`.
            progress: The share of the run's steps that are done, from 0 to 1.

        Returns:
            The `inputs` of `loss`.
        """
        return self.team.split(batch)

    @abstractmethod
    def loss(self, model: Any, inputs: Any, key: PRNGKeyArray) -> tuple[Array, Any]:
        """Computes the loss to minimise, inside the jitted step.

        Args:
            model: The step's own copy of `self.model`.
            inputs: What `inputs` returned.
            key: The step's random key.

        Returns:
            The loss, summed over the batch, and any arrays that `finish_step` needs.
        """

    @abstractmethod
    def finish_step(self, batch: Any, result: StepResult) -> Sequence[float]:
        """Reads a step's result on the host, and moves `carry` on.

        Args:
            batch: The step's batch.
            result: Has the two results of `loss`, as `loss` and `aux`.

        Returns:
            The summed loss, the count that it is reported per (tokens or frames, say), and then a
            sum for each of `metric_names`.
        """

    @abstractmethod
    def validate(self, trainer: Trainer, valid: DatasetT, progress: float) -> Validation:
        """Scores the current model.

        Args:
            trainer: Its `infer` runs a function of the model in inference mode.
            valid: The validation set.
            progress: The share of the run's steps that are done, from 0 to 1.

        Returns:
            The results.
        """

    def report(self, monitor: Monitor, epoch: int, metrics: dict[str, float], scores: Any) -> None:
        """Calls any method that `Monitor` has for this task's epochs alone. By default none.

        Args:
            monitor: The run's monitor.
            epoch: The epoch that has ended, from 1.
            metrics: What `Monitor.epoch_metrics` is given.
            scores: Those of the epoch's `Validation`, or None if there was none.
        """

    @abstractmethod
    def export(self, model: Any, progress: float) -> Any:
        """Makes what a user gets from the module that is trained.

        Args:
            model: A copy of `self.model` with the current weights, which may be changed.
            progress: The share of the run's steps that are done, from 0 to 1.

        Returns:
            The trained model, in inference mode.
        """

    @abstractmethod
    def save(self, trained: Any, path: Path) -> None:
        """Writes a trained model.

        Args:
            trained: What `export` returned.
            path: The file, in the run's directory.
        """

    @abstractmethod
    def load(self, path: Path) -> Any:
        """Reads the model of a finished run.

        Args:
            path: A file that `save` wrote.

        Returns:
            The model, as `export` returned it.
        """
