"""Hybrid training, as a task for the training loop."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from nnkit._core.errors import InputError
from nnkit._core.scoring import FrameScore
from nnkit.formats.recipe_files import COUNTS_FILE
from nnkit.graph import Network
from nnkit.training.augment import masked, utterance_rng
from nnkit.training.monitor import Monitor
from nnkit.training.prefetch import Prefetched
from nnkit.training.step import StepResult, Trainer
from nnkit.training.tasks.base import Validation
from nnkit.training.tasks.hybrid.batches import ChunkBatcher, FrameBatch, UtteranceBatcher
from nnkit.training.tasks.hybrid.config import HybridConfig
from nnkit.training.tasks.hybrid.corpus import AlignedCorpus
from nnkit.training.tasks.hybrid.loss import LossInputs, cross_entropy, first_carry, without_nan
from nnkit.training.tasks.hybrid.priors import prior_offsets, with_priors, write_counts
from nnkit.training.tasks.hybrid.start import prepare
from nnkit.training.tasks.kaldi.task import KaldiTask


class HybridTask(KaldiTask[HybridConfig, AlignedCorpus]):
    """Minimises the cross-entropy of each frame's pdf, on whole utterances or on streams."""

    config_type, metric_names = HybridConfig, ("accuracy",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._offsets = prior_offsets(self.start, self.corpus)
        signature, settings = self.model.signature(), self.config.training
        arguments = self.corpus, signature, settings.batch_size, self.team.share
        if settings.chunk_frames is None:
            self._batcher = UtteranceBatcher(*arguments)
            return
        if self.model.look_ahead(signature.output) is None:
            raise InputError(
                "training.chunk_frames needs a one-directional model, but this one reads whole "
                "utterances, as a BLSTM does. Leave it out."
            )
        self._batcher = ChunkBatcher(*arguments, settings.chunk_frames)
        self.carry = first_carry(self.model, self.batches(1)[0]())

    @classmethod
    def prepare(cls, config: HybridConfig, initial: Path | None, **options: Any) -> tuple:
        data: Any = config.data
        network, corpus, valid = prepare(config, data.train, data.valid, initial, **options)
        return config, corpus, valid, network

    def batches(self, epoch: int, augmented: bool = True) -> Sequence[Callable[[], FrameBatch]]:
        seed, masks = self.config.seed, self.config.augment

        def augment(index: int, frames: np.ndarray, longest: int) -> np.ndarray:
            rng = utterance_rng(seed, epoch, index)
            return masked(frames, masks, self.corpus.statistics.mean, rng)

        return self._batcher.makers((seed, epoch), augment if augmented and masks.masks else None)

    def steps(self, epoch: int) -> int:
        return self._batcher.steps((self.config.seed, epoch))

    def inputs(self, trainer: Trainer, batch: FrameBatch, progress: float) -> LossInputs:
        return LossInputs(self.team.split(batch), self.dropout(progress), self._offsets, self.carry)

    def loss(self, model: Network, inputs: LossInputs, key: PRNGKeyArray) -> tuple[Array, Any]:
        return cross_entropy(model, inputs, key)

    def finish_step(self, batch: FrameBatch, result: StepResult) -> Sequence[float]:
        sums, carry = result.aux
        self.carry = carry if result.finite else without_nan(carry)
        return jax.device_get(sums)

    def validate(self, trainer: Trainer, valid: AlignedCorpus, progress: float) -> Validation:
        # Always on whole utterances, as a decoder would run the model.
        size, shared = self.config.training.batch_size, (self.dropout(progress), self._offsets)
        makers = UtteranceBatcher(valid, self.model.signature(), size, self.team.share).makers()
        batches = self.team.in_lockstep(Prefetched(makers))
        sums = [trainer.infer(_validation_sums, batch, shared=shared) for batch in batches]
        loss, frames, correct = np.array(sums, np.float64).sum(axis=0).tolist()
        scores = FrameScore(loss / frames, correct / frames)
        metrics = {"valid_loss": scores.loss, "valid_accuracy": scores.accuracy}
        return Validation(scores.loss, 1 - scores.accuracy, metrics, scores)

    def report(self, monitor: Monitor, epoch: int, metrics: dict[str, float], scores: Any) -> None:
        monitor.hybrid_epoch(epoch, FrameScore(metrics["loss"], metrics["accuracy"]), scores)

    def export(self, model: Network, progress: float) -> Network:
        return with_priors(super().export(model, progress), self.corpus)

    def save(self, trained: Network, path: Path) -> None:
        write_counts(trained, self.corpus, path.with_name(COUNTS_FILE))
        super().save(trained, path)


def _validation_sums(network: Network, batch: FrameBatch, shared: tuple) -> tuple:
    _, (sums, _) = cross_entropy(network, LossInputs(batch, *shared), None)
    return sums
