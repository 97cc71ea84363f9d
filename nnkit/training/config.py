"""The YAML configs of CTC and transducer training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pydantic
from jaxtyping import Float

from nnkit._core.budget import check_values
from nnkit._core.settings import Settings
from nnkit._core.sizes import ceil_div
from nnkit.ctc.model import steps_needed
from nnkit.data import FeatureConfig
from nnkit.data.tokens import Unit
from nnkit.functional import LSTMSpec
from nnkit.recognition.encoder import ModelConfig
from nnkit.training.loop_config import LoopConfig, MaskConfig
from nnkit.transducer.architecture import MOST_SYMBOLS, JointConfig, PredictorConfig
from nnkit.transducer.search import MAX_BEAM, MAX_SYMBOLS


class DataConfig(Settings):
    """Data directories, relative to the working directory. The command line overrides them."""

    train: Path | None = None
    valid: Path | None = None


class AugmentConfig(MaskConfig):
    """Random changes to each training utterance, drawn anew every epoch. All are off by default.

    Attributes:
        stretch: Changes the duration by up to this share.
        trim_frames: Cuts up to this many frames, and at most a quarter, off each end.
        warp_frames: SpecAugment's time warp: moves a point inside by up to this many frames.
        gain_db: The standard deviation of a change in loudness.
    """

    stretch: float = pydantic.Field(default=0.0, ge=0, le=0.5)
    trim_frames: int = pydantic.Field(default=0, ge=0, le=1000)
    warp_frames: int = pydantic.Field(default=0, ge=0, le=1000)
    gain_db: float = pydantic.Field(default=0.0, ge=0, le=60)


class TrainingConfig(LoopConfig):
    """AdamW, with a linear warm-up to `learning_rate`.

    Attributes:
        warmup: The share of the updates that the warm-up takes.
        schedule: How the rate then goes to `final_learning_rate`.
        clip_norm: The bound on the gradient's global norm.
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
        rising, peak, last = (
            int(self.warmup * updates),
            self.learning_rate,
            self.final_learning_rate,
        )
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


class RecogniserConfig(Settings):
    """What CTC and transducer training have in common."""

    seed: int = pydantic.Field(default=0, ge=0, lt=1 << 31)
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

    def _least_weights(self) -> int:
        predictor, width = self.predictor, self.predictor.features
        count = super()._least_weights()
        count += (self._encoder_spec().out_features + width) * self.joint.features
        count += (self.joint.rank or 0) * self.joint.features
        if predictor.kind == "lstm":
            spec = LSTMSpec(predictor.embedding_features or width, width, layers=predictor.layers)
            count += spec.parameter_count
        return count
