"""The settings that the tasks which follow Kaldi share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pydantic
from jaxtyping import Float

from nnkit._core.settings import Settings
from nnkit.data import CmvnConfig
from nnkit.formats.recipe_files import MAX_SUBSAMPLING
from nnkit.training.augment import MaskConfig
from nnkit.training.config import DataConfig, LoopConfig, Seed, TaskConfig
from nnkit.training.tasks.kaldi.dropout import parse_schedules

MAX_PDFS = 1 << 20


class KaldiDataConfig(DataConfig):
    """Data directories with stored features.

    Attributes:
        hold_out: The share of the training utterances to validate on, if there is no `valid`.
        cmvn: How the features are normalised; by default as the starting model's were.
    """

    hold_out: float = pydantic.Field(default=0.0, ge=0, le=0.5)
    cmvn: CmvnConfig = CmvnConfig()


class KaldiModelConfig(Settings):
    """Where the network comes from, and how it is changed before training.

    Attributes:
        definition: A network to draw anew, relative to the config. Other paths are like the data's.
        normalise: Puts the training set's normalisation in front of the `definition`.
        init: A model to start from instead.
        feature_transform: An nnet1 transform to put in front.
        replace_output: Starts the output layer afresh.
        pdfs: Its new size; by default the transition model's, or else the size that it has.
        freeze: Patterns of the nodes that are not trained.
        freeze_hidden: Trains only the output layer.
        subsampling: Input frames for each output frame; by default the model's own.
        transition_model: A Kaldi .mdl whose transition model converts transition ids, and is stored
            with the network.
    """

    definition: Path | None = None
    normalise: bool = False
    init: Path | None = None
    feature_transform: Path | None = None
    replace_output: bool = False
    pdfs: int | None = pydantic.Field(default=None, ge=1, le=MAX_PDFS)
    freeze: tuple[str, ...] = ()
    freeze_hidden: bool = False
    subsampling: int | None = pydantic.Field(default=None, ge=1, le=MAX_SUBSAMPLING)
    transition_model: Path | None = None

    @pydantic.model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.definition and self.init:
            raise ValueError("give one of definition and init.")
        if self.normalise and (self.feature_transform or not self.definition):
            raise ValueError("normalise is for a definition, with no feature_transform.")
        if self.pdfs and not self.replace_output:
            raise ValueError("pdfs sizes a new output layer; set replace_output too.")
        return self


class KaldiTrainingConfig(LoopConfig):
    """Kaldi's SGD, on a loss that is summed over frames.

    Attributes:
        epochs: How many times training goes through the data.
        batch_size: Utterances, or streams.
        chunk_frames: Trains on streams, with gradients that stop at each chunk of this length.
        optimiser: Whose rules: `nnkit.optim.kaldi_sgd` or `nnkit.optim.clipped_momentum`.
        learning_rate: One rate, or one for each epoch.
        final_learning_rate: What one rate decays to, geometrically.
        momentum: The share of each step that carries over to the next.
        max_change: The longest step of the whole model; 0 means any. By default it is 2 for nnet3,
            and for nnet1 only the steps of recurrent weights are limited.
        dropout: A schedule in Kaldi's syntax.
    """

    epochs: int = pydantic.Field(default=10, ge=1, le=1_000_000)
    batch_size: int = pydantic.Field(default=16, ge=1)
    chunk_frames: int | None = pydantic.Field(default=None, ge=1, le=100_000)
    optimiser: Literal["nnet3", "nnet1"] = "nnet3"
    learning_rate: tuple[pydantic.PositiveFloat, ...] = (1e-3,)
    final_learning_rate: pydantic.PositiveFloat | None = None
    momentum: float = pydantic.Field(default=0.0, ge=0, lt=1)
    max_change: float | None = pydantic.Field(default=None, ge=0)
    dropout: str = pydantic.Field(default="", coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _no_limit(cls, values: Any) -> Any:
        """Null would give the default limit, which is not what `none` says."""
        unlimited = isinstance(values, dict) and values.get("max_change") == "none"
        return values | {"max_change": 0.0} if unlimited else values

    @pydantic.field_validator("learning_rate", mode="before")
    @classmethod
    def _listed(cls, rates: Any) -> Any:
        return rates if isinstance(rates, list | tuple) else [rates]

    @pydantic.field_validator("dropout")
    @classmethod
    def _check_dropout(cls, text: str) -> str:
        parse_schedules(text)
        return text

    @pydantic.model_validator(mode="after")
    def _check_rates(self) -> Self:
        rates = len(self.learning_rate)
        if rates not in (1, self.epochs):
            raise ValueError(f"learning_rate has {rates} rates, expected 1 or {self.epochs}.")
        if rates > 1 and self.final_learning_rate:
            raise ValueError("final_learning_rate goes with one learning_rate, not with a list.")
        return self

    def rates(self, epoch_updates: Sequence[int]) -> Float[np.ndarray, " updates"]:
        """Lists the learning rate of each update, given how many each epoch has."""
        if len(self.learning_rate) != 1:
            return np.repeat(self.learning_rate, epoch_updates)
        first = self.learning_rate[0]
        return np.geomspace(first, self.final_learning_rate or first, sum(epoch_updates))


class KaldiConfig(TaskConfig):
    """The settings that the tasks which follow Kaldi share.

    Attributes:
        task: The task's name, which a subclass fixes.
        seed: Fixes a definition's first weights, the batches, the masks and dropout.
        data: The data directories, and their normalisation.
        model: Where the network comes from, and how it is changed before training.
        augment: SpecAugment's masks.
        training: The epochs, the batches, the optimiser and the dropout schedule.
    """

    may_change: ClassVar[frozenset[str]] = TaskConfig.may_change | {
        f"model.{name}"
        for name in ("definition", "init", "feature_transform", "pdfs", "transition_model")
    }

    task: Any
    seed: Seed = 0
    data: KaldiDataConfig = KaldiDataConfig()
    model: KaldiModelConfig = KaldiModelConfig()
    augment: MaskConfig = MaskConfig()
    training: KaldiTrainingConfig = KaldiTrainingConfig()

    def located_in(self, folder: Path) -> Self:
        if self.model.definition is None:
            return self
        model = self.model.model_copy(update={"definition": folder / self.model.definition})
        return self.model_copy(update={"model": model})
