"""The base of the tasks that train a recogniser on transcripts."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import optax
from flax import nnx
from jaxtyping import Float

from nnkit._core.errors import InputError
from nnkit._core.scoring import word_errors
from nnkit.algebra import update_options
from nnkit.data import Batch, Batcher
from nnkit.data.batching import DECODING_BUCKET
from nnkit.formats import load_recogniser, save_recogniser
from nnkit.formats.models import read_trainable
from nnkit.formats.native.network_file import own_components
from nnkit.graph import Network
from nnkit.optim import with_update_options
from nnkit.recognition.encoder import set_normalisation
from nnkit.training.augment import Augmenter
from nnkit.training.monitor import Evaluation, Monitor
from nnkit.training.prefetch import Prefetched
from nnkit.training.step import StepResult, Trainer
from nnkit.training.tasks.base import Task, Validation
from nnkit.training.tasks.recogniser.config import ConfigT, checked_start, config_for
from nnkit.training.tasks.recogniser.corpus import Corpus, load_corpora

Infer = Callable[..., Any]
"""`infer(function, *arrays)` is `function(model, *arrays)`, in inference mode, on the host."""


class BatchScores(NamedTuple):
    """A validation batch's results, by row."""

    losses: Float[np.ndarray, " batch"]
    hypotheses: list[Any]
    risks: Float[np.ndarray, " batch"] | None = None


class RecogniserTask(Task[ConfigT, Corpus]):
    """Has the batches, AdamW and word errors. A subclass adds the model, its loss and a search."""

    def __post_init__(self) -> None:
        if self.start is not None:
            self.start = checked_start(self.config, self.start)
        self._batcher = self._batcher_of(self.corpus)
        self.model = self.build_model(nnx.Rngs(self.config.seed))
        self.model.train()

    @abstractmethod
    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        """A new model, or a copy of `self.start`."""

    @abstractmethod
    def score(self, infer: Infer, batch: Batch, corpus: Corpus) -> BatchScores:
        """The losses and best hypotheses of a batch of `corpus`."""

    def normalise(self, encoder: Network) -> None:
        """Makes a built-in encoder give the training features zero mean and unit variance."""
        seen = self.corpus.statistics
        set_normalisation(encoder, seen.mean, seen.inverse_deviation)

    def precomputed(self, check: Callable[[Network], object]) -> Network:
        """A copy of `self.start` with any means and deviations that it lacked, after `check`."""
        batcher = Batcher(self.corpus.features, batch_size=self.config.training.batch_size)
        try:
            check(network := self.start)
            return network.precompute(_Features(network.signature().input, batcher), again=False)
        except ValueError as error:
            raise InputError(str(error)) from error

    @classmethod
    def prepare(cls, config: ConfigT, initial: Path | None, **options: Any) -> tuple:
        start = vocabulary = None
        if initial is not None:
            start = read_trainable(initial)
            try:
                config, vocabulary = config_for(config, start)
            except ValueError as error:
                raise InputError(f"{initial}: {error}") from error
        data: Any = config.data
        return config, *load_corpora(config, data.train, data.valid, vocabulary, **options), start

    def batches(self, epoch: int, augmented: bool = True) -> Sequence[Callable[[], Batch]]:
        mean = self.corpus.statistics.mean if self.config.augment.masks else np.zeros(0)
        augment = Augmenter(self.config, mean, self.corpus.labels, epoch)
        rng = np.random.default_rng((self.config.seed, epoch))
        return self._batcher.makers(rng, augment if augmented else None)

    def steps(self, epoch: int) -> int:
        return len(self._batcher)

    def rates(self, epoch_updates: Sequence[int]) -> Float[np.ndarray, " updates"]:
        return self.config.training.rates(sum(epoch_updates))

    def optimiser(self, rate: optax.Schedule) -> optax.GradientTransformation:
        settings, components = self.config.training, update_options(self.model)
        adam = optax.chain(
            # By the full size, so that an utterance counts the same in a short batch.
            optax.scale(1 / (settings.batch_size * settings.accumulate)),
            optax.clip_by_global_norm(settings.clip_norm),
            optax.adamw(rate, weight_decay=settings.weight_decay),
        )
        return with_update_options(adam, components) if components else adam

    def finish_step(self, batch: Batch, result: StepResult) -> Sequence[float]:
        return float(result.loss), batch.label_lengths.sum()

    def validate(self, trainer: Trainer, valid: Corpus, progress: float) -> Validation:
        makers = self._batcher_of(valid, shortest_bucket=DECODING_BUCKET).makers()
        total, risks, references, hypotheses = 0.0, [], [], []
        for batch in self.team.in_lockstep(Prefetched(makers)):
            scored, rows = self.score(trainer.infer, batch, valid), batch.indices >= 0
            total += float(scored.losses[valid.has_loss(batch.indices)].sum())
            references += valid.references(batch.indices[rows])
            hypotheses += map(valid.vocabulary.decode, compress(scored.hypotheses, rows))
            risks += [] if scored.risks is None else scored.risks[rows].tolist()
        loss = total / max(sum(map(len, valid.labels)), 1)
        errors = word_errors(references, hypotheses)
        scores = Evaluation(loss, errors, fmean(risks) if risks else None)
        metrics = {"valid_loss": loss, "valid_wer": errors.rate}
        if scores.risk is not None:
            loss = metrics["valid_risk"] = scores.risk
        return Validation(loss, errors.rate, metrics, scores)

    def report(self, monitor: Monitor, epoch: int, metrics: dict[str, float], scores: Any) -> None:
        monitor.epoch(epoch, metrics["loss"], scores)

    def save(self, trained: Any, path: Path) -> None:
        save_recogniser(trained, path)

    def load(self, path: Path) -> Any:
        networks = [part for _, part in nnx.iter_children(self.model) if isinstance(part, Network)]
        return load_recogniser(path, custom=own_components(networks[0]) if networks else None)

    def _batcher_of(self, corpus: Corpus, **options: Any) -> Batcher:
        options |= {"batch_size": self.config.training.batch_size, "share": self.team.share}
        return Batcher(corpus.features, corpus.labels, **options)


@dataclass
class _Features:
    """Not a generator, since precomputing may take several passes."""

    name: str
    batcher: Batcher

    def __iter__(self) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
        return (({self.name: batch.features}, batch.lengths) for batch in self.batcher.epoch())
