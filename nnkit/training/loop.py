"""The epochs of CTC training."""

import math
from collections.abc import Callable

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from nnkit.algebra import update_options
from nnkit.ctc import CTCModel, Recogniser, ctc_loss, greedy_search
from nnkit.ctc.network import NetworkModel
from nnkit.ctc.recogniser import SHORTEST_BUCKET
from nnkit.data import Batch, Batcher
from nnkit.graph import Network
from nnkit.graph.precomputing import Accumulator
from nnkit.optim import UpdateOptions, with_update_options
from nnkit.training.augment import Augmenter
from nnkit.training.config import Config, TrainingConfig
from nnkit.training.corpus import Corpus
from nnkit.training.monitor import Evaluation, Monitor
from nnkit.training.scoring import word_errors
from nnkit.training.start import starting_model
from nnkit.training.step import Trainer, TrainState, diverged

Model = CTCModel | NetworkModel


def train(
    config: Config,
    corpus: Corpus,
    valid: Corpus | None = None,
    monitor: Monitor | None = None,
    start: Network | None = None,
) -> Recogniser:
    """Trains a new model, and returns it as of the last epoch, in inference mode.

    Args:
        start: A network to train a copy of instead. Load the corpora with `config_for` it.
    """
    monitor = monitor or Monitor()
    rngs, rng = nnx.Rngs(config.seed), np.random.default_rng(config.seed)
    settings, sizes = config.training, (config.features.dimension, corpus.vocabulary.size)
    batches = Batcher(corpus.features, corpus.labels, batch_size=settings.batch_size)
    if start is None:
        model = CTCModel(config.model, *sizes, rngs=rngs)
        model.fit_normalisation(corpus.features)
    else:
        model = starting_model(start, sizes, batches)
    steps = settings.epochs * len(batches)
    optimiser = _optimiser(settings, steps, update_options(model))
    trainer = Trainer(model, _summed_loss, optimiser, config.seed, rngs.dropout())
    evaluate = None if valid is None else _evaluator(trainer, valid, settings.batch_size)
    augment = Augmenter(config, Accumulator.of(corpus.features).mean.astype(np.float32), rng)

    monitor.start(model, steps)
    for epoch in range(1, settings.epochs + 1):
        total = 0.0
        pending = map(augment, batches.epoch(rng))
        batch = next(pending)
        while batch is not None:
            loss, _ = trainer.step(batch)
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
    return Recogniser(config.features, corpus.vocabulary, model)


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


def _summed_loss(model: Model, batch: Batch, key: PRNGKeyArray) -> tuple[Array, None]:
    log_probs, steps = model(batch.features, batch.lengths, key=key)
    return ctc_loss(log_probs, steps, batch.labels, batch.label_lengths).sum(), None


def _evaluator(trainer: Trainer, corpus: Corpus, batch_size: int) -> Callable[[], Evaluation]:
    batches = Batcher(
        corpus.features, corpus.labels, batch_size=batch_size, shortest_bucket=SHORTEST_BUCKET
    )

    @jax.jit
    def run(state: TrainState, batch: Batch) -> tuple[Array, Array, Array]:
        trained = trainer.model(state)
        trained.eval()
        log_probs, steps = trained(batch.features, batch.lengths)
        return log_probs, steps, ctc_loss(log_probs, steps, batch.labels, batch.label_lengths)

    def evaluate() -> Evaluation:
        total, references, hypotheses = 0.0, [], []
        for batch in batches.epoch():
            log_probs, steps, losses = jax.device_get(run(trainer.state, batch))
            total += float(losses[batch.label_lengths > 0].sum())
            for row in np.flatnonzero(batch.indices >= 0):
                references.append(corpus.utterances[batch.indices[row]].words or ())
                ids = greedy_search(log_probs[row, : steps[row]])
                hypotheses.append(corpus.vocabulary.decode(ids))
        return Evaluation(total / sum(map(len, corpus.labels)), word_errors(references, hypotheses))

    return evaluate
