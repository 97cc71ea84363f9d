"""The epochs of frame-level training."""

import math
from collections.abc import Callable

import jax
import numpy as np

from nnkit.errors import InputError
from nnkit.graph import Network
from nnkit.scoring import FrameScore
from nnkit.training.hybrid.batches import Streams, Utterances
from nnkit.training.hybrid.config import HybridConfig, HybridTrainingConfig
from nnkit.training.hybrid.corpus import AlignedCorpus
from nnkit.training.hybrid.dropout import proportions_at, schedules_by_component, set_proportions
from nnkit.training.hybrid.objective import Step, Totals, cross_entropy, first_carry, score
from nnkit.training.hybrid.optimisers import optimiser_for
from nnkit.training.hybrid.ports import Ports
from nnkit.training.hybrid.priors import with_priors
from nnkit.training.hybrid.trainee import trainee_of, with_weights_of
from nnkit.training.monitor import Monitor
from nnkit.training.step import Trainer, TrainState, diverged


def train(
    config: HybridConfig,
    network: Network,
    corpus: AlignedCorpus,
    valid: AlignedCorpus | None = None,
    monitor: Monitor | None = None,
) -> Network:
    """Trains a copy of what `prepare` gave, and returns it in inference mode, with its priors."""
    monitor, settings = monitor or Monitor(), config.training
    trainee = trainee_of(network, config.model)
    schedules = schedules_by_component(settings.dropout, trainee)
    batches = _batches(trainee, corpus, settings)
    seeds = {epoch: (config.seed, epoch) for epoch in range(1, settings.epochs + 1)}
    epoch_steps = [batches.steps(seed) for seed in seeds.values()]
    optimiser = optimiser_for(trainee, settings, epoch_steps, config.seed)
    trainer = Trainer(trainee, cross_entropy, optimiser, config.seed, jax.random.key(config.seed))
    evaluate = None if valid is None else _evaluator(trainer, valid, settings.batch_size)

    done, steps, carry = 0, sum(epoch_steps), None
    monitor.start(trainee, steps)
    for epoch, seed in seeds.items():
        seen: list[Totals] = []
        for batch in batches.epoch(seed):
            if batch.final is not None and carry is None:
                carry = first_carry(trainee, batch)
            step = Step(batch, proportions_at(schedules, done / steps), carry)
            _, (totals, carry) = trainer.step(step, sequences=np.count_nonzero(batch.lengths))
            done, totals = done + 1, jax.device_get(totals)
            if not math.isfinite(totals.loss):
                raise diverged(epoch)
            seen.append(totals)
            monitor.step(float(totals.loss / max(totals.frames, 1)), int(batch.lengths.sum()))
        # A NaN in nnet1's momentum would have every later step skipped, with a finite loss.
        held = jax.tree.leaves((trainer.state.params, trainer.state.optimiser))
        if not all(np.isfinite(leaf).all() for leaf in held):
            raise diverged(epoch)
        validation = evaluate(proportions_at(schedules, done / steps)) if evaluate else None
        monitor.hybrid_epoch(epoch, score(seen), validation)
    trained = with_weights_of(trainer.model(), network)
    set_proportions(trained, proportions_at(schedules, 1.0))
    return with_priors(trained, corpus)


def _batches(
    network: Network, corpus: AlignedCorpus, settings: HybridTrainingConfig
) -> Utterances | Streams:
    ports = Ports.of(network)
    if settings.chunk_frames is None:
        return Utterances(corpus, ports, settings.batch_size)
    if network.look_ahead(ports.output) is None:
        raise InputError(
            "training.chunk_frames needs a one-directional model, but this one reads whole "
            "utterances, as a BLSTM does. Leave it out."
        )
    return Streams(corpus, ports, settings.batch_size, settings.chunk_frames)


def _evaluator(
    trainer: Trainer, corpus: AlignedCorpus, batch_size: int
) -> Callable[[dict[str, float]], FrameScore]:
    """Always on whole utterances, as a decoder would run the model."""
    batches = Utterances(corpus, Ports.of(trainer.model()), batch_size)

    @jax.jit
    def run(state: TrainState, step: Step) -> Totals:
        network = trainer.model(state)
        network.eval()
        _, (totals, _) = cross_entropy(network, step, None)
        return totals

    return lambda dropout: score(run(trainer.state, Step(b, dropout)) for b in batches.epoch())
