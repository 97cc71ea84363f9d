"""The YAML configs of CTC and transducer training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import pydantic

from nnkit.ctc.model import steps_needed
from nnkit.data import FeatureConfig
from nnkit.data.tokens import Unit
from nnkit.encoder import ModelConfig
from nnkit.graph.grids import ceil_div
from nnkit.settings import Settings
from nnkit.transducer.architecture import MOST_SYMBOLS, JointConfig, PredictorConfig
from nnkit.transducer.search import MAX_BEAM, MAX_SYMBOLS


class DataConfig(Settings):
    """Data directories, relative to the working directory. The command line overrides them."""

    train: Path | None = None
    valid: Path | None = None


class AugmentConfig(Settings):
    """Random changes to each training utterance, drawn anew every epoch. All are off by default.

    Attributes:
        stretch: Changes the duration by up to this share.
        trim_frames: Cuts up to this many frames, and at most a quarter, off each end.
        gain_db: The standard deviation of a change in loudness.
        masks: How many bands of features, and spans of frames, are set to the mean.
        mask_features: The widest band, as a share of the features.
        mask_frames: The longest span, as a share of the utterance.
    """

    stretch: float = pydantic.Field(default=0.0, ge=0, le=0.5)
    trim_frames: int = pydantic.Field(default=0, ge=0, le=1000)
    gain_db: float = pydantic.Field(default=0.0, ge=0, le=60)
    masks: int = pydantic.Field(default=0, ge=0, le=16)
    mask_features: float = pydantic.Field(default=0.15, ge=0, le=1)
    mask_frames: float = pydantic.Field(default=0.1, ge=0, le=1)


class TrainingConfig(Settings):
    """AdamW, with a linear warm-up to `learning_rate` and a cosine decay to zero.

    Attributes:
        warmup: The share of the steps that the warm-up takes.
        clip_norm: The bound on the gradient's global norm.
    """

    epochs: int = pydantic.Field(default=20, ge=1)
    batch_size: int = pydantic.Field(default=32, ge=1)
    learning_rate: float = pydantic.Field(default=2e-3, gt=0)
    warmup: float = pydantic.Field(default=0.1, ge=0, lt=1)
    weight_decay: float = pydantic.Field(default=0.01, ge=0)
    clip_norm: float = pydantic.Field(default=5.0, gt=0)


class RecogniserConfig(Settings):
    """What CTC and transducer training have in common."""

    seed: int = pydantic.Field(default=0, ge=0, lt=1 << 31)
    data: DataConfig = DataConfig()
    features: FeatureConfig = FeatureConfig()
    tokens: Unit = "characters"
    model: ModelConfig = ModelConfig()
    augment: AugmentConfig = AugmentConfig()
    training: TrainingConfig = TrainingConfig()

    def has_room(self, frames: int, labels: Sequence[int]) -> bool:
        """Whether the labels can be aligned with this many frames."""
        return frames > 0 or not labels


class Config(RecogniserConfig):
    task: Literal["ctc"] = "ctc"

    def has_room(self, frames: int, labels: Sequence[int]) -> bool:
        return ceil_div(frames, self.model.stack_frames) >= steps_needed(labels)


class LossConfig(Settings):
    """The transducer's loss.

    Attributes:
        prune: The width of the pruned loss's band; by default the loss is exact.
        simple_weight: That of the simple joint's loss, beside the pruned one.
    """

    prune: int | None = pydantic.Field(default=None, ge=2, le=1024)
    simple_weight: float = pydantic.Field(default=0.5, gt=0)
    smoothing: float = pydantic.Field(default=0.25, ge=0, lt=1)
    fast_emit: float = pydantic.Field(default=0.0, ge=0, le=10)


class RiskConfig(Settings):
    """Minimum-risk training, which a `beam` turns on. See `Transducer.risk_loss`."""

    beam: int | None = pydantic.Field(default=None, ge=2, le=MAX_BEAM)
    rnnt_weight: float = pydantic.Field(default=0.01, ge=0)
    posterior_scale: float = pydantic.Field(default=1.0, gt=0)
    length_normalise: bool = False

    @pydantic.model_validator(mode="after")
    def _check_on(self) -> Self:
        if self.beam is None and self.model_dump(exclude_defaults=True):
            raise ValueError("beam is missing; it is what turns minimum-risk training on.")
        return self


class TransducerConfig(RecogniserConfig):
    """`model` is the encoder."""

    task: Literal["transducer"] = "transducer"
    predictor: PredictorConfig = PredictorConfig()
    joint: JointConfig = JointConfig()
    loss: LossConfig = LossConfig()
    mbr: RiskConfig = RiskConfig()
    max_symbols: int = pydantic.Field(default=MAX_SYMBOLS, ge=1, le=MOST_SYMBOLS)

    @pydantic.model_validator(mode="after")
    def _check_losses(self) -> Self:
        if self.mbr.beam and self.loss.prune:
            raise ValueError("mbr uses exact likelihoods; leave out loss.prune.")
        return self
