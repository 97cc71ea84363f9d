"""The jitted training step, and the epochs around it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from nnkit.algebra import learning_rate_factors
from nnkit.ctc import CTCModel, Recogniser, ctc_loss, greedy_search
from nnkit.ctc.network import NetworkModel
from nnkit.ctc.recogniser import SHORTEST_BUCKET
from nnkit.data import Batch, Batcher
from nnkit.errors import InputError
from nnkit.graph import Network
from nnkit.graph.precomputing import Accumulator
from nnkit.optim import scale_by_component
from nnkit.training.augment import Augmenter
from nnkit.training.config import Config, TrainingConfig
from nnkit.training.corpus import Corpus
from nnkit.training.scoring import WordErrors, word_errors
from nnkit.training.start import starting_model

Model = CTCModel | NetworkModel


class Evaluation(NamedTuple):
    """The CTC loss per token, and the errors of greedy search."""

    loss: float
    errors: WordErrors


class Monitor:
    """Hears how training goes. Override what you need. Losses are per token."""

    def start(self, model: Model, steps: int) -> None:
        """Called before the first of `steps` steps."""

    def step(self, loss: float, frames: int) -> None:
        """Called after each step, with the number of frames that were not padding."""

    def epoch(self, epoch: int, loss: float, validation: Evaluation | None) -> None:
        """Called after each epoch, counting from 1."""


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
    optimiser = _optimiser(settings, steps, learning_rate_factors(model))
    step = _train_step(model, optimiser, rngs.dropout(), settings.batch_size)
    evaluate = None if valid is None else _evaluator(model, valid, settings.batch_size)
    params = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    state = _State(params, nnx.state(model, nnx.BatchStat), optimiser.init(params), jnp.int32(0))
    augment = Augmenter(config, Accumulator.of(corpus.features).mean.astype(np.float32), rng)

    monitor.start(model, steps)
    for epoch in range(1, settings.epochs + 1):
        total = 0.0
        pending = map(augment, batches.epoch(rng))
        batch = next(pending)
        while batch is not None:
            state, loss = step(state, batch)
            # The next batch is made while this step runs.
            done, batch = batch, next(pending, None)
            loss = float(loss)
            if not math.isfinite(loss):
                raise _diverged(epoch)
            total += loss
            monitor.step(loss / int(done.label_lengths.sum()), int(done.lengths.sum()))
        validation = None if evaluate is None else evaluate(state)
        monitor.epoch(epoch, total / sum(map(len, corpus.labels)), validation)
    if not np.isfinite(optax.tree.norm(state.params)):
        raise _diverged(settings.epochs)
    nnx.update(model, state.params)
    nnx.update(model, state.statistics)
    model.eval()
    return Recogniser(config.features, corpus.vocabulary, model)


def _diverged(epoch: int) -> InputError:
    return InputError(f"Training diverged in epoch {epoch}; lower training.learning_rate.")


class _State(NamedTuple):
    params: dict
    statistics: nnx.State
    optimiser: optax.OptState
    steps: Array


def _optimiser(
    settings: TrainingConfig, steps: int, factors: dict[str, float]
) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, settings.learning_rate, int(settings.warmup * steps), steps
    )
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm),
        optax.adamw(schedule, weight_decay=settings.weight_decay),
        scale_by_component(factors),
    )


def _with_weights(model: Model, params: dict, statistics: nnx.State) -> Model:
    model = nnx.clone(model)
    nnx.update(model, params)
    nnx.update(model, statistics)
    return model


def _train_step(
    model: Model, optimiser: optax.GradientTransformation, key: PRNGKeyArray, batch_size: int
) -> Callable[[_State, Batch], tuple[_State, Array]]:
    def summed_loss(params: dict, state: _State, batch: Batch) -> tuple[Array, nnx.State]:
        current = _with_weights(model, params, state.statistics)
        step_key = jax.random.fold_in(key, state.steps)
        log_probs, steps = current(batch.features, batch.lengths, key=step_key)
        losses = ctc_loss(log_probs, steps, batch.labels, batch.label_lengths)
        return losses.sum(), nnx.state(current, nnx.BatchStat)

    def step(state: _State, batch: Batch) -> tuple[_State, Array]:
        differentiate = jax.value_and_grad(summed_loss, has_aux=True)
        (loss, statistics), gradients = differentiate(state.params, state, batch)
        # By the full batch size, so that an utterance counts the same in a short batch.
        gradients = jax.tree.map(lambda gradient: gradient / batch_size, gradients)
        updates, optimiser_state = optimiser.update(gradients, state.optimiser, state.params)
        params = jax.tree.map(jnp.add, state.params, updates)
        return _State(params, statistics, optimiser_state, state.steps + 1), loss

    return jax.jit(step, donate_argnums=0)


def _evaluator(model: Model, corpus: Corpus, batch_size: int) -> Callable[[_State], Evaluation]:
    batches = Batcher(
        corpus.features, corpus.labels, batch_size=batch_size, shortest_bucket=SHORTEST_BUCKET
    )

    @jax.jit
    def run(state: _State, batch: Batch) -> tuple[Array, Array, Array]:
        trained = _with_weights(model, state.params, state.statistics)
        trained.eval()
        log_probs, steps = trained(batch.features, batch.lengths)
        return log_probs, steps, ctc_loss(log_probs, steps, batch.labels, batch.label_lengths)

    def evaluate(state: _State) -> Evaluation:
        total, references, hypotheses = 0.0, [], []
        for batch in batches.epoch():
            log_probs, steps, losses = jax.device_get(run(state, batch))
            total += float(losses[batch.label_lengths > 0].sum())
            for row in np.flatnonzero(batch.indices >= 0):
                references.append(corpus.utterances[batch.indices[row]].words or ())
                ids = greedy_search(log_probs[row, : steps[row]])
                hypotheses.append(corpus.vocabulary.decode(ids))
        return Evaluation(total / sum(map(len, corpus.labels)), word_errors(references, hypotheses))

    return evaluate
