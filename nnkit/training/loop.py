"""CTC and transducer training, as a job for the training loop."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit._core.scoring import word_errors
from nnkit.algebra import update_options
from nnkit.ctc import Recogniser
from nnkit.data import Batch, Batcher
from nnkit.data.batching import DECODING_BUCKET
from nnkit.formats import load_recogniser, save_recogniser
from nnkit.formats.network_file import own_components
from nnkit.graph import Network
from nnkit.optim import with_update_options
from nnkit.training.augment import Augmenter, mask_value
from nnkit.training.config import RecogniserConfig
from nnkit.training.corpus import Corpus
from nnkit.training.criteria import RiskCriterion, criterion_for
from nnkit.training.epochs import run_epochs
from nnkit.training.job import Job, Tally, Validation
from nnkit.training.monitor import Evaluation, Monitor
from nnkit.training.prefetch import Prefetched
from nnkit.training.run import Run
from nnkit.training.sampling import signature_of
from nnkit.training.start import Start
from nnkit.training.step import Outcome, Trainer
from nnkit.training.team import Team
from nnkit.transducer.recogniser import TransducerRecogniser


def train(
    config: RecogniserConfig,
    corpus: Corpus,
    valid: Corpus | None = None,
    monitor: Monitor | None = None,
    start: Start | None = None,
    *,
    run: Run | None = None,
    team: Team | None = None,
) -> Recogniser | TransducerRecogniser:
    """Trains a new model, and returns it as of the last epoch, in inference mode.

    Args:
        start: A model to train a copy of instead. Load the corpora with `config_for` it.
        run: Where checkpoints, metrics and models go, and where training resumes from.
        team: The devices to train on; by default the run's, or else one.
    """
    team = team or (run.team if run else Team())
    return run_epochs(_RecogniserJob(config, corpus, valid, start, team), monitor, run, team)


class _RecogniserJob(Job):
    def __init__(
        self,
        config: RecogniserConfig,
        corpus: Corpus,
        valid: Corpus | None,
        start: Start | None,
        team: Team,
    ):
        self.config, self.corpus, self.valid, self.share = config, corpus, valid, team.share
        self.settings, self.seed = config.training, config.seed
        self.keys = [each.key for each in corpus.utterances]
        sets = {"training data": corpus, "validation data": valid}
        self.fingerprints = {name: each.fingerprint for name, each in sets.items() if each}
        self.criterion, size = criterion_for(config, corpus), config.training.batch_size
        self.has_baseline = isinstance(self.criterion, RiskCriterion)
        self.batcher = Batcher(corpus.features, corpus.labels, batch_size=size, share=team.share)
        whole = Batcher(corpus.features, batch_size=size)
        self.model = self.criterion.model(start, whole, nnx.Rngs(config.seed))
        self.model.train()
        if start is not None:
            self.signature = signature_of(start if isinstance(start, nnx.Module) else start.model)
        self.mean = mask_value(config.augment, corpus.features)

    def batches(self, epoch: int, augmented: bool = True) -> Sequence[Callable[[], Batch]]:
        augment = (
            Augmenter(self.config, self.mean, self.corpus.labels, epoch) if augmented else None
        )
        return self.batcher.makers(np.random.default_rng((self.seed, epoch)), augment)

    def steps(self, epoch: int) -> int:
        return len(self.batcher)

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

    def inputs(self, trainer: Trainer, batch: Batch, progress: float) -> Any:
        return trainer.team.split(self.criterion.prepare(trainer.infer, batch))

    def loss(self, model: Any, inputs: Any, key: PRNGKeyArray) -> tuple[Array, None]:
        return self.criterion.loss(model, inputs, key).sum(), None

    def finish_step(self, batch: Batch, outcome: Outcome) -> Tally:
        return Tally(float(outcome.loss), float(batch.label_lengths.sum()))

    def validate(self, trainer: Trainer, progress: float) -> Validation | None:
        if (corpus := self.valid) is None:
            return None
        options = {"batch_size": self.settings.batch_size, "shortest_bucket": DECODING_BUCKET}
        batcher = Batcher(corpus.features, corpus.labels, share=self.share, **options)
        total, risks, references, hypotheses = 0.0, [], [], []
        for batch in trainer.team.agreed(Prefetched(batcher.makers())):
            scored, rows = self.criterion.score(trainer.infer, batch, corpus), batch.indices >= 0
            total += float(scored.losses[corpus.has_loss(batch.indices)].sum())
            references += corpus.references(batch.indices[rows])
            hypotheses += map(corpus.vocabulary.decode, compress(scored.hypotheses, rows))
            risks += [] if scored.risks is None else scored.risks[rows].tolist()
        loss = total / max(sum(map(len, corpus.labels)), 1)
        errors = word_errors(references, hypotheses)
        scores = Evaluation(loss, errors, fmean(risks) if risks else None)
        metrics = {"valid_loss": loss, "valid_wer": errors.rate}
        if scores.risk is not None:
            loss = metrics["valid_risk"] = scores.risk
        return Validation(scores, loss, errors.rate, metrics)

    def report(self, monitor: Monitor, epoch: int, tally: Tally, scores: Any) -> dict[str, float]:
        monitor.epoch(epoch, tally.mean_loss, scores)
        return {}

    def product(self, model: Any, progress: float) -> Recogniser | TransducerRecogniser:
        model.eval()
        return self.criterion.recogniser(model)

    def save(self, product: Any, path: Path) -> None:
        save_recogniser(product, path)

    def load(self, path: Path) -> Recogniser | TransducerRecogniser:
        networks = [part for _, part in nnx.iter_children(self.model) if isinstance(part, Network)]
        return load_recogniser(path, custom=own_components(networks[0]) if networks else None)
