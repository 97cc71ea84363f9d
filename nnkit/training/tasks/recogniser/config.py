"""The settings that CTC and transducer training share."""

from collections.abc import Sequence
from typing import Literal, Self, TypeVar

import numpy as np
import pydantic
from jaxtyping import Float

from nnkit._core.budget import check_values
from nnkit._core.errors import InputError
from nnkit.data import FeatureConfig, Vocabulary
from nnkit.data.tokens import Unit
from nnkit.functional import LSTMSpec
from nnkit.graph import Network
from nnkit.recognition import ModelConfig, Recogniser
from nnkit.recognition.recogniser import stored_settings
from nnkit.training.augment import AugmentConfig
from nnkit.training.config import DataConfig, LoopConfig, Seed, TaskConfig
from nnkit.transducer import Transducer


class TrainingConfig(LoopConfig):
    """AdamW, with a linear warm-up to `learning_rate`.

    Attributes:
        learning_rate: The peak rate.
        warmup: The share of the updates that the warm-up takes.
        schedule: How the rate then goes to `final_learning_rate`.
        final_learning_rate: Where a cosine, linear or exponential schedule ends.
        weight_decay: AdamW's decoupled weight decay.
        clip_norm: The bound on the global norm of the gradient of the mean loss per utterance.
    """

    learning_rate: float = pydantic.Field(default=2e-3, gt=0)
    warmup: float = pydantic.Field(default=0.1, ge=0, lt=1)
    schedule: Literal["cosine", "linear", "exponential", "inverse_sqrt", "constant"] = "cosine"
    final_learning_rate: float = pydantic.Field(default=0.0, ge=0)
    weight_decay: float = pydantic.Field(default=0.01, ge=0)
    clip_norm: float = pydantic.Field(default=5.0, gt=0)

    @pydantic.model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule == "exponential" and not self.final_learning_rate:
            raise ValueError("an exponential schedule needs a final_learning_rate above 0.")
        if self.schedule in ("inverse_sqrt", "constant") and self.final_learning_rate:
            raise ValueError(f"a schedule of {self.schedule} has no final_learning_rate.")
        return self

    def rates(self, updates: int) -> Float[np.ndarray, " updates"]:
        """Lists the learning rate of each of a run's `updates`."""
        peak, last = self.learning_rate, self.final_learning_rate
        rising = int(self.warmup * updates)
        after = np.arange(updates - rising)
        progress = after / len(after)
        decays = {
            "cosine": last + (peak - last) * (1 + np.cos(np.pi * progress)) / 2,
            "linear": peak + (last - peak) * progress,
            "exponential": peak * (last / peak) ** progress,
            "inverse_sqrt": peak * (1 + after / max(rising, 1)) ** -0.5,
            "constant": np.full(len(after), peak),
        }
        return np.concatenate([np.linspace(0, peak, rising, endpoint=False), decays[self.schedule]])


class RecogniserConfig(TaskConfig):
    """The settings that CTC and transducer training share.

    Attributes:
        seed: Fixes the first weights, the batches and the augmentation.
        data: The data directories.
        features: How features are computed from audio, or that they are read from a table.
        tokens: What transcripts are split into: `characters`, `words` or `pieces`.
        model: The LSTM encoder. It is unused when training starts from a model.
        augment: Random changes to the training utterances.
        training: The epochs, the batch size, the optimiser and its schedule.
    """

    seed: Seed = 0
    data: DataConfig = DataConfig()
    features: FeatureConfig = FeatureConfig()
    tokens: Unit = "characters"
    model: ModelConfig = ModelConfig()
    augment: AugmentConfig = AugmentConfig()
    training: TrainingConfig = TrainingConfig()

    @pydantic.model_validator(mode="after")
    def _check_size(self) -> Self:
        check_values(self._least_weights())
        return self

    def _encoder_spec(self) -> LSTMSpec:
        sizes = self.model.model_dump(include={"layers", "projection", "bidirectional", "merge"})
        in_features = self.features.dimension * self.model.stack_frames
        return LSTMSpec(in_features, self.model.hidden_features, **sizes)

    def _least_weights(self) -> int:
        """Without those for each token, which the data decides."""
        return self._encoder_spec().parameter_count

    def has_room(self, frames: int, labels: Sequence[int]) -> bool:
        """Says whether labels can be aligned with this many frames.

        Args:
            frames: The utterance's number of feature frames.
            labels: Its token ids.

        Returns:
            False if the loss would have no alignment to sum over.
        """
        return frames > 0 or not labels


ConfigT = TypeVar("ConfigT", bound=RecogniserConfig)


def checked_start(config: RecogniserConfig, start: object) -> Network | Recogniser:
    """A CTC recogniser is trained as its network, whether by CTC or as a transducer's encoder."""
    if isinstance(start, Network):
        return start
    if not isinstance(start, Recogniser):
        raise ValueError(
            f"start is a {type(start).__name__}, expected a Network or a Recogniser, as "
            "nnkit.load and nnkit.formats.load_recogniser return."
        )
    if not isinstance(start.model, Transducer):
        return start.as_network()
    if config.task != "transducer":
        raise InputError("It is a transducer, so the config needs 'task: transducer'.")
    return start


def config_for(config: ConfigT, start: Network | Recogniser) -> tuple[ConfigT, Vocabulary | None]:
    """Adapts a CTC or transducer config to the model that training starts from.

    Args:
        config: The run's settings.
        start: The model, which is then passed to `train` too.

    Returns:
        The config with the model's frame rate and, if it is a recogniser, its features and unit of
        tokens; and the vocabulary to pass to `load_corpora`, or None if the model has none.

    Raises:
        InputError: The config states other features or tokens than the model's, or the model is
            a transducer and the config is not.
    """
    changes, start = {}, checked_start(config, start)
    if isinstance(start, Network):
        changes["model"] = config.model.model_copy(update={"stack_frames": start.subsampling})
        stored = stored_settings(start)
    else:
        stored = start.features, start.vocabulary
        if "max_symbols" not in config.model_fields_set:
            changes["max_symbols"] = start.max_symbols
    if stored is None:
        return config.model_copy(update=changes), None
    features, vocabulary = stored
    # How audio is converted says nothing about the model, so it is the config's to choose.
    chosen = config.features.model_fields_set & {"channel", "resample"}
    features = features.model_copy(update={name: getattr(config.features, name) for name in chosen})
    own = {"features": features, "tokens": vocabulary.unit}
    stated = {
        "features": config.features.model_fields_set - chosen,
        "tokens": "tokens" in config.model_fields_set,
    }
    for name, value in own.items():
        if stated[name] and getattr(config, name) != value:
            raise InputError(f"The config's {name} differ from the model's; leave them out.")
    return config.model_copy(update=changes | own), vocabulary
