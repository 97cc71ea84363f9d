"""What the configs of all tasks have in common."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import pydantic

from nnkit._core.settings import Settings

Seed = Annotated[int, pydantic.Field(ge=0, lt=1 << 31)]


class DataConfig(Settings):
    """The data directories, relative to the working directory. The command line overrides them.

    Attributes:
        train: The directory to train on.
        valid: The directory to validate on after each epoch, if any.
    """

    train: Path | None = None
    valid: Path | None = None


class LoopConfig(Settings):
    """The settings of the training loop, which every task's `training` section has.

    Attributes:
        epochs: How many times training goes through the data.
        batch_size: The most utterances in a batch, over all devices.
        accumulate: How many batches' gradients are summed for each update.
        dtype: The type of the matrix products' operands. Weights stay float32.
        best_by: The validation score that picks the best model. In minimum-risk training, the
            loss is the expected risk.
        revert: After an epoch that is not the best, go back to the best, and multiply the
            learning rate by this. By default training never goes back.
        average: The final model is the mean of those of this many last epochs.
        most_skipped: This many non-finite steps in a row stop the run.
        checkpoint_minutes: The time between checkpoints; 0 writes one after every step.
        log_steps: Steps between lines of the metrics file.
    """

    epochs: int = pydantic.Field(default=20, ge=1, le=1_000_000)
    batch_size: int = pydantic.Field(default=32, ge=1)
    accumulate: int = pydantic.Field(default=1, ge=1)
    dtype: Literal["float32", "bfloat16"] = "float32"
    best_by: Literal["loss", "errors"] = "loss"
    revert: float | None = pydantic.Field(default=None, gt=0, le=1)
    average: int = pydantic.Field(default=1, ge=1)
    most_skipped: int = pydantic.Field(default=10, ge=1)
    checkpoint_minutes: float = pydantic.Field(default=5.0, ge=0)
    log_steps: int = pydantic.Field(default=10, ge=1)


class TaskConfig(Settings):
    """The base of every task's config.

    A subclass declares at least `task` (its name in the registry), `seed`, `data` (a `DataConfig`)
    and `training` (a `LoopConfig`). They are not inherited, since `run.json` lists each task's
    fields in that task's own order.

    Attributes:
        may_change: The settings that may differ when a run resumes. They cannot change a result,
            or what they lead to is compared instead: the data and the starting weights.
    """

    may_change: ClassVar[frozenset[str]] = frozenset(
        {"data.train", "data.valid", "training.checkpoint_minutes", "training.log_steps"}
    )

    if TYPE_CHECKING:
        task: Any
        seed: int
        data: Any
        training: Any

    def located_in(self, folder: Path) -> Self:
        """Resolves the paths that are relative to the config's file.

        Args:
            folder: The folder that has the file.

        Returns:
            The config, with those paths starting from `folder`.
        """
        return self
