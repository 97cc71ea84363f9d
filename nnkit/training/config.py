"""The YAML config of CTC training."""

from pathlib import Path
from typing import Literal

import pydantic

from nnkit.ctc import ModelConfig
from nnkit.data import FeatureConfig
from nnkit.data.tokens import Unit
from nnkit.settings import Settings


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


class Config(Settings):
    seed: int = pydantic.Field(default=0, ge=0, lt=1 << 31)
    data: DataConfig = DataConfig()
    features: FeatureConfig = FeatureConfig()
    tokens: Unit = "characters"
    model: ModelConfig = ModelConfig()
    augment: AugmentConfig = AugmentConfig()
    training: TrainingConfig = TrainingConfig()
    task: Literal["ctc"] = "ctc"
