"""Frame-level training, as a job for the training loop."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit import formats
from nnkit._core.errors import InputError
from nnkit._core.scoring import FrameScore
from nnkit.formats.network_file import own_components
from nnkit.formats.recipe_files import COUNTS_FILE
from nnkit.graph import Network
from nnkit.training.augment import mask_value, masked, utterance_rng
from nnkit.training.epochs import run_epochs
from nnkit.training.hybrid.batches import FrameBatch, Streams, Utterances
from nnkit.training.hybrid.config import HybridConfig
from nnkit.training.hybrid.corpus import AlignedCorpus
from nnkit.training.hybrid.dropout import proportions_at, schedules_by_component, set_proportions
from nnkit.training.hybrid.objective import (
    Step,
    Totals,
    cross_entropy,
    first_carry,
    score,
    without_nan,
)
from nnkit.training.hybrid.optimisers import learning_rates, optimiser_for
from nnkit.training.hybrid.ports import Ports
from nnkit.training.hybrid.priors import prior_offsets, with_priors, write_counts
from nnkit.training.hybrid.trainee import trainee_of, with_weights_of
from nnkit.training.job import Job, Tally, Validation
from nnkit.training.monitor import Monitor
from nnkit.training.prefetch import Prefetched
from nnkit.training.run import Run
from nnkit.training.sampling import signature_of
from nnkit.training.step import Outcome, Trainer
from nnkit.training.team import Team


def train(
    config: HybridConfig,
    network: Network,
    corpus: AlignedCorpus,
    valid: AlignedCorpus | None = None,
    monitor: Monitor | None = None,
    *,
    run: Run | None = None,
    team: Team | None = None,
) -> Network:
    """Trains a copy of what `prepare` gave, and returns it in inference mode, with its priors.

    See `nnkit.training.train` for `run` and `team`.
    """
    team = team or (run.team if run else Team())
    return run_epochs(_HybridJob(config, network, corpus, valid, team), monitor, run, team)


class _HybridJob(Job):
    def __init__(
        self,
        config: HybridConfig,
        network: Network,
        corpus: AlignedCorpus,
        valid: AlignedCorpus | None,
        team: Team,
    ):
        self.config, self.network, self.corpus = config, network, corpus
        self.settings, self.seed = (settings := config.training), config.seed
        self.keys = [each.key for each in corpus.examples]
        sets = {"training data": corpus, "validation data": valid}
        self.fingerprints = {name: each.fingerprint for name, each in sets.items() if each}
        self.model = self.trainee = trainee_of(network, config)
        self.offsets = prior_offsets(network, corpus)
        self.schedules = schedules_by_component(settings.dropout, self.trainee)
        ports, size = Ports.of(self.trainee), settings.batch_size
        # Validation is always on whole utterances, as a decoder would run the model.
        self.valid = valid and Utterances(valid, ports, size, team.share)
        self.mean, self.signature = (
            mask_value(config.augment, corpus.features),
            signature_of(network),
        )
        if settings.chunk_frames is None:
            self.source = Utterances(corpus, ports, size, team.share)
            return
        if self.trainee.look_ahead(ports.output) is None:
            raise InputError(
                "training.chunk_frames needs a one-directional model, but this one reads whole "
                "utterances, as a BLSTM does. Leave it out."
            )
        self.source = Streams(corpus, ports, size, settings.chunk_frames, team.share)
        self.carry = first_carry(self.trainee, self.batches(1)[0]())

    def batches(self, epoch: int, augmented: bool = True) -> Sequence[Callable[[], FrameBatch]]:
        def augment(index: int, frames: np.ndarray, longest: int) -> np.ndarray:
            if not (augmented and self.config.augment.masks):
                return frames
            rng = utterance_rng(self.seed, epoch, index)
            return masked(frames, self.config.augment, self.mean, rng)

        return self.source.makers((self.seed, epoch), augment)

    def steps(self, epoch: int) -> int:
        return self.source.steps((self.seed, epoch))

    def rates(self, epoch_updates: Sequence[int]) -> Float[np.ndarray, " updates"]:
        return learning_rates(self.config.training, epoch_updates)

    def optimiser(self, rate: optax.Schedule) -> optax.GradientTransformation:
        return optimiser_for(self.trainee, self.config.training, rate, self.seed)

    def inputs(self, trainer: Trainer, batch: FrameBatch, progress: float) -> Step:
        dropout = proportions_at(self.schedules, progress)
        return Step(trainer.team.split(batch), dropout, self.offsets, self.carry)

    def loss(self, model: Any, inputs: Step, key: PRNGKeyArray) -> tuple[Array, Any]:
        return cross_entropy(model, inputs, key)

    def finish_step(self, batch: FrameBatch, outcome: Outcome) -> Tally:
        totals, carry = outcome.aux
        self.carry = carry if outcome.finite else without_nan(carry)
        loss, correct, frames = map(float, jax.device_get(totals))
        return Tally(loss, frames, correct)

    def validate(self, trainer: Trainer, progress: float) -> Validation | None:
        if not self.valid:
            return None
        dropout = proportions_at(self.schedules, progress)
        scores = score(
            trainer.infer(_totals, batch, shared=(dropout, self.offsets))
            for batch in trainer.team.agreed(Prefetched(self.valid.makers()))
        )
        metrics = {"valid_loss": scores.loss, "valid_accuracy": scores.accuracy}
        return Validation(scores, scores.loss, 1 - scores.accuracy, metrics)

    def report(self, monitor: Monitor, epoch: int, tally: Tally, scores: Any) -> dict[str, float]:
        accuracy = tally.correct / max(tally.units, 1)
        monitor.hybrid_epoch(epoch, FrameScore(tally.mean_loss, accuracy), scores)
        return {"accuracy": accuracy}

    def product(self, model: Any, progress: float) -> Network:
        trained = with_weights_of(model, self.network)
        set_proportions(trained, proportions_at(self.schedules, progress))
        return with_priors(trained, self.corpus)

    def save(self, product: Any, path: Path) -> None:
        write_counts(product, self.corpus, path.with_name(COUNTS_FILE))
        formats.save(product, path)

    def load(self, path: Path) -> Network:
        return formats.load(path, custom=own_components(self.network))


def _totals(network: Network, batch: FrameBatch, shared: tuple) -> Totals:
    _, (totals, _) = cross_entropy(network, Step(batch, *shared), None)
    return totals
