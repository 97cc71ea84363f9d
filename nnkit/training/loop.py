"""The epochs of CTC and transducer training."""

import math
from functools import partial
from itertools import compress
from statistics import fmean
from typing import Any

import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from nnkit.algebra import update_options
from nnkit.ctc import Recogniser
from nnkit.data import Batcher
from nnkit.data.batching import DECODING_BUCKET
from nnkit.graph.precomputing import Accumulator
from nnkit.optim import UpdateOptions, with_update_options
from nnkit.scoring import word_errors
from nnkit.training.augment import Augmenter
from nnkit.training.config import RecogniserConfig, TrainingConfig
from nnkit.training.corpus import Corpus
from nnkit.training.criteria import Criterion, RiskCriterion, criterion_for
from nnkit.training.monitor import Evaluation, Monitor
from nnkit.training.start import Start
from nnkit.training.step import Trainer, diverged
from nnkit.transducer.recogniser import TransducerRecogniser


def train(
    config: RecogniserConfig,
    corpus: Corpus,
    valid: Corpus | None = None,
    monitor: Monitor | None = None,
    start: Start | None = None,
) -> Recogniser | TransducerRecogniser:
    """Trains a new model, and returns it as of the last epoch, in inference mode.

    Args:
        start: A model to train a copy of instead. Load the corpora with `config_for` it.
    """
    monitor, settings = monitor or Monitor(), config.training
    rngs, rng = nnx.Rngs(config.seed), np.random.default_rng(config.seed)
    batches = Batcher(corpus.features, corpus.labels, batch_size=settings.batch_size)
    criterion = criterion_for(config, corpus)
    model = criterion.model(start, batches, rngs)
    model.train()
    steps = settings.epochs * len(batches)
    optimiser = _optimiser(settings, steps, update_options(model))

    def summed_loss(model: nnx.Module, batch: Any, key: PRNGKeyArray) -> tuple[Array, None]:
        return criterion.loss(model, batch, key).sum(), None

    trainer = Trainer(model, summed_loss, optimiser, config.seed, rngs.dropout())
    evaluate = valid and partial(_evaluate, criterion, trainer, valid, settings.batch_size)
    augment = Augmenter(config, Accumulator.of(corpus.features).mean.astype(np.float32), rng)

    monitor.start(model, steps)
    if evaluate and isinstance(criterion, RiskCriterion):
        monitor.baseline(evaluate())
    for epoch in range(1, settings.epochs + 1):
        total = 0.0
        pending = map(augment, batches.epoch(rng))
        batch = next(pending)
        while batch is not None:
            loss, _ = trainer.step(criterion.prepare(trainer.infer, batch))
            # The next batch is made while this step runs.
            done, batch = batch, next(pending, None)
            loss = float(loss)
            if not math.isfinite(loss):
                raise diverged(epoch)
            total += loss
            monitor.step(loss / int(done.label_lengths.sum()), int(done.lengths.sum()))
        validation = None if evaluate is None else evaluate()
        monitor.epoch(epoch, total / sum(map(len, corpus.labels)), validation)
    if not np.isfinite(optax.tree.norm(trainer.state.params)):
        raise diverged(settings.epochs)
    model = trainer.model()
    model.eval()
    return criterion.recogniser(model)


def _optimiser(
    settings: TrainingConfig, steps: int, components: dict[str, UpdateOptions]
) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, settings.learning_rate, int(settings.warmup * steps), steps
    )
    adam = optax.chain(
        # By the full batch size, so that an utterance counts the same in a short batch.
        optax.scale(1 / settings.batch_size),
        optax.clip_by_global_norm(settings.clip_norm),
        optax.adamw(schedule, weight_decay=settings.weight_decay),
    )
    if not components:
        return adam
    return with_update_options(adam, components, sequences=settings.batch_size)


def _evaluate(criterion: Criterion, trainer: Trainer, corpus: Corpus, size: int) -> Evaluation:
    batches = Batcher(
        corpus.features, corpus.labels, batch_size=size, shortest_bucket=DECODING_BUCKET
    )
    total, risks, references, hypotheses = 0.0, [], [], []
    for batch in batches.epoch():
        scored, rows = criterion.score(trainer.infer, batch, corpus), batch.indices >= 0
        total += float(scored.losses[batch.label_lengths > 0].sum())
        references += corpus.references(batch.indices[rows])
        hypotheses += map(corpus.vocabulary.decode, compress(scored.hypotheses, rows))
        risks += [] if scored.risks is None else scored.risks[rows].tolist()
    loss, errors = total / sum(map(len, corpus.labels)), word_errors(references, hypotheses)
    return Evaluation(loss, errors, fmean(risks) if risks else None)
