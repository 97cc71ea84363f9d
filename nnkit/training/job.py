"""What the training loop needs to know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit.training.loop_config import LoopConfig
from nnkit.training.monitor import Monitor
from nnkit.training.step import Outcome, Trainer


class Tally(NamedTuple):
    """Sums over steps. `units` is what the loss is reported per: tokens, or labelled frames."""

    loss: float = 0.0
    units: float = 0.0
    correct: float = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally._make(mine + float(its) for mine, its in zip(self, other, strict=True))

    @property
    def mean_loss(self) -> float:
        return self.loss / max(self.units, 1)


class Validation(NamedTuple):
    """A task's own scores, the two that can pick the best model, and all for the metrics file."""

    scores: Any
    loss: float
    errors: float
    metrics: dict[str, float]


class Job(ABC):
    """A model, its data and its loss. A batch has `lengths` and `indices`, and the rows first.

    Attributes:
        keys: Of the training utterances, by index.
        fingerprints: Of the training set and any validation set.
        signature: Of the weights that training starts from, unless the seed alone gives them.
        carry: Arrays that pass from one step to the next, and so belong in a checkpoint.
        has_baseline: Whether to validate before the first step too.
    """

    model: nnx.Module
    settings: LoopConfig
    seed: int
    keys: Sequence[str]
    fingerprints: dict[str, str]
    signature: tuple[float, float] | None = None
    carry: Any = None
    has_baseline: bool = False

    @abstractmethod
    def batches(self, epoch: int, augmented: bool = True) -> Sequence[Callable[[], Any]]:
        """What makes each batch. With the seed, the epoch fixes them, whichever are made."""

    def steps(self, epoch: int) -> int:
        return len(self.batches(epoch))

    @abstractmethod
    def rates(self, epoch_updates: Sequence[int]) -> Float[np.ndarray, " updates"]: ...

    @abstractmethod
    def optimiser(self, rate: optax.Schedule) -> optax.GradientTransformation: ...

    @abstractmethod
    def inputs(self, trainer: Trainer, batch: Any, progress: float) -> Any:
        """What `loss` takes, on the devices. `progress` runs from 0 to 1."""

    @abstractmethod
    def loss(self, model: Any, inputs: Any, key: PRNGKeyArray) -> tuple[Array, Any]:
        """Summed over the batch, with anything that `finish_step` needs."""

    @abstractmethod
    def finish_step(self, batch: Any, outcome: Outcome) -> Tally: ...

    @abstractmethod
    def validate(self, trainer: Trainer, progress: float) -> Validation | None: ...

    @abstractmethod
    def report(self, monitor: Monitor, epoch: int, tally: Tally, scores: Any) -> dict[str, float]:
        """Tells the monitor of an epoch, and returns any more metrics of its training steps."""

    @abstractmethod
    def product(self, model: Any, progress: float) -> Any:
        """What a user gets, in inference mode."""

    @abstractmethod
    def save(self, product: Any, path: Path) -> None: ...

    @abstractmethod
    def load(self, path: Path) -> Any: ...
