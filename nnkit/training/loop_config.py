"""The settings of the training loop, which every task shares."""

from typing import Literal

import pydantic

from nnkit._core.settings import Settings


class LoopConfig(Settings):
    """Each task's `training` section has these.

    Attributes:
        accumulate: How many batches' gradients are summed for each update.
        dtype: The type of the matrix products' operands. Weights stay float32.
        best_by: The validation score that picks the best model. In minimum-risk training, the
            loss is the expected risk.
        revert: After an epoch that is not the best, go back to the best, and multiply the
            learning rate by this.
        average: The final model is the mean of those of this many last epochs.
        most_skipped: This many non-finite steps in a row stop the run.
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


class MaskConfig(Settings):
    """SpecAugment's masks (Park et al., 2019), drawn anew every epoch.

    Attributes:
        masks: How many bands of features, and spans of frames, are set to the mean.
        mask_features: The widest band, as a share of the features.
        mask_frames: The longest span, as a share of the utterance.
    """

    masks: int = pydantic.Field(default=0, ge=0, le=16)
    mask_features: float = pydantic.Field(default=0.15, ge=0, le=1)
    mask_frames: float = pydantic.Field(default=0.1, ge=0, le=1)
