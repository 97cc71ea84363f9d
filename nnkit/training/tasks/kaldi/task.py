"""The base of the tasks that train a network as Kaldi does."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import optax
from jaxtyping import Float

from nnkit import formats
from nnkit.formats.native.network_file import own_components
from nnkit.graph import Network
from nnkit.training.tasks.base import DatasetT, Task
from nnkit.training.tasks.kaldi.config import KaldiConfig
from nnkit.training.tasks.kaldi.dropout import schedules_by_component, set_proportions
from nnkit.training.tasks.kaldi.optimiser import optimiser_for
from nnkit.training.tasks.kaldi.training_copy import training_copy, with_weights_of

ConfigT = TypeVar("ConfigT", bound=KaldiConfig)


class KaldiTask(Task[ConfigT, DatasetT]):
    """Has Kaldi's optimiser, frozen layers and dropout schedules. A subclass adds data and a loss.

    Attributes:
        outputs: The outputs that the loss reads, which lose any final `Softmax` while they are
            trained; by default the main one. The layers of any others stay as they are.
    """

    outputs: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.start, Network):
            found = None if self.start is None else f"a {type(self.start).__name__}"
            raise ValueError(f"start is {found}, but a {self.config.task} run needs a network.")
        outputs = self.start.signature(self.outputs).outputs
        self.model = training_copy(self.start, outputs, self.config)
        self._schedules = schedules_by_component(self.config.training.dropout, self.model)

    def dropout(self, progress: float) -> dict[str, float]:
        """The scheduled proportions, for `inputs` to pass on to `dropout.applied` in the loss."""
        return {name: schedule(progress) for name, schedule in self._schedules.items()}

    def rates(self, epoch_updates: Sequence[int]) -> Float[np.ndarray, " updates"]:
        return self.config.training.rates(epoch_updates)

    def optimiser(self, rate: optax.Schedule) -> optax.GradientTransformation:
        return optimiser_for(self.model, self.config.training, rate, self.config.seed)

    def export(self, model: Network, progress: float) -> Network:
        trained = with_weights_of(model, self.start)
        set_proportions(trained, self.dropout(progress))
        return trained

    def save(self, trained: Network, path: Path) -> None:
        formats.save(trained, path)

    def load(self, path: Path) -> Network:
        return formats.load(path, custom=own_components(self.start))
